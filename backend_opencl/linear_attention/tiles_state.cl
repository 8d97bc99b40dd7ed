// The state pass on matrix units, for both ops. tiles_intra.cl defines P and Z. Let a_i be the
// decay from the chunk's start through token i, and c_j the decay from after token j to its end:
//
//     forwards     R = V - diag(a) K S                  E = R - Z diag(beta) R
//                  O = diag(a) Q S + P diag(beta) E     S <- a_last S + K^T diag(c beta) E
//
//     backwards    R = P^T dO + diag(c) K dS            W = R - Z^T diag(beta) R
//                  dv = diag(beta) W                    dS <- a_last dS - K^T diag(a beta) W + Q^T
//                  diag(a) dO
//
// For ssd, E is V, W is R, and dS gains no term in W. PASS says whether a program writes O, stores
// checkpoints of S and E for the gradient kernels, or goes backwards.
//
// A work-group owns COLUMNS columns of one head. Each sub-group holds all keys of TILE_N of them in
// f32 registers, and never needs another's. Local memory only brings in q, k, v and the intra-chunk
// results. In an ill-conditioned chunk, every operand that the state depends on has two terms.
#include "backend_opencl/linear_attention/tiles_chunks.cl"

#include "backend_opencl/linear_attention/intra_tasks.cl"
#include "backend_opencl/linear_attention/split.cl"
#include "backend_opencl/primitives/tile_memory.cl"

#define ITEMS (COLUMNS / TILE_N * TILE_LANES)
#define DEPTH (KEYS / 16) // the state's tiles
#define OWN_COLUMN (TILE_GROUP * TILE_N)
#define IS_BACKWARD (PASS == BACKWARDS)
#define USES_Q (PASS != WITH_CHECKPOINTS)

// With a second stage, the next chunk arrives during this one. Intel's GPUs hide a load behind
// other threads instead, for which they need the local memory.
#define STAGES (COPIES_ARE_ASYNCHRONOUS ? 2 : 1)

typedef struct {
    ushort k[CHUNK * KEYS];
    ushort q[USES_Q ? CHUNK * KEYS : 64];
    ushort v[CHUNK * COLUMNS];
    tile_results intra;
    ushort z[DELTA_RULE ? TRIANGLE_ELEMENTS : 64];
} stage;

// Returns the work tile's part of a tensor [batch, time, heads, size], from a chunk on.
INLINE matrix from_chunk(const global void *data, layout l, task t, long chunk, int head,
                         int first_column, int columns) {
    return matrix_in(data, l, token_at(l, t.tokens, chunk * CHUNK, head) + first_column,
                     l.strides[1], t.tokens.length - chunk * CHUNK, columns - first_column);
}

INLINE matrix values_of(const global void *data, layout l, pass_layout c, task t, long chunk) {
    return from_chunk(data, l, t, chunk, t.head, t.first_column, c.value_dim);
}

INLINE const global tile_results *results_of(pass_layout c, task t, long chunk,
                                             const global float *workspace) {
    const long id = first_chunk_id(t.tokens.number, t.sequence, CHUNK) + chunk;
    return (const global tile_results *)(workspace + intra_at(c, id, t.head));
}

INLINE void fill_stage(local stage *s, pass_layout c, task t, int key_head, long chunk,
                       const global void *q, const global void *k, const global void *v,
                       const global float *workspace) {
    fill_panel(s->k, CHUNK, KEYS, from_chunk(k, c.k, t, chunk, key_head, 0, c.key_dim), ITEMS);
    if (USES_Q)
        fill_panel(s->q, CHUNK, KEYS, from_chunk(q, c.q, t, chunk, key_head, 0, c.key_dim), ITEMS);
    fill_panel(s->v, CHUNK, COLUMNS, values_of(v, c.v, c, t, chunk), ITEMS);
    copy_bytes(&s->intra, results_of(c, t, chunk, workspace),
               sizeof s->intra + (DELTA_RULE ? sizeof s->z : 0), ITEMS);
}

// ---- Products. The tokens of a chunk are two tiles. ----

INLINE tile_c load_values(const local stage *s, int i) {
    return load_c(s->v, COLUMNS, 16 * i, OWN_COLUMN);
}

// Computes sums += keys S, with one term of S.
INLINE void add_recalled(tile_c sums[2], const local ushort *keys, const tile_c state[DEPTH],
                         bool low) {
    TILE_UNROLLED (d, DEPTH) {
        const tile_b high = to_b(state[d]);
        const tile_b term = low ? to_b(remainder_of(state[d], high)) : high;
        TILE_UNROLLED (i, 2)
            sums[i] = multiply_add(load_a(keys, KEYS, 16 * i, 16 * d), term, sums[i]);
    }
}

// Computes sums += triangle x, or the same with its transpose for the backward direction.
INLINE void add_triangle(tile_c sums[2], const local void *triangle, const tile_b x[2]) {
    TILE_UNROLLED (i, 2)
        TILE_UNROLLED (j, 2)
            if (IS_BACKWARD ? j >= i : j <= i)
                sums[i] =
                    multiply_add(IS_BACKWARD ? load_a_transposed(triangle, 16, 16 * (i + j), 0)
                                             : load_a(triangle, 16, 16 * (i + j), 0),
                                 x[j], sums[i]);
}

// Computes S += keys^T x.
INLINE void add_tokens(tile_c state[DEPTH], const local ushort *keys, const tile_b x[2]) {
    TILE_UNROLLED (i, 2)
        TILE_UNROLLED (d, DEPTH)
            state[d] = multiply_add(load_a_transposed(keys, KEYS, 16 * i, 16 * d), x[i], state[d]);
}

// Makes one term of the operand diag(factors) rows.
INLINE void find_term(tile_b term[2], const tile_c rows[2], const local float *factors, bool low) {
    TILE_UNROLLED (i, 2) {
        const tile_c scaled = scale_rows(rows[i], factors + 16 * i);
        term[i] = low ? to_b(remainder_of(scaled, to_b(scaled))) : to_b(scaled);
    }
}

// ---- The steps of a chunk. `y` holds R, and then E or W. ----

INLINE void find_residual(tile_c y[2], const tile_c state[DEPTH], const local stage *s, bool ill) {
    y[0] = y[1] = zero_tile();
    if (DELTA_RULE || IS_BACKWARD) {
        add_recalled(y, s->k, state, false);
        if (ill)
            add_recalled(y, s->k, state, true);
        TILE_UNROLLED (i, 2)
            y[i] = scale_rows(y[i], s->intra.recall[IS_BACKWARD] + 16 * i);
    }
    if (IS_BACKWARD) {
        const tile_b d_out[2] = {to_b(load_values(s, 0)), to_b(load_values(s, 1))};
        add_triangle(y, s->intra.p, d_out);
    } else {
        TILE_UNROLLED (i, 2)
            y[i] = DELTA_RULE ? add_tiles(y[i], 1, load_values(s, i)) : load_values(s, i);
    }
}

// Local memory has no room for Z's low term, so it takes the place of the high one.
INLINE void solve(tile_c y[2], local stage *s, const global tile_results *results, bool ill) {
    tile_b high[2];
    tile_b low[2];
    find_term(high, y, s->intra.beta, false);
    if (ill) {
        find_term(low, y, s->intra.beta, true);
        add_triangle(y, s->z, low);
        add_triangle(y, s->z, high);
        local_barrier();
        copy_bytes(s->z, (const global short *)(results + 1) + TRIANGLE_ELEMENTS, sizeof s->z,
                   ITEMS);
        finish_copies();
    }
    add_triangle(y, s->z, high);
}

// Returns x + v diag(D).
INLINE tile_c add_skip(tile_c x, const local stage *s, int i, const float skip[WIDE]) {
    const tile_c v = load_values(s, i);
    EACH_ELEMENT (r, w)
        AT(x, r, w) = fma(skip[w], AT(v, r, w), AT(x, r, w));
    return x;
}

INLINE void write_outputs(const tile_c y[2], const tile_c state[DEPTH], const local stage *s,
                          bool ill, const float skip[WIDE], matrix z, matrix out) {
    tile_c sums[2] = {zero_tile(), zero_tile()};
    tile_b updates[2];
    add_recalled(sums, s->q, state, false);
    TILE_UNROLLED (i, 2)
        sums[i] = scale_rows(sums[i], s->intra.query + 16 * i);
    find_term(updates, y, s->intra.beta, false);
    add_triangle(sums, s->intra.p, updates);
    if (ill) {
        find_term(updates, y, s->intra.beta, true);
        add_triangle(sums, s->intra.p, updates);
    }
    TILE_UNROLLED (i, 2) {
        if (!DELTA_RULE)
            sums[i] = add_skip(sums[i], s, i, skip);
        if (!DELTA_RULE && z.dtype) {
            const tile_c gate = load_tile_as(lane_part(z, 16 * i, OWN_COLUMN), false);
            EACH_ELEMENT (r, w)
                AT(sums[i], r, w) *= silu(AT(gate, r, w));
        }
        store_tile(out, 16 * i, OWN_COLUMN, sums[i]);
    }
}

INLINE void write_value_gradients(const tile_c y[2], const local stage *s, const float skip[WIDE],
                                  matrix d_v) {
    TILE_UNROLLED (i, 2) {
        const tile_c scaled = scale_rows(y[i], s->intra.beta + 16 * i);
        store_tile(d_v, 16 * i, OWN_COLUMN, DELTA_RULE ? scaled : add_skip(scaled, s, i, skip));
    }
}

INLINE void update_state(tile_c state[DEPTH], const tile_c y[2], const local stage *s, bool ill) {
    tile_b term[2];
    TILE_UNROLLED (d, DEPTH)
        state[d] = scale_tile(state[d], s->intra.decay);
    if (DELTA_RULE || !IS_BACKWARD) {
        find_term(term, y, s->intra.write[IS_BACKWARD], false);
        add_tokens(state, s->k, term);
    }
    if (ill) {
        find_term(term, y, s->intra.write[IS_BACKWARD], true);
        add_tokens(state, s->k, term);
    }
    if (IS_BACKWARD) {
        const tile_c d_out[2] = {load_values(s, 0), load_values(s, 1)};
        find_term(term, d_out, s->intra.query, false);
        add_tokens(state, s->q, term);
    }
}

// ---- The state in memory ----

INLINE matrix as_matrix(state_view view, int keys, int columns) {
    const matrix m = {view.data,  view.at, view.key_stride, view.column_stride,
                      view.dtype, keys,    columns,         false};
    return m;
}

// These two loops shift the state's tiles, so that their long bodies need not be unrolled.
INLINE void load_state(tile_c state[DEPTH], matrix from, pass_layout c, int column) {
    TILE_UNROLLED (d, DEPTH)
        state[d] = zero_tile();
    STEPPED (d, DEPTH) {
        tile_c own = load_tile(from, 16 * d, column);
        EACH_ELEMENT (r, w)
            if (DELTA_RULE && PASS == WITH_OUTPUTS &&
                starts_as_one(c, 16 * d + LANE_ROW + ROW_STEP(r), column + LANE_COLUMN + w))
                AT(own, r, w) = 1;
        TILE_UNROLLED (later, DEPTH - 1)
            state[later] = state[later + 1];
        state[DEPTH - 1] = own;
    }
}

INLINE void store_state(tile_c state[DEPTH], matrix to, int column) {
    ROLLED (d, to.dtype ? DEPTH : 0) {
        store_elements(to, 16 * d, column, state[0]);
        TILE_UNROLLED (later, DEPTH - 1)
            state[later] = state[later + 1];
    }
}

// A checkpoint is padded to whole tiles.
INLINE void keep_state(const tile_c state[DEPTH], layout l, pass_layout c, task t, long chunk,
                       global void *workspace) {
    const long id =
        first_chunk_id(t.tokens.number, t.sequence, LONG_CHUNK) + chunk / (LONG_CHUNK / CHUNK);
    const matrix to =
        matrix_in(workspace, l, position(l, id, t.head, 0), l.strides[2], KEYS, COLUMNS);
    const int keys = t.first_column + OWN_COLUMN < l.strides[2] ? c.key_dim : 0;
    TILE_UNROLLED (d, DEPTH)
        if (16 * d < keys)
            store_whole_tile(to, 16 * d, t.first_column + OWN_COLUMN, state[d]);
}

// The backward pass does not split time, and enters a window's range at its end.
INLINE work_tile find_own_work(pass_layout c, const global void *workspace, long first_group) {
    if (PASS == WITH_OUTPUTS)
        return find_work_tile(c, workspace, first_group);
    const task t = find_task(c, workspace, first_group);
    const window_range range = range_in_window(c.sequences, t.tokens, CHUNK);
    work_tile own = {t, range, range.first, range.end, range.first < range.end, false};
    own.whole.opens = IS_BACKWARD ? range.closes : range.opens;
    own.whole.closes = IS_BACKWARD ? range.opens : range.closes;
    return own;
}

TILE_KERNEL(ITEMS) void tiles_state_pass(ATTENTION_PARAMETERS) {
    local stage stages[STAGES] PANEL;
    UNIFORM(attention_call, call, c);
    const work_tile own = find_own_work(c.pass, workspace, first_group);
    if (!own.is_due)
        return;
    const task t = own.t;
    const int key_head = t.head / c.pass.group;
    const int step = IS_BACKWARD ? -1 : 1;
    long chunk = IS_BACKWARD ? own.end - 1 : own.first;
    int left = (int)(own.end - own.first);
    if (STAGES == 2)
        fill_stage(stages + (left & 1), call.pass, t, key_head, chunk, q, k, v, workspace);

    float skip[WIDE];
    TILE_UNROLLED (w, WIDE) {
        const int column =
            min(t.first_column + OWN_COLUMN + LANE_COLUMN + w, call.pass.value_dim - 1);
        skip[w] = bits_to_float(parameter_bits(D, call.D, t.head, column), call.D.dtype);
    }
    tile_c state[DEPTH];
    const state_view start = work_tile_start(call.pass, own, state_in, SLOTS_IN, workspace);
    load_state(state, as_matrix(start, call.pass.key_dim, call.pass.value_dim), call.pass,
               t.first_column + OWN_COLUMN);

    float whole_decay = 1;
    do {
        local stage *s = stages + (left & (STAGES - 1));
        finish_copies();
        if (STAGES == 1 || left > 1)
            fill_stage(stages + ((left - 1) & (STAGES - 1)), call.pass, t, key_head,
                       chunk + (STAGES - 1) * step, q, k, v, workspace);
        if (STAGES == 1)
            finish_copies();

        const long edge = (chunk + IS_BACKWARD) * CHUNK; // the token that the state is at
        if (PASS != WITH_OUTPUTS && call.kept.states.dtype &&
            ((edge & (LONG_CHUNK - 1)) == 0 || edge >= t.tokens.length))
            keep_state(state, call.kept.states, call.pass, t, chunk, workspace);

        const bool ill = DELTA_RULE && s->intra.is_ill_conditioned;
        tile_c y[2];
        find_residual(y, state, s, ill);
        if (DELTA_RULE)
            solve(y, s, results_of(call.pass, t, chunk, workspace), ill);

        if (PASS == WITH_OUTPUTS && !own.reduces)
            write_outputs(y, state, s, ill, skip, values_of(z, call.z, call.pass, t, chunk),
                          values_of(out, call.pass.out, call.pass, t, chunk));
        if (IS_BACKWARD && call.pass.out.dtype)
            write_value_gradients(y, s, skip, values_of(out, call.pass.out, call.pass, t, chunk));
        if ((IS_BACKWARD || (DELTA_RULE && PASS == WITH_CHECKPOINTS)) && call.kept.tokens.dtype)
            TILE_UNROLLED (i, 2)
                store_tile(values_of(workspace, call.kept.tokens, call.pass, t, chunk), 16 * i,
                           OWN_COLUMN, y[i]);

        update_state(state, y, s, ill);
        whole_decay *= s->intra.decay;
        chunk += step;
    } while (--left > 0);

    if (!DELTA_RULE && own.reduces)
        store_transfer(whole_decay, call.pass, own, workspace);
    const state_view end = work_tile_end(call.pass, own, state_out, SLOTS_OUT, workspace);
    store_state(state, as_matrix(end, call.pass.key_dim, stored_columns(call.pass, own)),
                t.first_column + OWN_COLUMN);
}
