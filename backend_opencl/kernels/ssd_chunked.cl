// The Mamba-2 scan, CHUNK tokens at a time, in f32. With a_i the decay from the chunk's start
// through token i, and g_ij the decay from after token j through token i:
//
//     P = lower(C B^T o g) diag(delta)
//     Y = diag(a) C S + P X
//     S <- a_last S + B^T diag(g_last delta) X
//
// `ssd_prepare` finds C B^T once for a group's heads, and from it each head's P. Decays are
// products of steps, so any strength is exact. `ssd_walk` then needs three barriers a chunk, and
// with two strips it uses each row that it reads from local memory twice.

// A record, in rows of LANES floats.
enum { P_ROWS = 0, QUERY_ROW = CHUNK, CARRY_ROW };

// ---- Prepare ----

#define HEADS_AT_ONCE (PLAIN_ITEMS / LANES)

// Column j of P, and entry j of the two rows.
INLINE void write_record(global float *record, const local float (*overlap)[LANES],
                         const local float *decays, float delta, int j) {
    float from_start = 1;
    float weight = 0;
    STEPPED (i, CHUNK) {
        from_start *= i <= j ? decays[i] : 1.0f;
        weight = i == j ? delta : weight * decays[i];
        record[(P_ROWS + i) * LANES + j] = i < j ? 0.0f : overlap[i][j] * weight;
    }
    record[QUERY_ROW * LANES + j] = from_start;
    record[CARRY_ROW * LANES + j] = weight;
}

PLAIN_KERNEL void ssd_prepare(SSD_PARAMETERS) {
    local float4 B[CHUNK * PITCH];
    local float4 C[CHUNK * PITCH];
    local float overlap[LANES][LANES];
    local float decays[HEADS_AT_ONCE][LANES];

    const prepared own = find_prepared(c.walk, workspace, first_group);
    if (!own.exists)
        return;
    load_tile(B, k, c.walk.k, own, c.walk.key_dim);
    load_tile(C, q, c.walk.q, own, c.walk.key_dim);
    meet();

    const int i = (int)(get_local_id(0) / LANES);
    const int j = (int)(get_local_id(0) % LANES);
    float sum = 0;
    for (int at = 0; at < (i < CHUNK && j <= i ? KEYS / 4 : 0); at++)
        sum = dot4(C[i * PITCH + at], B[j * PITCH + at], sum);
    overlap[i][j] = sum;

    // From here on, i counts heads.
    const bool is_token = j < CHUNK && own.first + j < own.tokens.length;
    for (int first = 0; first < c.walk.group; first += HEADS_AT_ONCE) {
        const int head = own.key_head * c.walk.group + min(first + i, c.walk.group - 1);
        const gates g = find_gates(c, gate_bits(dt, c.dt, own.tokens, own.first + j, head),
                                   parameter_bits(dt_bias, c.dt_bias, head, 0),
                                   parameter_bits(A, c.A, head, 0));
        decays[i][j] = is_token ? g.decay : 1.0f;
        meet();
        if (first + i < c.walk.group)
            write_record(workspace + record_at(c.walk, own.id, head), overlap, decays[i],
                         is_token ? g.delta : 0.0f, j);
        meet();
    }
}

// ---- Walk ----

typedef struct {
    chunk_inputs in;
    float recalled[CHUNK][STRIPS][KEYS]; // each team's part of C S, for each lane
} shared_chunk;

// Token i of the chunk, before its gate. Its row of P is zero from `reach` on.
INLINE float find_output(const local shared_chunk *s, int i, int reach, int strip, float skip) {
    const local float *x = s->in.v[strip * LANES + LANE];
    float y = fma(s->in.record[QUERY_ROW * LANES + i],
                  sum_over_teams(s->recalled[i][strip] + LANE, LANES), skip * x[i]);
    STEPPED (four, CHUNK / 4)
        if (4 * four < reach)
            y = dot4(four_of(s->in.record + (P_ROWS + i) * LANES, four), four_of(x, four), y);
    return y;
}

// A team's outputs are made together, so that their sums overlap, and share their addresses.
#define WRITTEN_AT_ONCE (SUB_GROUPS ? 1 : TEAM_TOKENS)

// `top` is the first one's token in the chunk.
INLINE void store_outputs(global void *out, int dtype, walk_layout c, task t, long first, int top,
                          const float y[WRITTEN_AT_ONCE][STRIPS]) {
    const int tokens = (int)min(t.tokens.length - first, (long)CHUNK) - top;
    const int column = t.first_column + LANE;
    const int size = dtype == F32 ? 4 : 2;
    global char *to =
        (global char *)out + (token_at(c.out, t.tokens, first + top, t.head) + column) * size;
    UNROLLED (n, WRITTEN_AT_ONCE) {
        UNROLLED (strip, STRIPS)
            if ((n * TEAMS < tokens) & (column + strip * LANES < c.value_dim))
                store_float(to, dtype, strip * LANES, y[n][strip]);
        to += c.out.strides[1] * TEAMS * size;
    }
}

INLINE void write_outputs(ssd_call c, task t, long first, const local shared_chunk *s,
                          const float *skip, const global void *z, global void *out) {
    STEPPED (part, TEAM_TOKENS / WRITTEN_AT_ONCE) {
        const int top = part * WRITTEN_AT_ONCE * TEAMS + TEAM;
        float y[WRITTEN_AT_ONCE][STRIPS];
        UNROLLED (n, WRITTEN_AT_ONCE)
            UNROLLED (strip, STRIPS)
                y[n][strip] = find_output(s, min(top + n * TEAMS, CHUNK - 1),
                                          SUB_GROUPS ? CHUNK : (n + 1) * TEAMS, strip, skip[strip]);
        if (c.z.dtype)
            UNROLLED (n, WRITTEN_AT_ONCE)
                UNROLLED (strip, STRIPS)
                    y[n][strip] *= gate_factor(z, c, t, first + top + n * TEAMS,
                                               t.first_column + strip * LANES + LANE);
        if (c.walk.out.dtype == F32)
            store_outputs(out, F32, c.walk, t, first, top, y);
        else
            store_outputs(out, ACT, c.walk, t, first, top, y);
    }
}

// Returns the decay over the whole leg. A summary skips the products with C, but shares this loop:
// PoCL hangs or goes wrong if each branch of a condition has barriers of its own, and cannot build
// a loop that ends in the same condition as follows it.
INLINE float walk_leg(sixteen state[STRIPS], ssd_call c, leg own, local shared_chunk *s,
                      const float *skip, const global void *q, const global void *k,
                      const global void *v, const global void *z, global void *out,
                      const global float *workspace) {
    float whole_decay = 1;
    long chunk = own.first;
    fetched x;
    fetch(&x, c.walk, find_chunk(c.walk, own.t, chunk), true, q, k, v, workspace);
    do {
        next_chunk(&x, &s->in, c.walk, own.t, chunk, min(chunk + 1, own.end - 1), true, q, k, v,
                   workspace);
        const bool writes = chunk * CHUNK < shown_task(own).tokens.length;
        if (writes)
            recall_strips(state, s->in.q, s->recalled);
        const float decay = s->in.record[QUERY_ROW * LANES + CHUNK - 1];
        whole_decay *= decay;
        UNROLLED (strip, STRIPS)
            state[strip] = scale16(state[strip], decay);
        add_tokens(state, s->in.k, s->in.record + CARRY_ROW * LANES, s->in.v);
        meet();
        if (writes)
            write_outputs(c, own.t, chunk * CHUNK, s, skip, z, out);
    } while (++chunk < own.end);
    return whole_decay;
}

TEAM_KERNEL(KEYS) void ssd_walk(SSD_PARAMETERS) {
    SHARED_CHUNK(shared_chunk, shared);
    UNIFORM(ssd_call, call, c);

    const leg own = find_leg(c.walk, workspace, first_group);
    const task t = own.t;
    if (!own.is_due)
        return;
    sixteen state[STRIPS];
    float skip[STRIPS];
    UNROLLED (strip, STRIPS) {
        const int column = min(t.first_column + strip * LANES + LANE, call.walk.value_dim - 1);
        skip[strip] = bits_to_float(parameter_bits(D, call.D, t.head, column), (int)call.D.dtype);
        state[strip] = open_leg(call.walk, own, strip, state_in, SLOTS_IN, workspace, scratch);
        meet();
    }

    const float decay = walk_leg(state, call, own, shared, skip, q, k, v, z, out, workspace);
    if (own.summarises)
        store_transfer(decay, call.walk, own, workspace);
    UNROLLED (strip, STRIPS)
        close_leg(state[strip], call.walk, own, strip, state_out, SLOTS_OUT, workspace, scratch);
}
