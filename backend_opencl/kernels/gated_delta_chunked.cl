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
#define RECORD DELTA_RECORD_FLOATS(CHUNK)

INLINE long record_at(delta_call c, long id, int head) {
    return c.records + (id * c.heads + head) * RECORD;
}

// ---- Prepare: a work-group for each chunk and key head, and an item for each entry (i, j) ----

#define PITCH (KEYS / 4 + 1) // of a token's keys, in float4s; the odd one spreads the banks

INLINE void load_tile(local float4 *tile, const global void *data, layout l, span tokens,
                      long first, int key_head, int key_dim) {
    const int rows = (int)min(tokens.length - first, (long)CHUNK);
    const long corner = token_at(l, tokens, first, key_head);
    UNROLLED (pass, CHUNK * KEYS / PLAIN_ITEMS) {
        const int i = (int)((pass * PLAIN_ITEMS + (uint)get_local_id(0)) / KEYS);
        const int key = (int)((pass * PLAIN_ITEMS + (uint)get_local_id(0)) % KEYS);
        const float x =
            load_float(data, ACT, corner + min(i, rows - 1) * l.strides[1] + min(key, key_dim - 1));
        ((local float *)(tile + i * PITCH))[key] = (i < rows) & (key < key_dim) ? x : 0.0f;
    }
}

typedef struct {
    float kk; // k_i . k_j
    float qk; // q_i . k_j
    float qq; // q_i . q_i
} overlaps;

INLINE overlaps find_overlaps(const local float4 *k_tile, const local float4 *q_tile, int i,
                              int j) {
    overlaps sums = {0, 0, 0};
    for (int at = 0; at < KEYS / 4; at++) {
        const float4 q_i = q_tile[i * PITCH + at];
        const float4 k_j = k_tile[j * PITCH + at];
        sums.kk = dot4(k_tile[i * PITCH + at], k_j, sums.kk);
        sums.qk = dot4(q_i, k_j, sums.qk);
        sums.qq = dot4(q_i, q_i, sums.qq);
    }
    return sums;
}

// The product of the steps after token j, through token i.
INLINE float decay_between(const local float *steps, int j, int i) {
    float product = 1;
    for (int m = j + 1; m <= min(i, CHUNK - 1); m++)
        product *= steps[m];
    return product;
}

// Column j of T, by forward substitution.
INLINE void solve_column(local float (*t)[LANES], const local float (*l)[LANES], float beta,
                         int j) {
    float column[CHUNK];
    UNROLLED (i, CHUNK) {
        column[i] = i == j ? beta : 0.0f;
        UNROLLED (m, CHUNK)
            if (m < i)
                column[i] = fma(-l[i][m], column[m], column[i]);
        t[i][j] = column[i];
    }
}

PLAIN_KERNEL void delta_prepare(DELTA_PARAMETERS) {
    local float4 k_tile[CHUNK * PITCH];
    local float4 q_tile[CHUNK * PITCH];
    local float k_norm[LANES], q_norm[LANES], steps[LANES], betas[LANES];
    local float l[CHUNK][LANES], p[CHUNK][LANES], t[CHUNK][LANES];

    long group = first_group + (long)get_group_id(0);
    const int key_head = (int)take_digit(&group, c.heads / c.group);
    const long id = c.first_chunk + group;
    const long sequence = sequence_of_chunk(c.sequences, workspace, id, CHUNK);
    const span tokens = sequence_span(c.sequences, workspace, sequence);
    const long first = (id - first_chunk_id(tokens.number, sequence, CHUNK)) * CHUNK;
    if (first < 0 || first >= tokens.length || tokens.length < c.shortest)
        return;
    load_tile(k_tile, k, c.k, tokens, first, key_head, c.key_dim);
    load_tile(q_tile, q, c.q, tokens, first, key_head, c.key_dim);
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

    for (int head = key_head * c.group; head < (key_head + 1) * c.group; head++) {
        if (i == 0) {
            steps[j] = decay_factor(
                bits_to_float(gate_bits(log_decay, c.log_decay, tokens, first + j, head),
                              (int)c.log_decay.dtype));
            betas[j] =
                bits_to_float(gate_bits(beta, c.beta, tokens, first + j, head), (int)c.beta.dtype);
        }
        meet();

        if (i < CHUNK) {
            const float weight = k_norm[j] * decay_between(steps, j, i);
            l[i][j] = in_triangle ? overlap.kk * weight * k_norm[i] * betas[i] : 0.0f;
            p[i][j] = in_triangle ? overlap.qk * weight * q_norm[i] : 0.0f;
        }
        meet();

        global float *record = workspace + record_at(c, id, head);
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

// ---- Walk. Between the products with S, team t finishes tokens t, t + TEAMS, ... ----

#define TEAM_TOKENS ((CHUNK + TEAMS - 1) / TEAMS)
#define RECORD_SHARE ((RECORD + KEYS - 1) / KEYS)

typedef struct {
    float k[CHUNK][KEYS];
    float q[CHUNK][KEYS];
    float by_k[CHUNK][KEYS]; // each team's part of K S, for each lane
    float by_q[CHUNK][KEYS];
    float record[RECORD];
    float r[LANES][LANES + 4]; // V, then R, by column; the padding spreads the banks
    float carried[LANES][LANES];
} shared_chunk;

// Where a chunk's inputs are for this item. Past the sequence's end it repeats the last token, to
// which the record gives no weight.
typedef struct {
    long k;
    long q;
    long v;
    long record;
    int last;
} chunk_source;

INLINE chunk_source find_chunk(delta_call c, task t, long chunk) {
    const long first = chunk * CHUNK;
    const int key = min(ITEM, c.key_dim - 1);
    const int column = min(t.first_column + LANE, c.value_dim - 1);
    const chunk_source from = {
        token_at(c.k, t.tokens, first, t.head / c.group) + key,
        token_at(c.q, t.tokens, first, t.head / c.group) + key,
        token_at(c.v, t.tokens, first, t.head) + column,
        record_at(c, first_chunk_id(t.tokens.number, t.sequence, CHUNK) + chunk, t.head),
        (int)min(t.tokens.length - first, (long)CHUNK) - 1};
    return from;
}

#define TOKEN_BITS(name, i) load_bits(name, ACT, from.name + min(i, from.last) * c.name.strides[1])

#if SUB_GROUPS
// Intel's GPUs hide a load behind other threads, and have too few registers to hold a chunk.
INLINE void load_chunk(local shared_chunk *s, delta_call c, chunk_source from, const global void *q,
                       const global void *k, const global void *v, const global float *workspace) {
    ROLLED (i, CHUNK) {
        s->k[i][ITEM] = key_value(c, TOKEN_BITS(k, i));
        s->q[i][ITEM] = key_value(c, TOKEN_BITS(q, i));
    }
    ROLLED (n, TEAM_TOKENS)
        if (n * TEAMS + TEAM < CHUNK)
            s->r[LANE][n * TEAMS + TEAM] = bits_to_float(TOKEN_BITS(v, n * TEAMS + TEAM), ACT);
#pragma unroll 1
    for (int row = TEAM; row < RECORD / LANES; row += TEAMS)
        s->record[row * LANES + LANE] = team_read(workspace + from.record + row * LANES);
}
#else
// Other devices fetch each chunk into registers while they work on the one before.
typedef struct {
    uint k[CHUNK];
    uint q[CHUNK];
    uint v[TEAM_TOKENS];
    float record[RECORD_SHARE];
} fetched;

INLINE void fetch(fetched *x, delta_call c, chunk_source from, const global void *q,
                  const global void *k, const global void *v, const global float *workspace) {
    UNROLLED (i, CHUNK) {
        x->k[i] = TOKEN_BITS(k, i);
        x->q[i] = TOKEN_BITS(q, i);
    }
    UNROLLED (n, TEAM_TOKENS)
        x->v[n] = TOKEN_BITS(v, n * TEAMS + TEAM);
    UNROLLED (n, RECORD_SHARE)
        x->record[n] = workspace[from.record + min(n * KEYS + ITEM, RECORD - 1)];
}

INLINE void publish(const fetched *x, delta_call c, local shared_chunk *s) {
    UNROLLED (i, CHUNK) {
        s->k[i][ITEM] = key_value(c, x->k[i]);
        s->q[i][ITEM] = key_value(c, x->q[i]);
    }
    UNROLLED (n, TEAM_TOKENS)
        if (n * TEAMS + TEAM < CHUNK)
            s->r[LANE][n * TEAMS + TEAM] = bits_to_float(x->v[n], ACT);
    UNROLLED (n, RECORD_SHARE)
        if (n * KEYS + ITEM < RECORD)
            s->record[n * KEYS + ITEM] = x->record[n];
}
#endif

// A store to local memory holds back the loads after it, so take several tokens between stores.
#define RECALLED_AT_ONCE (SUB_GROUPS ? 1 : 4)

INLINE void recall(sixteen state, local shared_chunk *s) {
    STEPPED (part, CHUNK / RECALLED_AT_ONCE) {
        const int first = part * RECALLED_AT_ONCE;
        float by_k[RECALLED_AT_ONCE];
        float by_q[RECALLED_AT_ONCE];
        UNROLLED (i, RECALLED_AT_ONCE) {
            by_k[i] = dot16(team_row(s->k[first + i] + TEAM * LANES), state);
            by_q[i] = dot16(team_row(s->q[first + i] + TEAM * LANES), state);
        }
        UNROLLED (i, RECALLED_AT_ONCE) {
            s->by_k[first + i][ITEM] = by_k[i];
            s->by_q[first + i][ITEM] = by_q[i];
        }
    }
}

INLINE float sum_over_teams(const local float *parts) {
    float sum = 0;
    STEPPED (team, TEAMS)
        sum += parts[team * LANES + LANE];
    return sum;
}

INLINE void subtract(local shared_chunk *s) {
    STEPPED (n, TEAM_TOKENS) {
        const int i = n * TEAMS + TEAM;
        if (i < CHUNK)
            s->r[LANE][i] =
                fma(s->record[RECALL_ROW * LANES + i], sum_over_teams(s->by_k[i]), s->r[LANE][i]);
    }
}

INLINE float4 four_of(const local float *row, int index) {
    return ((const local float4 *)row)[index];
}

INLINE void solve(delta_call c, task t, long first, local shared_chunk *s, global void *out) {
    const int column = t.first_column + LANE;
    STEPPED (n, TEAM_TOKENS) {
        const int i = n * TEAMS + TEAM;
        if (i >= CHUNK)
            continue;
        float carried = 0;
        float added = 0;
        STEPPED (four, CHUNK / 4) {
            const float4 r = four_of(s->r[LANE], four);
            carried = dot4(four_of(s->record + (CARRY_ROWS + i) * LANES, four), r, carried);
            added = dot4(four_of(s->record + (OUTPUT_ROWS + i) * LANES, four), r, added);
        }
        s->carried[i][LANE] = carried;
        const float result =
            fma(s->record[QUERY_ROW * LANES + i], sum_over_teams(s->by_q[i]), added);
        if (first + i < t.tokens.length && column < c.value_dim)
            store_float(out, c.out.dtype == F32 ? F32 : ACT,
                        token_at(c.out, t.tokens, first + i, t.head) + column, result);
    }
}

INLINE sixteen update(sixteen state, const local shared_chunk *s) {
    state = scale16(state, s->record[DECAY_ROW * LANES + CHUNK - 1]);
    STEPPED (i, CHUNK)
        state = add16(state, s->carried[i][LANE], team_row(s->k[i] + TEAM * LANES));
    return state;
}

TEAM_KERNEL(KEYS) void delta_walk(DELTA_PARAMETERS) {
    local float scratch[sizeof(shared_chunk) / sizeof(float)] ROWS;
    local shared_chunk *shared = (local shared_chunk *)scratch;

    const task t = find_task(c, workspace, first_group);
    const stint work = window_stint(c.sequences, t.tokens, CHUNK);
    if (!work.is_due || t.tokens.length < c.shortest)
        return;
    sixteen state = open_state(c, t, work, state_in, slots_in, workspace, scratch);
#if !SUB_GROUPS
    fetched x;
    fetch(&x, c, find_chunk(c, t, work.first), q, k, v, workspace);
#endif

    long chunk = work.first;
    do {
        meet();
#if SUB_GROUPS
        load_chunk(shared, c, find_chunk(c, t, chunk), q, k, v, workspace);
#else
        publish(&x, c, shared);
        fetch(&x, c, find_chunk(c, t, min(chunk + 1, work.end - 1)), q, k, v, workspace);
#endif
        meet();
        recall(state, shared);
        meet();
        subtract(shared);
        meet();
        solve(c, t, chunk * CHUNK, shared, out);
        meet();
        state = update(state, shared);
    } while (++chunk < work.end);
    close_state(state, c, t, work, state_out, slots_out, workspace, scratch);
}
