// The two state passes of the backward pass, in f32 and for both ops. core/families/recurrence.h
// has the equations. With X = (I + strict_lower(diag(beta) K K^T o g))^-1:
//
//     forwards    E = (I + strict_lower(K K^T o g) diag(beta))^-1 (V - diag(a) K S)
//                 S <- a_last S + K^T diag(c beta) E
//     backwards   W = X^T (lower(Q K^T o g)^T dO + diag(c) K dS)
//                 dS <- a_last dS - K^T diag(a beta) W + Q^T diag(a) dO
//
// In both directions, one matrix multiplies the values and another multiplies K S. One kernel
// therefore serves both, from the results that `backward_intra` computes for its direction. It
// stores E or W for each token, and a checkpoint of the state for each long chunk.
#include "backend_opencl/linear_attention/chunks.cl"

// The intra-chunk results, in rows of LANES floats.
enum {
    VALUE_ROWS = 0,
    RECALL_ROWS = CHUNK,
    KEY_WRITE_ROW = 2 * CHUNK,
    QUERY_ROW,
    BETA_ROW,
    DECAY_ROW
};

// ---- The intra-chunk pass ----

// Writes entry j of the chunk's decays and betas. Either direction also stores them for the later
// kernels.
INLINE void load_gates(attention_call c, intra_task own, int j, int head,
                       const global void *log_decay, const global void *beta, const global void *A,
                       const global void *dt_bias, global float *workspace, local float *steps,
                       local float *betas) {
    const token_gates g = load_token_gates(c, own, j, head, log_decay, beta, A, dt_bias);
    const bool is_token = j < CHUNK && own.first + j < own.tokens.length;
    steps[j] = is_token ? decay_factor(g.log_decay) : 1.0f;
    betas[j] = is_token ? g.beta : 0.0f;
    if (is_token)
        keep_gates(c, own, j, head, g.log_decay, g.beta, workspace);
}

PLAIN_KERNEL void backward_intra(ATTENTION_PARAMETERS) {
    local float4 k_tile[CHUNK * PITCH];
    local float4 q_tile[CHUNK * PITCH];
    local float k_norm[LANES], q_norm[LANES], steps[LANES], betas[LANES];
    local float l[CHUNK][LANES], p[CHUNK][LANES], x[CHUNK][LANES];

    const intra_task own = find_intra_task(c.pass, workspace, first_group);
    if (!own.exists)
        return;
    load_key_rows(k_tile, k, c.pass.k, own, c.pass.key_dim);
    load_key_rows(q_tile, q, c.pass.q, own, c.pass.key_dim);
    local_barrier();

    const int i = (int)(get_local_id(0) / LANES);
    const int j = (int)(get_local_id(0) % LANES);
    const bool in_triangle = i < CHUNK && j <= i;
    grams gram = {0, 0, 0};
    if (in_triangle)
        gram = find_grams(k_tile, q_tile, i, j);
    if (i == j) {
        k_norm[i] = norm_factor(c.l2norm, gram.kk);
        q_norm[i] = c.scale * norm_factor(c.l2norm, gram.qq);
    }
    if (i == j && i < CHUNK && own.first + i < own.tokens.length)
        keep_norms(c, own, i, q_norm[i], k_norm[i], workspace);

    // ssd's forward direction reads neither matrix.
    const bool recalls = c.delta_rule || c.backwards;
    for (int head = own.key_head * c.pass.group; head < (own.key_head + 1) * c.pass.group; head++) {
        if (i == 0)
            load_gates(c, own, j, head, log_decay, beta, A, dt_bias, workspace, steps, betas);
        local_barrier();

        if (i < CHUNK) {
            const float weight = recalls ? k_norm[j] * decay_between(steps, j, i) : 0.0f;
            l[i][j] =
                in_triangle ? gram.kk * weight * k_norm[i] * betas[c.backwards ? i : j] : 0.0f;
            p[i][j] = in_triangle ? gram.qk * weight * q_norm[i] : 0.0f;
            x[i][j] = i == j;
        }
        local_barrier();

        global float *intra = workspace + intra_at(c.pass, own.id, head);
        const bool has_rows = i == LANES - 1;
        const float from_start =
            has_rows || (c.delta_rule && !c.backwards) ? decay_between(steps, -1, j) : 0.0f;
        const float to_end = has_rows || c.backwards ? decay_between(steps, j, CHUNK - 1) : 0.0f;
        if (i == 0 && c.delta_rule)
            solve_column(x, l, 1, j);
        if (has_rows) {
            intra[KEY_WRITE_ROW * LANES + j] =
                (c.backwards ? -from_start : to_end) * betas[j] * k_norm[j];
            intra[QUERY_ROW * LANES + j] =
                j < CHUNK && own.first + j < own.tokens.length ? from_start * q_norm[j] : 0.0f;
            intra[BETA_ROW * LANES + j] = betas[j];
            intra[DECAY_ROW * LANES + j] = from_start;
        }
        local_barrier();

        if (i < CHUNK) {
            const int column = min(j, CHUNK - 1);
            float on_values = c.backwards ? 0.0f : x[i][j];
            for (int m = i; m <= column && c.backwards; m++)
                on_values = fma(x[m][i], p[column][m], on_values);
            intra[(VALUE_ROWS + i) * LANES + j] = on_values;
            intra[(RECALL_ROWS + i) * LANES + j] =
                (c.backwards ? x[column][i] * to_end : -x[i][j] * from_start) * k_norm[j];
        }
        local_barrier();
    }
}

// ---- The state pass ----

typedef struct {
    chunk_inputs in;
    float parts[CHUNK][STRIPS][KEYS];   // each sub-group's part of K S, for each lane
    float recalled[COLUMNS][LANES + 4]; // K S, by column
    float written[COLUMNS][LANES + 4];
} shared_chunk;

INLINE void keep_state(const vec16 state[STRIPS], attention_call c, task t, long first,
                       global void *workspace) {
    const layout l = c.stores.kept.states;
    const long id = first_chunk_id(t.tokens.number, t.sequence, LONG_CHUNK) + first / LONG_CHUNK;
    UNROLLED (strip, STRIPS) {
        const int column = t.first_column + strip * LANES + LANE + UNSEEN_ZERO(first);
        const int keys = column < c.pass.value_dim ? c.pass.key_dim - SUB_GROUP_ID * LANES : 0;
        long at = position(l, id, t.head, SUB_GROUP_ID * LANES) + column;
        UNROLLED (key, LANES) {
            if (key < keys)
                store_float(workspace, ACT == BF16 ? BF16 : F32, at, state[strip].at[key]);
            at += l.strides[2];
        }
    }
}

INLINE void add_parts(local shared_chunk *s) {
    STEPPED (n, OWN_TOKENS)
        UNROLLED (strip, STRIPS)
            if (n * SUB_GROUP_COUNT + SUB_GROUP_ID < CHUNK)
                s->recalled[strip * LANES + LANE][n * SUB_GROUP_COUNT + SUB_GROUP_ID] =
                    sum_over_sub_groups(s->parts[n * SUB_GROUP_COUNT + SUB_GROUP_ID][strip] + LANE,
                                        LANES);
}

// Returns E or W for token i of the chunk.
INLINE float solve(const local shared_chunk *s, int i, int column) {
    float y = 0;
    STEPPED (four, CHUNK / 4) {
        y = dot4(four_of(s->in.intra + (VALUE_ROWS + i) * LANES, four),
                 four_of(s->in.v[column], four), y);
        y = dot4(four_of(s->in.intra + (RECALL_ROWS + i) * LANES, four),
                 four_of(s->recalled[column], four), y);
    }
    return y;
}

INLINE void write_tokens(attention_call c, task t, long first, local shared_chunk *s,
                         const float *skip, global void *out, global void *workspace) {
    STEPPED (n, OWN_TOKENS)
        UNROLLED (strip, STRIPS) {
            const int i = n * SUB_GROUP_COUNT + SUB_GROUP_ID;
            const int own = strip * LANES + LANE + UNSEEN_ZERO(first);
#ifdef POCL_DEVICE_ADDRESS_BITS // PoCL 3.1 leads every item into a branch that holds solve's loop
            const float y = solve(s, min(i, CHUNK - 1), own);
            if (i >= CHUNK)
                continue;
#else
            if (i >= CHUNK)
                continue;
            const float y = solve(s, i, own);
#endif
            s->written[own][i] = y;
            if (c.pass.out.dtype)
                store_output(
                    out, c.pass, t, first + i, t.first_column + own,
                    fma(s->in.intra[BETA_ROW * LANES + i], y, skip[strip] * s->in.v[own][i]));
            if (c.stores.kept.tokens.dtype && first + i < t.tokens.length &&
                t.first_column + own < c.pass.value_dim)
                store_float(workspace, ACT == BF16 ? BF16 : F32,
                            token_at(c.stores.kept.tokens, t.tokens, first + i, t.head) +
                                t.first_column + own,
                            y);
        }
}

SUB_GROUP_KERNEL(KEYS) void backward_state_pass(ATTENTION_PARAMETERS) {
    SHARED_CHUNK(shared_chunk, shared);
    UNIFORM(attention_call, call, c);

    const task t = find_task(c.pass, workspace, first_group);
    window_range work = range_in_window(c.pass.sequences, t.tokens, CHUNK);
    if (!work.is_due || !t.tokens.length)
        return;
    const bool opens = work.opens;
    work.opens = c.backwards ? work.closes : opens;
    work.closes = c.backwards ? opens : work.closes;
    vec16 state[STRIPS];
    float skip[STRIPS];
    UNROLLED (strip, STRIPS) {
        const int column = min(t.first_column + strip * LANES + LANE, call.pass.value_dim - 1);
        skip[strip] = bits_to_float(parameter_bits(D, call.D, t.head, column), call.D.dtype);
        state[strip] =
            open_state(call.pass, t, strip, work, state_in, SLOTS_IN, workspace, scratch);
        local_barrier();
    }
    const int step = c.backwards ? -1 : 1;
    const bool recalls = c.delta_rule || c.backwards;
    long chunk = c.backwards ? work.end - 1 : work.first;
    int left = (int)(work.end - work.first);
    fetched x;
    fetch(&x, call.pass, find_chunk(call.pass, t, chunk), c.backwards, q, k, v, workspace);

    do {
        const long first = chunk * CHUNK;
        const long edge = first + (c.backwards ? CHUNK : 0); // the token that the state is at
        if (call.stores.kept.states.dtype && (edge % LONG_CHUNK == 0 || edge >= t.tokens.length))
            keep_state(state, call, t, first, workspace);
        next_chunk(&x, &shared->in, call.pass, t, chunk, chunk + (left > 1 ? step : 0), c.backwards,
                   q, k, v, workspace);
        if (recalls)
            recall_strips(state, shared->in.k, shared->parts);
        local_barrier();
        if (recalls)
            add_parts(shared);
        local_barrier();
        if (recalls)
            write_tokens(call, t, first, shared, skip, out, workspace);
        local_barrier();
        const local float *intra = shared->in.intra;
        UNROLLED (strip, STRIPS)
            state[strip] = scale16(state[strip], intra[DECAY_ROW * LANES + CHUNK - 1]);
        if (c.delta_rule)
            add_tokens(state, shared->in.k, intra + KEY_WRITE_ROW * LANES, shared->written);
        if (c.backwards || !c.delta_rule)
            add_tokens(state, c.backwards ? shared->in.q : shared->in.k,
                       intra + (c.backwards ? QUERY_ROW : KEY_WRITE_ROW) * LANES, shared->in.v);
        chunk += step;
    } while (--left > 0);
    UNROLLED (strip, STRIPS)
        close_state(state[strip], call.pass, t, strip, work, state_out, SLOTS_OUT, workspace,
                    scratch);
}
