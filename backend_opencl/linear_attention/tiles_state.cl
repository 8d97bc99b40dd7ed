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
    ushort z[DELTA_RULE ? TRIANGLE : 64];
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

// ---- Products ----

#define EACH_TOKEN_TILE(i) TILE_UNROLLED (i, TOKEN_TILES)

// Both have one row for each token of the chunk.
typedef struct {
    tile_c at[TOKEN_TILES];
} token_sums;

typedef struct {
    tile_b at[TOKEN_TILES];
} token_operand;

INLINE token_sums load_values(const local stage *s) {
    token_sums v;
    EACH_TOKEN_TILE (i)
        v.at[i] = load_c(s->v, COLUMNS, 16 * i, OWN_COLUMN);
    return v;
}

INLINE token_sums scale_tokens(token_sums x, const local float *factors) {
    EACH_TOKEN_TILE (i)
        x.at[i] = scale_rows(x.at[i], factors + 16 * i);
    return x;
}

INLINE token_operand high_term(token_sums x) {
    token_operand term;
    EACH_TOKEN_TILE (i)
        term.at[i] = to_b(x.at[i]);
    return term;
}

INLINE token_operand low_term(token_sums x) {
    EACH_TOKEN_TILE (i)
        x.at[i] = remainder_of(x.at[i]);
    return high_term(x);
}

// Computes sums += triangle x, or the same with its transpose for the backward direction.
INLINE void add_triangle(token_sums *sums, const local ushort *triangle, token_operand x) {
    EACH_TOKEN_TILE (i)
        EACH_TOKEN_TILE (j)
            if (IS_BACKWARD ? j >= i : j <= i)
                sums->at[i] =
                    multiply_add(IS_BACKWARD ? load_a_transposed(triangle, 16, 16 * (i + j), 0)
                                             : load_a(triangle, 16, 16 * (i + j), 0),
                                 x.at[j], sums->at[i]);
}

INLINE void store_tokens(matrix to, token_sums x) {
    EACH_TILE(i, TOKEN_TILES, store_tile(to, 16 * i, OWN_COLUMN, x.at[i]));
}

// ---- The steps of a chunk ----

// Computes K S and Q S, as far as the pass needs them, and stores the checkpoint. The state is
// rounded only here, because Intel's compiler would keep a second copy of it for a second place.
INLINE void recall(bool two_terms, token_sums *by_k, token_sums *by_q, const tile_c state[DEPTH],
                   const local stage *s, matrix checkpoint) {
    EACH_TOKEN_TILE (i)
        by_k->at[i] = by_q->at[i] = zero_tile();
    EACH_TILE(d, DEPTH, {
        const tile_b high = to_b(state[d]);
        if (PASS != WITH_OUTPUTS && 16 * d < checkpoint.rows)
            store_whole_tile(checkpoint, 16 * d, 0, high);
        EACH_TOKEN_TILE (i) {
            if (PASS == WITH_OUTPUTS)
                by_q->at[i] = multiply_add(load_a(s->q, KEYS, 16 * i, 16 * d), high, by_q->at[i]);
            if (DELTA_RULE || IS_BACKWARD) {
                const tile_a keys = load_a(s->k, KEYS, 16 * i, 16 * d);
                by_k->at[i] = multiply_add(keys, high, by_k->at[i]);
                if (two_terms)
                    by_k->at[i] = multiply_add(keys, to_b(remainder_of(state[d])), by_k->at[i]);
            }
        }
    });
}

INLINE token_sums find_residual(token_sums by_k, const local stage *s) {
    const token_sums v = load_values(s);
    token_sums r = scale_tokens(by_k, s->intra.recall[IS_BACKWARD]);
    if (IS_BACKWARD)
        add_triangle(&r, s->intra.p, high_term(v));
    else
        EACH_TOKEN_TILE (i)
            r.at[i] = DELTA_RULE ? add_tiles(r.at[i], 1, v.at[i]) : v.at[i];
    return r;
}

// Turns R into E or W. Local memory has no room for Z's low term, which replaces the high one.
INLINE void solve(token_sums *y, local stage *s, const global tile_results *results, bool ill) {
    const token_sums scaled = scale_tokens(*y, s->intra.beta);
    const token_operand high = high_term(scaled);
    if (ill) {
        add_triangle(y, s->z, low_term(scaled));
        add_triangle(y, s->z, high);
        local_barrier();
        copy_bytes(s->z, (const global ushort *)(results + 1) + TRIANGLE, sizeof s->z, ITEMS);
        finish_copies();
    }
    add_triangle(y, s->z, high);
}

INLINE token_sums find_outputs(token_sums by_q, token_sums y, const local stage *s, bool ill) {
    const token_sums updates = scale_tokens(y, s->intra.beta);
    token_sums out = scale_tokens(by_q, s->intra.query);
    if (ill)
        add_triangle(&out, s->intra.p, low_term(updates));
    add_triangle(&out, s->intra.p, high_term(updates));
    return out;
}

// ssd's epilogue adds v diag(D) in both directions, and multiplies the outputs by silu(z).
INLINE token_sums apply_epilogue(token_sums x, const local stage *s, const float skip[WIDE],
                                 matrix z) {
    if (DELTA_RULE)
        return x;
    const token_sums v = load_values(s);
    EACH_TOKEN_TILE (i)
        EACH_ELEMENT (r, w)
            AT(x.at[i], r, w) = fma(skip[w], AT(v.at[i], r, w), AT(x.at[i], r, w));
    if (!IS_BACKWARD && z.dtype)
        EACH_TILE(i, TOKEN_TILES, {
            const tile_c gate = load_tile(z, 16 * i, OWN_COLUMN);
            EACH_ELEMENT (r, w)
                AT(x.at[i], r, w) *= silu(AT(gate, r, w));
        });
    return x;
}

INLINE void update_state(bool two_terms, tile_c state[DEPTH], token_sums y, const local stage *s) {
    const token_sums written = scale_tokens(y, s->intra.write[IS_BACKWARD]);
    const token_operand high = high_term(written);
    const token_operand low = two_terms ? low_term(written) : high;
    const token_operand d_out = high_term(scale_tokens(load_values(s), s->intra.query));
    const float decay = s->intra.decay;
    EACH_TILE(d, DEPTH, {
        state[d] = scale_tile(state[d], decay);
        EACH_TOKEN_TILE (i) {
            if (DELTA_RULE || !IS_BACKWARD) {
                const tile_a keys = load_a_transposed(s->k, KEYS, 16 * i, 16 * d);
                if (two_terms)
                    state[d] = multiply_add(keys, low.at[i], state[d]);
                state[d] = multiply_add(keys, high.at[i], state[d]);
            }
            if (IS_BACKWARD)
                state[d] = multiply_add(load_a_transposed(s->q, KEYS, 16 * i, 16 * d), d_out.at[i],
                                        state[d]);
        }
    });
}

// ---- The state in memory ----

INLINE matrix as_matrix(state_view view, int keys, int columns) {
    const matrix m = {view.data,  view.at, view.key_stride, view.column_stride,
                      view.dtype, keys,    columns,         false};
    return m;
}

INLINE void load_state(tile_c state[DEPTH], matrix from, pass_layout c, int column) {
    EACH_TILE(d, DEPTH, {
        state[d] = load_tile(from, 16 * d, column);
        EACH_ELEMENT (r, w)
            if (DELTA_RULE && PASS == WITH_OUTPUTS &&
                starts_as_one(c, 16 * d + LANE_ROW + ROW_STEP(r), column + LANE_COLUMN + w))
                AT(state[d], r, w) = 1;
    });
}

INLINE void store_state(const tile_c state[DEPTH], matrix to, int column) {
    if (to.dtype)
        EACH_TILE(d, DEPTH, store_elements(to, 16 * d, column, state[d]));
}

// Returns this sub-group's columns of the checkpoint that is due before a chunk, with no rows if
// none is. A checkpoint is padded to whole tiles.
INLINE matrix checkpoint_at(layout l, pass_layout c, task t, long chunk, global void *workspace) {
    const long edge = (chunk + IS_BACKWARD) * CHUNK; // the token that the state is at
    const long id =
        first_chunk_id(t.tokens.number, t.sequence, LONG_CHUNK) + chunk / (LONG_CHUNK / CHUNK);
    const int column = t.first_column + OWN_COLUMN;
    const bool is_due =
        ((edge & (LONG_CHUNK - 1)) == 0 || edge >= t.tokens.length) && column < l.strides[2];
    return matrix_in(workspace, l, position(l, id, t.head, 0) + column, l.strides[2],
                     is_due ? c.key_dim : 0, TILE_N);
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

    // The loop ends at its top. From its bottom, Intel's compiler would hold the state twice.
    float whole_decay = 1;
    for (;; left--) {
        local stage *s = stages + (STAGES == 2 ? left & 1 : UNSEEN_ZERO(call.pass.heads));
        finish_copies();
        if (!left)
            break;
        if (STAGES == 1 || left > 1)
            fill_stage(STAGES == 2 ? stages + (~left & 1) : s, call.pass, t, key_head,
                       chunk + (STAGES - 1) * step, q, k, v, workspace);
        if (STAGES == 1)
            finish_copies();

        const bool ill = DELTA_RULE && s->intra.is_ill_conditioned;
        token_sums by_k;
        token_sums by_q;
        WITH_TERMS(ill,
                   recall(two_terms, &by_k, &by_q, state, s,
                          checkpoint_at(call.stores.kept.states, call.pass, t, chunk, workspace)));
        token_sums y = find_residual(by_k, s);
        if (DELTA_RULE)
            solve(&y, s, results_of(call.pass, t, chunk, workspace), ill);

        // Backwards, out is dv.
        if (PASS != WITH_CHECKPOINTS && call.pass.out.dtype && !own.reduces) {
            const token_sums x =
                IS_BACKWARD ? scale_tokens(y, s->intra.beta) : find_outputs(by_q, y, s, ill);
            store_tokens(values_of(out, call.pass.out, call.pass, t, chunk),
                         apply_epilogue(x, s, skip, values_of(z, call.z, call.pass, t, chunk)));
        }
        if ((IS_BACKWARD || (DELTA_RULE && PASS == WITH_CHECKPOINTS)) &&
            call.stores.kept.tokens.dtype)
            store_tokens(values_of(workspace, call.stores.kept.tokens, call.pass, t, chunk), y);

        WITH_TERMS(ill, update_state(two_terms, state, y, s));
        whole_decay *= s->intra.decay;
        chunk += step;
    }

    if (!DELTA_RULE && own.reduces)
        store_transfer(whole_decay, call.pass, own, workspace);
    const state_view end = work_tile_end(call.pass, own, state_out, SLOTS_OUT, workspace);
    store_state(state, as_matrix(end, call.pass.key_dim, stored_columns(call.pass, own)),
                t.first_column + OWN_COLUMN);
}
