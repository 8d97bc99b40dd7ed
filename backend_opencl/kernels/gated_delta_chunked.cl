// The gated delta rule, CHUNK tokens at a time, in f32. With a_i the decay from the chunk's start
// through token i, and g_ij the decay from after token j through token i:
//
//     T = (I + strict_lower(diag(beta) K K^T o g))^-1 diag(beta)      R = V - diag(a) K S
//     O = diag(a) Q S + lower(Q K^T o g) T R
//     S <- a_last S + K^T diag(g_last) T R
//
// The two matrices that multiply R do not depend on S, so `delta_prepare` makes them for all chunks
// at once, with `scale` and the l2 norm folded in. Decays are products of steps, so any strength is
// exact. `delta_walk` then needs five barriers a chunk, where the recurrence needs two a token.

// A record, in rows of LANES floats.
enum { CARRY_ROWS = 0, OUTPUT_ROWS = CHUNK, RECALL_ROW = 2 * CHUNK, QUERY_ROW, DECAY_ROW };

// ---- Prepare ----

PLAIN_KERNEL void delta_prepare(DELTA_PARAMETERS) {
    local float4 k_tile[CHUNK * PITCH];
    local float4 q_tile[CHUNK * PITCH];
    local float k_norm[LANES], q_norm[LANES], steps[LANES], betas[LANES];
    local float l[CHUNK][LANES], p[CHUNK][LANES], t[CHUNK][LANES];

    const prepared own = find_prepared(c.walk, workspace, first_group);
    if (!own.exists)
        return;
    load_tile(k_tile, k, c.walk.k, own, c.walk.key_dim);
    load_tile(q_tile, q, c.walk.q, own, c.walk.key_dim);
    meet();

    const int i = (int)(get_local_id(0) / LANES);
    const int j = (int)(get_local_id(0) % LANES);
    const bool in_triangle = i < CHUNK && j <= i;
    overlaps overlap = {0, 0, 0};
    if (in_triangle)
        overlap = find_overlaps(k_tile, q_tile, i, j);
    if (i == j) {
        k_norm[i] = norm_factor(c, overlap.kk);
        q_norm[i] = c.scale * norm_factor(c, overlap.qq);
    }

    for (int head = own.key_head * c.walk.group; head < (own.key_head + 1) * c.walk.group; head++) {
        if (i == 0) {
            steps[j] = decay_factor(
                bits_to_float(gate_bits(log_decay, c.log_decay, own.tokens, own.first + j, head),
                              (int)c.log_decay.dtype));
            betas[j] = bits_to_float(gate_bits(beta, c.beta, own.tokens, own.first + j, head),
                                     (int)c.beta.dtype);
        }
        meet();

        if (i < CHUNK) {
            const float weight = k_norm[j] * decay_between(steps, j, i);
            l[i][j] = in_triangle ? overlap.kk * weight * k_norm[i] * betas[i] : 0.0f;
            p[i][j] = in_triangle ? overlap.qk * weight * q_norm[i] : 0.0f;
        }
        meet();

        global float *record = workspace + record_at(c.walk, own.id, head);
        const float to_end = decay_between(steps, i, CHUNK - 1) * k_norm[i];
        if (i == 0)
            solve_column(t, l, betas[j], j);
        if (i == LANES - 1) {
            const float from_start = decay_between(steps, -1, j);
            record[RECALL_ROW * LANES + j] = -from_start * k_norm[j];
            record[QUERY_ROW * LANES + j] = from_start * q_norm[j];
            record[DECAY_ROW * LANES + j] = from_start;
        }
        meet();

        if (i < CHUNK) {
            float output = 0;
            UNROLLED (m, CHUNK)
                output = fma(p[i][m], t[m][j], output);
            record[(CARRY_ROWS + i) * LANES + j] = to_end * t[i][j];
            record[(OUTPUT_ROWS + i) * LANES + j] = output;
        }
    }
}

// ---- Walk ----

typedef struct {
    chunk_inputs in;         // its V becomes R
    float by_k[CHUNK][KEYS]; // each team's part of K S, for each lane
    float by_q[CHUNK][KEYS];
    float carried[LANES][LANES];
} shared_chunk;

INLINE void recall(sixteen state, local shared_chunk *s) {
    STEPPED (part, CHUNK / RECALLED_AT_ONCE) {
        const int first = part * RECALLED_AT_ONCE;
        float by_k[RECALLED_AT_ONCE];
        float by_q[RECALLED_AT_ONCE];
        UNROLLED (i, RECALLED_AT_ONCE) {
            by_k[i] = dot16(team_row(s->in.k[first + i] + TEAM * LANES), state);
            by_q[i] = dot16(team_row(s->in.q[first + i] + TEAM * LANES), state);
        }
        UNROLLED (i, RECALLED_AT_ONCE) {
            s->by_k[first + i][ITEM] = by_k[i];
            s->by_q[first + i][ITEM] = by_q[i];
        }
    }
}

INLINE void subtract(local shared_chunk *s, bool has_values) {
    STEPPED (n, TEAM_TOKENS) {
        const int i = n * TEAMS + TEAM;
        if (i < CHUNK)
            s->in.v[LANE][i] =
                fma(s->in.record[RECALL_ROW * LANES + i], sum_over_teams(s->by_k[i] + LANE, LANES),
                    has_values ? s->in.v[LANE][i] : 0.0f);
    }
}

INLINE void solve(delta_call c, task t, long first, local shared_chunk *s, global void *out) {
    STEPPED (n, TEAM_TOKENS) {
        const int i = n * TEAMS + TEAM;
        if (i >= CHUNK)
            continue;
        float carried = 0;
        float added = 0;
        STEPPED (four, CHUNK / 4) {
            const float4 r = four_of(s->in.v[LANE], four);
            carried = dot4(four_of(s->in.record + (CARRY_ROWS + i) * LANES, four), r, carried);
            added = dot4(four_of(s->in.record + (OUTPUT_ROWS + i) * LANES, four), r, added);
        }
        s->carried[i][LANE] = carried;
        const float result = fma(s->in.record[QUERY_ROW * LANES + i],
                                 sum_over_teams(s->by_q[i] + LANE, LANES), added);
        store_output(out, c.walk, t, first + i, t.first_column + LANE, result);
    }
}

INLINE sixteen update(sixteen state, const local shared_chunk *s) {
    state = scale16(state, s->in.record[DECAY_ROW * LANES + CHUNK - 1]);
    STEPPED (i, CHUNK)
        state = add16(state, s->carried[i][LANE], team_row(s->in.k[i] + TEAM * LANES));
    return state;
}

TEAM_KERNEL(KEYS) void delta_walk(DELTA_PARAMETERS) {
    SHARED_CHUNK(shared_chunk, shared);

    const leg own = find_leg(c.walk, workspace, first_group);
    const task t = own.t;
    if (!own.is_due)
        return;
    sixteen state = open_leg(c.walk, own, 0, state_in, SLOTS_IN, workspace, scratch);
    fetched x;
    fetch(&x, c.walk, find_chunk(c.walk, t, own.first), true, q, k, v, workspace);

    long chunk = own.first;
    do {
        next_chunk(&x, &shared->in, c.walk, t, chunk, min(chunk + 1, own.end - 1), true, q, k, v,
                   workspace);
        recall(state, shared);
        meet();
        subtract(shared, t.first_column < c.walk.value_dim);
        meet();
        solve(c, shown_task(own), chunk * CHUNK, shared, out);
        meet();
        state = update(state, shared);
    } while (++chunk < own.end);
    close_leg(state, c.walk, own, 0, state_out, SLOTS_OUT, workspace, scratch);
}
