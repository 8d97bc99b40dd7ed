// The chunked Mamba-2 scan in f32, which is the SSD algorithm of Dao and Gu (arXiv:2405.21060). Let
// a_i be the decay from the chunk's start through token i, and g_ij the decay from after token j
// through token i:
//
//     P = lower(C B^T o g) diag(delta)
//     Y = diag(a) C S + P X
//     S <- a_last S + B^T diag(g_last delta) X
//
// `ssd_intra` computes C B^T once for all heads of a group, and from it each head's P. Decays are
// products of steps, so any strength is exact. `ssd_state_pass` then needs three barriers for a
// chunk. With two strips, it uses each row that it reads from local memory twice.
#include "backend_opencl/linear_attention/split_state.cl"

// The intra-chunk results, in rows of LANES floats.
enum { P_ROWS = 0, QUERY_ROW = CHUNK, KEY_WRITE_ROW };

// ---- The intra-chunk pass ----

#define HEADS_AT_ONCE (PLAIN_ITEMS / LANES)

// Writes column j of P, and entry j of the two rows.
INLINE void write_intra(global float *intra, const local float (*gram)[LANES],
                        const local float *decays, float delta, int j) {
    float from_start = 1;
    float weight = 0;
    STEPPED (i, CHUNK) {
        from_start *= i <= j ? decays[i] : 1.0f;
        weight = i == j ? delta : weight * decays[i];
        intra[(P_ROWS + i) * LANES + j] = i < j ? 0.0f : gram[i][j] * weight;
    }
    intra[QUERY_ROW * LANES + j] = from_start;
    intra[KEY_WRITE_ROW * LANES + j] = weight;
}

PLAIN_KERNEL void ssd_intra(ATTENTION_PARAMETERS) {
    local float4 B[CHUNK * PITCH];
    local float4 C[CHUNK * PITCH];
    local float gram[LANES][LANES];
    local float decays[HEADS_AT_ONCE][LANES];

    const intra_task own = find_intra_task(c.pass, workspace, first_group);
    if (!own.exists)
        return;
    load_key_rows(B, k, c.pass.k, own, c.pass.key_dim);
    load_key_rows(C, q, c.pass.q, own, c.pass.key_dim);
    local_barrier();

    const int i = (int)(get_local_id(0) / LANES);
    const int j = (int)(get_local_id(0) % LANES);
    float sum = 0;
    for (int at = 0; at < (i < CHUNK && j <= i ? KEYS / 4 : 0); at++)
        sum = dot4(C[i * PITCH + at], B[j * PITCH + at], sum);
    gram[i][j] = sum;

    // From here on, i counts heads.
    const bool is_token = j < CHUNK && own.first + j < own.tokens.length;
    for (int first = 0; first < c.pass.group; first += HEADS_AT_ONCE) {
        const int head = own.key_head * c.pass.group + min(first + i, c.pass.group - 1);
        const ssd_step g = step_from_bits(
            c, gate_bits(beta, c.beta, own.tokens, own.first + j, head),
            parameter_bits(dt_bias, c.dt_bias, head, 0), parameter_bits(A, c.A, head, 0));
        decays[i][j] = is_token ? decay_factor(g.log_decay) : 1.0f;
        local_barrier();
        if (first + i < c.pass.group)
            write_intra(workspace + intra_at(c.pass, own.id, head), gram, decays[i],
                        is_token ? g.delta : 0.0f, j);
        local_barrier();
    }
}

// ---- The state pass ----

typedef struct {
    chunk_inputs in;
    float recalled[CHUNK][STRIPS][KEYS]; // each sub-group's part of C S, for each lane
} shared_chunk;

// Returns the output of token i of the chunk, before its gate. Its row of P is zero from `reach`
// on.
INLINE float find_output(const local shared_chunk *s, int i, int reach, int strip, float skip) {
    const local float *x = s->in.v[strip * LANES + LANE];
    float y = fma(s->in.intra[QUERY_ROW * LANES + i],
                  sum_over_sub_groups(s->recalled[i][strip] + LANE, LANES), skip * x[i]);
    STEPPED (four, CHUNK / 4)
        if (4 * four < reach)
            y = dot4(four_of(s->in.intra + (P_ROWS + i) * LANES, four), four_of(x, four), y);
    return y;
}

// A sub-group's outputs are computed together, so that their sums overlap and they share their
// addresses.
#define WRITTEN_AT_ONCE (SUB_GROUPS ? 1 : OWN_TOKENS)

// `top` is the token of the first output, within the chunk.
INLINE void store_outputs(global void *out, int dtype, pass_layout c, task t, long first, int top,
                          const float y[WRITTEN_AT_ONCE][STRIPS]) {
    const int tokens = (int)min(t.tokens.length - first, (long)CHUNK) - top;
    const int column = t.first_column + LANE;
    const int size = float_bytes(dtype);
    global char *to =
        (global char *)out + (token_at(c.out, t.tokens, first + top, t.head) + column) * size;
    UNROLLED (n, WRITTEN_AT_ONCE) {
        UNROLLED (strip, STRIPS)
            if ((n * SUB_GROUP_COUNT < tokens) & (column + strip * LANES < c.value_dim))
                store_float(to, dtype, strip * LANES, y[n][strip]);
        to += c.out.strides[1] * SUB_GROUP_COUNT * size;
    }
}

INLINE void write_outputs(attention_call c, task t, long first, const local shared_chunk *s,
                          const float *skip, const global void *z, global void *out) {
    STEPPED (part, OWN_TOKENS / WRITTEN_AT_ONCE) {
        const int top = part * WRITTEN_AT_ONCE * SUB_GROUP_COUNT + SUB_GROUP_ID;
        float y[WRITTEN_AT_ONCE][STRIPS];
        UNROLLED (n, WRITTEN_AT_ONCE)
            UNROLLED (strip, STRIPS)
                y[n][strip] =
                    c.scale * // which is 1 if there is a D
                    find_output(s, min(top + n * SUB_GROUP_COUNT, CHUNK - 1),
                                SUB_GROUPS ? CHUNK : (n + 1) * SUB_GROUP_COUNT, strip, skip[strip]);
        if (c.z.dtype)
            UNROLLED (n, WRITTEN_AT_ONCE)
                UNROLLED (strip, STRIPS)
                    y[n][strip] *= gate_factor(z, c, t, first + top + n * SUB_GROUP_COUNT,
                                               t.first_column + strip * LANES + LANE);
        if (c.pass.out.dtype == F32)
            store_outputs(out, F32, c.pass, t, first, top, y);
        else if (c.pass.out.dtype)
            store_outputs(out, ACT, c.pass, t, first, top, y);
    }
}

// Takes the state through a work tile, and returns the decay over all of it. The split reduction
// skips the products with C but shares this loop. PoCL hangs or goes wrong if each branch of a
// condition has its own barriers, and cannot build a loop that ends in the same condition as
// follows it.
INLINE float run_work_tile(vec16 state[STRIPS], attention_call c, work_tile own,
                           local shared_chunk *s, const float *skip, const global void *q,
                           const global void *k, const global void *v, const global void *z,
                           global void *out, const global float *workspace) {
    float whole_decay = 1;
    long chunk = own.first;
    fetched x;
    fetch(&x, c.pass, find_chunk(c.pass, own.t, chunk), true, q, k, v, workspace);
    do {
        next_chunk(&x, &s->in, c.pass, own.t, chunk, min(chunk + 1, own.end - 1), true, q, k, v,
                   workspace);
        const bool writes = chunk * CHUNK < shown_task(own).tokens.length;
        if (writes)
            recall_strips(state, s->in.q, s->recalled);
        const float decay = s->in.intra[QUERY_ROW * LANES + CHUNK - 1];
        whole_decay *= decay;
        UNROLLED (strip, STRIPS)
            state[strip] = scale16(state[strip], decay);
        add_tokens(state, s->in.k, s->in.intra + KEY_WRITE_ROW * LANES, s->in.v);
        local_barrier();
        if (writes)
            write_outputs(c, own.t, chunk * CHUNK, s, skip, z, out);
    } while (++chunk < own.end);
    return whole_decay;
}

SUB_GROUP_KERNEL(KEYS) void ssd_state_pass(ATTENTION_PARAMETERS) {
    SHARED_CHUNK(shared_chunk, shared);
    UNIFORM(attention_call, call, c);

    const work_tile own = find_work_tile(c.pass, workspace, first_group);
    const task t = own.t;
    if (!own.is_due)
        return;
    vec16 state[STRIPS];
    float skip[STRIPS];
    UNROLLED (strip, STRIPS) {
        const int column = min(t.first_column + strip * LANES + LANE, call.pass.value_dim - 1);
        skip[strip] = bits_to_float(parameter_bits(D, call.D, t.head, column), call.D.dtype);
        state[strip] =
            open_work_tile(call.pass, own, strip, state_in, SLOTS_IN, workspace, scratch);
        local_barrier();
    }

    const float decay = run_work_tile(state, call, own, shared, skip, q, k, v, z, out, workspace);
    if (own.reduces)
        store_transfer(decay, call.pass, own, workspace);
    UNROLLED (strip, STRIPS)
        close_work_tile(state[strip], call.pass, own, strip, state_out, SLOTS_OUT, workspace,
                        scratch);
}
