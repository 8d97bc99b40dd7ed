// The chunked gated delta rule in f32, in the WY form of Yang et al. (arXiv:2406.06484,
// arXiv:2412.06464). Let a_i be the decay from the chunk's start through token i, and g_ij the
// decay from after token j through token i:
//
//     T = (I + strict_lower(diag(beta) K K^T o g))^-1 diag(beta)      R = V - diag(a) K S
//     O = diag(a) Q S + lower(Q K^T o g) T R
//     S <- a_last S + K^T diag(g_last) T R
//
// The two matrices that multiply R do not depend on S, so `delta_intra` computes them for all
// chunks at once, with `scale` and the l2 norm multiplied in. Decays are products of steps, so any
// strength is exact. `delta_state_pass` then needs five barriers for a chunk, where the decode
// kernel needs two for a token. It takes one strip.
#include "backend_opencl/linear_attention/split_state.cl"

// The intra-chunk results, in rows of LANES floats.
enum { KEY_WRITE_ROWS = 0, OUTPUT_ROWS = CHUNK, RECALL_ROW = 2 * CHUNK, QUERY_ROW, DECAY_ROW };

// ---- The intra-chunk pass ----

PLAIN_KERNEL void delta_intra(ATTENTION_PARAMETERS) {
    local float4 k_tile[CHUNK * PITCH];
    local float4 q_tile[CHUNK * PITCH];
    local float k_norm[LANES], q_norm[LANES], steps[LANES], betas[LANES];
    local float l[CHUNK][LANES], p[CHUNK][LANES], t[CHUNK][LANES];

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

    for (int head = own.key_head * c.pass.group; head < (own.key_head + 1) * c.pass.group; head++) {
        if (i == 0) {
            const token_gates g = load_token_gates(c, own, j, head, log_decay, beta, A, dt_bias);
            steps[j] = decay_factor(g.log_decay);
            betas[j] = g.beta;
        }
        local_barrier();

        if (i < CHUNK) {
            const float weight = k_norm[j] * decay_between(steps, j, i);
            l[i][j] = in_triangle ? gram.kk * weight * k_norm[i] * betas[i] : 0.0f;
            p[i][j] = in_triangle ? gram.qk * weight * q_norm[i] : 0.0f;
        }
        local_barrier();

        global float *intra = workspace + intra_at(c.pass, own.id, head);
        const float to_end = decay_between(steps, i, CHUNK - 1) * k_norm[i];
        if (i == 0)
            solve_column(t, l, betas[j], j);
        if (i == LANES - 1) {
            const float from_start = decay_between(steps, -1, j);
            intra[RECALL_ROW * LANES + j] = -from_start * k_norm[j];
            intra[QUERY_ROW * LANES + j] = from_start * q_norm[j];
            intra[DECAY_ROW * LANES + j] = from_start;
        }
        local_barrier();

        if (i < CHUNK) {
            float output = 0;
            UNROLLED (m, CHUNK)
                output = fma(p[i][m], t[m][j], output);
            intra[(KEY_WRITE_ROWS + i) * LANES + j] = to_end * t[i][j];
            intra[(OUTPUT_ROWS + i) * LANES + j] = output;
        }
    }
}

// ---- The state pass ----

typedef struct {
    chunk_inputs in;         // its V becomes R
    float by_k[CHUNK][KEYS]; // each sub-group's part of K S, for each lane
    float by_q[CHUNK][KEYS];
    float written[LANES][LANES];
} shared_chunk;

INLINE void recall(vec16 state, local shared_chunk *s) {
    STEPPED (part, CHUNK / RECALLED_AT_ONCE) {
        const int first = part * RECALLED_AT_ONCE;
        float by_k[RECALLED_AT_ONCE];
        float by_q[RECALLED_AT_ONCE];
        UNROLLED (i, RECALLED_AT_ONCE) {
            by_k[i] = dot16(broadcast_keys(s->in.k[first + i]), state);
            by_q[i] = dot16(broadcast_keys(s->in.q[first + i]), state);
        }
        UNROLLED (i, RECALLED_AT_ONCE) {
            s->by_k[first + i][ITEM] = by_k[i];
            s->by_q[first + i][ITEM] = by_q[i];
        }
    }
}

INLINE void subtract(local shared_chunk *s, bool has_values) {
    STEPPED (n, OWN_TOKENS) {
        const int i = n * SUB_GROUP_COUNT + SUB_GROUP_ID;
        if (i < CHUNK)
            s->in.v[LANE][i] = fma(s->in.intra[RECALL_ROW * LANES + i],
                                   sum_over_sub_groups(s->by_k[i] + LANE, LANES),
                                   has_values ? s->in.v[LANE][i] : 0.0f);
    }
}

INLINE void solve(attention_call c, task t, long first, local shared_chunk *s, global void *out) {
    STEPPED (n, OWN_TOKENS) {
        const int i = n * SUB_GROUP_COUNT + SUB_GROUP_ID;
        if (i >= CHUNK)
            continue;
        float written = 0;
        float added = 0;
        STEPPED (four, CHUNK / 4) {
            const float4 r = four_of(s->in.v[LANE], four);
            written = dot4(four_of(s->in.intra + (KEY_WRITE_ROWS + i) * LANES, four), r, written);
            added = dot4(four_of(s->in.intra + (OUTPUT_ROWS + i) * LANES, four), r, added);
        }
        s->written[i][LANE] = written;
        const float result = fma(s->in.intra[QUERY_ROW * LANES + i],
                                 sum_over_sub_groups(s->by_q[i] + LANE, LANES), added);
        store_output(out, c.pass, t, first + i, t.first_column + LANE, result);
    }
}

INLINE vec16 update(vec16 state, const local shared_chunk *s) {
    state = scale16(state, s->in.intra[DECAY_ROW * LANES + CHUNK - 1]);
    STEPPED (i, CHUNK)
        state = add16(state, s->written[i][LANE], broadcast_keys(s->in.k[i]));
    return state;
}

SUB_GROUP_KERNEL(KEYS) void delta_state_pass(ATTENTION_PARAMETERS) {
    SHARED_CHUNK(shared_chunk, shared);

    const work_tile own = find_work_tile(c.pass, workspace, first_group);
    const task t = own.t;
    if (!own.is_due)
        return;
    vec16 state = open_work_tile(c.pass, own, 0, state_in, SLOTS_IN, workspace, scratch);
    fetched x;
    fetch(&x, c.pass, find_chunk(c.pass, t, own.first), true, q, k, v, workspace);

    long chunk = own.first;
    do {
        next_chunk(&x, &shared->in, c.pass, t, chunk, min(chunk + 1, own.end - 1), true, q, k, v,
                   workspace);
        recall(state, shared);
        local_barrier();
        subtract(shared, t.first_column < c.pass.value_dim);
        local_barrier();
        solve(c, shown_task(own), chunk * CHUNK, shared, out);
        local_barrier();
        state = update(state, shared);
    } while (++chunk < own.end);
    close_work_tile(state, c.pass, own, 0, state_out, SLOTS_OUT, workspace, scratch);
}
