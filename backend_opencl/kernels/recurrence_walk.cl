// The two walks of the backward pass of gated_delta and ssd, CHUNK tokens at a time, in f32.
// core/recurrence.h has the equations. With X = (I + strict_lower(diag(beta) K K^T o g))^-1:
//
//     forwards    E = (I + strict_lower(K K^T o g) diag(beta))^-1 (V - diag(a) K S)
//                 S <- a_last S + K^T diag(c beta) E
//     backwards   W = X^T (lower(Q K^T o g)^T dO + diag(c) K dS)
//                 dS <- a_last dS - K^T diag(a beta) W + Q^T diag(a) dO
//
// Both are one matrix on the values plus another on K S, so one walk serves, from the record that
// `recurrence_prepare` makes for its direction. It keeps E or W, and the state at each long chunk.

#define RECURRENCE_PARAMETERS                                                                      \
    const recurrence_call c, WALK_BUFFERS, const global void *log_decay, const global void *beta,  \
        const global void *A, const global void *dt_bias, const global void *D, long first_group

// A record, in rows of LANES floats.
enum { VALUE_ROWS = 0, RECALL_ROWS = CHUNK, CARRY_ROW = 2 * CHUNK, QUERY_ROW, BETA_ROW, DECAY_ROW };

// ---- Prepare ----

// Entry j of the chunk's steps and betas. Either direction also leaves them for the later kernels.
INLINE void load_gates(recurrence_call c, prepared own, int j, int head,
                       const global void *log_decay, const global void *beta, const global void *A,
                       const global void *dt_bias, global float *workspace, local float *steps,
                       local float *betas) {
    const long t = own.first + j;
    float step = bits_to_float(gate_bits(log_decay, c.log_decay, own.tokens, t, head),
                               (int)c.log_decay.dtype);
    float factor = bits_to_float(gate_bits(beta, c.beta, own.tokens, t, head), (int)c.beta.dtype);
    const bool is_token = j < CHUNK && t < own.tokens.length;
    if (!c.delta_rule && is_token) {
        const float raw = factor + bits_to_float(parameter_bits(dt_bias, c.dt_bias, head, 0),
                                                 (int)c.dt_bias.dtype);
        factor = clamp_step(c.softplus ? softplus(raw) : raw, c.dt_min, c.dt_max);
        step =
            factor * finite_decay(bits_to_float(parameter_bits(A, c.A, head, 0), (int)c.A.dtype));
    }
    steps[j] = is_token ? decay_factor(step) : 1.0f;
    betas[j] = is_token ? factor : 0.0f;
    if (is_token) {
        const long at = c.gates + 2 * ((own.tokens.number + t) * c.walk.heads + head);
        workspace[at] = step;
        workspace[at + 1] = factor;
    }
}

PLAIN_KERNEL void recurrence_prepare(RECURRENCE_PARAMETERS) {
    local float4 k_tile[CHUNK * PITCH];
    local float4 q_tile[CHUNK * PITCH];
    local float k_norm[LANES], q_norm[LANES], steps[LANES], betas[LANES];
    local float l[CHUNK][LANES], p[CHUNK][LANES], x[CHUNK][LANES];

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
        k_norm[i] = c.l2norm ? rsqrt(overlap.kk + 1e-6f) : 1.0f;
        q_norm[i] = c.scale * (c.l2norm ? rsqrt(overlap.qq + 1e-6f) : 1.0f);
    }
    if (i == j && i < CHUNK && own.first + i < own.tokens.length) {
        const long number = own.tokens.number + own.first + i;
        const long at = c.norms + 2 * (number * (c.walk.heads / c.walk.group) + own.key_head);
        workspace[at] = q_norm[i];
        workspace[at + 1] = k_norm[i];
    }

    const bool recalls = c.delta_rule || c.backwards; // or the walk reads neither matrix
    for (int head = own.key_head * c.walk.group; head < (own.key_head + 1) * c.walk.group; head++) {
        if (i == 0)
            load_gates(c, own, j, head, log_decay, beta, A, dt_bias, workspace, steps, betas);
        meet();

        if (i < CHUNK) {
            const float weight = recalls ? k_norm[j] * decay_between(steps, j, i) : 0.0f;
            l[i][j] =
                in_triangle ? overlap.kk * weight * k_norm[i] * betas[c.backwards ? i : j] : 0.0f;
            p[i][j] = in_triangle ? overlap.qk * weight * q_norm[i] : 0.0f;
            x[i][j] = i == j;
        }
        meet();

        global float *record = workspace + record_at(c.walk, own.id, head);
        const bool has_rows = i == LANES - 1;
        const float from_start =
            has_rows || (c.delta_rule && !c.backwards) ? decay_between(steps, -1, j) : 0.0f;
        const float to_end = has_rows || c.backwards ? decay_between(steps, j, CHUNK - 1) : 0.0f;
        if (i == 0 && c.delta_rule)
            solve_column(x, l, 1, j);
        if (has_rows) {
            record[CARRY_ROW * LANES + j] =
                (c.backwards ? -from_start : to_end) * betas[j] * k_norm[j];
            record[QUERY_ROW * LANES + j] =
                j < CHUNK && own.first + j < own.tokens.length ? from_start * q_norm[j] : 0.0f;
            record[BETA_ROW * LANES + j] = betas[j];
            record[DECAY_ROW * LANES + j] = from_start;
        }
        meet();

        if (i < CHUNK) {
            const int column = min(j, CHUNK - 1);
            float on_values = c.backwards ? 0.0f : x[i][j];
            for (int m = i; m <= column && c.backwards; m++)
                on_values = fma(x[m][i], p[column][m], on_values);
            record[(VALUE_ROWS + i) * LANES + j] = on_values;
            record[(RECALL_ROWS + i) * LANES + j] =
                (c.backwards ? x[column][i] * to_end : -x[i][j] * from_start) * k_norm[j];
        }
        meet();
    }
}

// ---- Walk ----

typedef struct {
    chunk_inputs in;
    float parts[CHUNK][STRIPS][KEYS];   // each team's part of K S, for each lane
    float recalled[COLUMNS][LANES + 4]; // K S, by column
    float carried[COLUMNS][LANES + 4];
} shared_chunk;

INLINE void keep_state(const sixteen state[STRIPS], recurrence_call c, task t, long first,
                       global void *workspace) {
    const layout l = c.kept.states;
    const long id = first_chunk_id(t.tokens.number, t.sequence, LONG_CHUNK) + first / LONG_CHUNK;
    // Always 0. Intel's compiler would otherwise lift each key's test out of the walk, and spill.
    const int zero = SUB_GROUPS && first < 0;
    UNROLLED (strip, STRIPS) {
        const int column = t.first_column + strip * LANES + LANE + zero;
        const int keys = column < c.walk.value_dim ? c.walk.key_dim - TEAM * LANES : 0;
        long at = position(l, id, t.head, TEAM * LANES) + column;
        UNROLLED (key, LANES) {
            if (key < keys)
                store_float(workspace, ACT == BF16 ? BF16 : F32, at, state[strip].at[key]);
            at += l.strides[2];
        }
    }
}

INLINE void add_parts(local shared_chunk *s) {
    STEPPED (n, TEAM_TOKENS)
        UNROLLED (strip, STRIPS)
            if (n * TEAMS + TEAM < CHUNK)
                s->recalled[strip * LANES + LANE][n * TEAMS + TEAM] =
                    sum_over_teams(s->parts[n * TEAMS + TEAM][strip] + LANE, LANES);
}

// E or W of token i of the chunk.
INLINE float solve(const local shared_chunk *s, int i, int column) {
    float y = 0;
    STEPPED (four, CHUNK / 4) {
        y = dot4(four_of(s->in.record + (VALUE_ROWS + i) * LANES, four),
                 four_of(s->in.v[column], four), y);
        y = dot4(four_of(s->in.record + (RECALL_ROWS + i) * LANES, four),
                 four_of(s->recalled[column], four), y);
    }
    return y;
}

INLINE void write_tokens(recurrence_call c, task t, long first, local shared_chunk *s,
                         const float *skip, global void *out, global void *workspace) {
    STEPPED (n, TEAM_TOKENS)
        UNROLLED (strip, STRIPS) {
            const int i = n * TEAMS + TEAM;
            const int own = strip * LANES + LANE;
#ifdef POCL_DEVICE_ADDRESS_BITS // PoCL 3.1 leads every item into a branch that holds solve's loop
            const float y = solve(s, min(i, CHUNK - 1), own);
            if (i >= CHUNK)
                continue;
#else
            if (i >= CHUNK)
                continue;
            const float y = solve(s, i, own);
#endif
            s->carried[own][i] = y;
            if (c.walk.out.dtype)
                store_output(
                    out, c.walk, t, first + i, t.first_column + own,
                    fma(s->in.record[BETA_ROW * LANES + i], y, skip[strip] * s->in.v[own][i]));
            if (c.kept.tokens.dtype && first + i < t.tokens.length &&
                t.first_column + own < c.walk.value_dim)
                store_float(
                    workspace, ACT == BF16 ? BF16 : F32,
                    token_at(c.kept.tokens, t.tokens, first + i, t.head) + t.first_column + own, y);
        }
}

TEAM_KERNEL(KEYS) void recurrence_walk(RECURRENCE_PARAMETERS) {
    SHARED_CHUNK(shared_chunk, shared);
    UNIFORM(recurrence_call, call, c);

    const task t = find_task(c.walk, workspace, first_group);
    stint work = window_stint(c.walk.sequences, t.tokens, CHUNK);
    if (!work.is_due || !t.tokens.length)
        return;
    const bool opens = work.opens;
    work.opens = c.backwards ? work.closes : opens;
    work.closes = c.backwards ? opens : work.closes;
    sixteen state[STRIPS];
    float skip[STRIPS];
    UNROLLED (strip, STRIPS) {
        const int column = min(t.first_column + strip * LANES + LANE, call.walk.value_dim - 1);
        skip[strip] = bits_to_float(parameter_bits(D, call.D, t.head, column), (int)call.D.dtype);
        state[strip] =
            open_state(call.walk, t, strip, work, state_in, SLOTS_IN, workspace, scratch);
        meet();
    }
    const int step = c.backwards ? -1 : 1;
    const bool recalls = c.delta_rule || c.backwards;
    long chunk = c.backwards ? work.end - 1 : work.first;
    int left = (int)(work.end - work.first);
    fetched x;
    fetch(&x, call.walk, find_chunk(call.walk, t, chunk), c.backwards, q, k, v, workspace);

    do {
        const long first = chunk * CHUNK;
        const long edge = first + (c.backwards ? CHUNK : 0); // where the state is
        if (call.kept.states.dtype && (edge % LONG_CHUNK == 0 || edge >= t.tokens.length))
            keep_state(state, call, t, first, workspace);
        next_chunk(&x, &shared->in, call.walk, t, chunk, chunk + (left > 1 ? step : 0), c.backwards,
                   q, k, v, workspace);
        if (recalls)
            recall_strips(state, shared->in.k, shared->parts);
        meet();
        if (recalls)
            add_parts(shared);
        meet();
        if (recalls)
            write_tokens(call, t, first, shared, skip, out, workspace);
        meet();
        const local float *record = shared->in.record;
        UNROLLED (strip, STRIPS)
            state[strip] = scale16(state[strip], record[DECAY_ROW * LANES + CHUNK - 1]);
        if (c.delta_rule)
            add_tokens(state, shared->in.k, record + CARRY_ROW * LANES, shared->carried);
        if (c.backwards || !c.delta_rule)
            add_tokens(state, c.backwards ? shared->in.q : shared->in.k,
                       record + (c.backwards ? QUERY_ROW : CARRY_ROW) * LANES, shared->in.v);
        chunk += step;
    } while (--left > 0);
    UNROLLED (strip, STRIPS)
        close_state(state[strip], call.walk, t, strip, work, state_out, SLOTS_OUT, workspace,
                    scratch);
}
