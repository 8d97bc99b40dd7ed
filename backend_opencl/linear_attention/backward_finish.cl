// The last backward kernels, which combine the partial results of backward_gradients.cl into the
// caller's gradients.
#include "backend_opencl/linear_attention/backward_chunks.cl"

#define OWN ((int)get_local_id(0))
#define ROWS_AT_ONCE (PLAIN_ITEMS / LANES) // with LANES items to each

INLINE float add_row(const local float *parts) {
    float sum = 0;
    STEPPED (i, LANES)
        sum += parts[i];
    return sum;
}

// Returns this item's part of the dot product of two arrays, of which it takes every `apart`-th
// element.
INLINE float dot_arrays(const global void *a, int a_type, long a_at, const global void *b,
                        int b_type, long b_at, int first, int count, int apart) {
    float sum = 0;
    for (; first + 3 * apart < count; first += 4 * apart) {
        uint bits[4][2];
        UNROLLED (n, 4) {
            bits[n][0] = load_bits(a, a_type, a_at + first + n * apart);
            bits[n][1] = load_bits(b, b_type, b_at + first + n * apart);
        }
        UNROLLED (n, 4)
            sum = fma(bits_to_float(bits[n][0], a_type), bits_to_float(bits[n][1], b_type), sum);
    }
    for (; first < count; first += apart)
        sum = fma(load_float(a, a_type, a_at + first), load_float(b, b_type, b_at + first), sum);
    return sum;
}

// Does the same for two arrays of bf16 that consist of aligned pieces.
INLINE float dot_pieces(const global void *a, long a_at, const global void *b, long b_at, int first,
                        int count, int apart) {
    float sum = 0;
    for (int at = 8 * first; at < count; at += 8 * apart) {
        const uint4 x = *(const global uint4 *)((const global ushort *)a + a_at + at);
        const uint4 y = *(const global uint4 *)((const global ushort *)b + b_at + at);
        sum = dot4(as_float4(x << 16), as_float4(y << 16), sum);
        sum = dot4(as_float4(x & 0xffff0000), as_float4(y & 0xffff0000), sum);
    }
    return sum;
}

// What the call gave for one token's gates, or that token's terms of their gradients.
typedef struct {
    float log_decay;
    float beta;
    float A;
    float dt_bias;
} gate_values;

// `given` has the call's values, and the last two parameters are the gradients of the gates.
INLINE gate_values through_gates(gate_values given, bool delta_rule, gate_options o,
                                 float d_log_decay, float d_beta) {
    gate_values d;
    if (delta_rule || o.step == STEP_OF_ONE) {
        const delta_decay decay =
            find_decay((delta_rule ? given.log_decay : given.beta) + given.dt_bias, given.A, o);
        d.log_decay = d.dt_bias = decay.by_dt * d_log_decay;
        d.beta = delta_rule ? beta_slope(given.beta, o) * d_beta : d.log_decay;
        d.A = decay.by_A_log * d_log_decay;
        return d;
    }
    const ssd_step step = find_step(given.beta + given.dt_bias, given.A, o);
    const float d_delta = d_beta + (isinf(given.A) ? 0.0f : given.A * d_log_decay);
    d.log_decay = 0;
    d.beta = d.dt_bias = step.slope == 0 ? 0.0f : d_delta * step.slope;
    d.A = step.delta * d_log_decay;
    return d;
}

INLINE long own_gate_at(layout l, long_chunk own, int head) {
    return chunk_at(l, own, head) + OWN * l.strides[1];
}

INLINE float load_own_gate(const global void *gate, layout l, long_chunk own, int head) {
    return l.dtype ? load_float(gate, l.dtype, own_gate_at(l, own, head)) : 0.0f;
}

// A work-group takes one chunk of one head. It also finds <S, dS> and each w . e.
PLAIN_KERNEL void finish_gates(const finish_gates_call given, const global void *e,
                               const global void *log_decay, const global void *beta,
                               const global void *A, const global void *dt_bias,
                               global void *d_log_decay, global void *d_beta,
                               global float *workspace, long first_group) {
    local float by_token[LONG_CHUNK][LANES + 1];
    local float traces[PLAIN_ITEMS];
    local float through[LONG_CHUNK], after[LONG_CHUNK], steps[LONG_CHUNK], sums[2][LONG_CHUNK];
    UNIFORM(finish_gates_call, f, given);
    long id = first_group + (long)get_group_id(0);
    const int head = (int)take_digit(&id, f.chunks.heads);
    const long_chunk own = find_long_chunk(f.chunks.sequences, workspace, id);
    const int tokens = (int)own.tokens.length;
    const checkpoints forwards = f.chunks.forwards;
    const checkpoints backwards = f.chunks.backwards;
    const int type = forwards.states.dtype;
    const long at = position(forwards.states, id, head, 0);
    const long d_at = position(backwards.states, id, head, 0);
    const int count = tokens ? f.chunks.key_dim * (int)forwards.states.strides[2] : 0;
    traces[OWN] =
        type == BF16 && forwards.states.has_pieces
            ? dot_pieces(workspace, at, workspace, d_at, OWN, count, PLAIN_ITEMS)
            : dot_arrays(workspace, type, at, workspace, type, d_at, OWN, count, PLAIN_ITEMS);
    for (int i = OWN / LANES; i < tokens; i += ROWS_AT_ONCE)
        by_token[i][OWN % LANES] =
            dot_arrays(e, forwards.tokens.dtype,
                       chunk_at(forwards.tokens, own, head) + i * forwards.tokens.strides[1],
                       workspace, backwards.tokens.dtype,
                       chunk_at(backwards.tokens, own, head) + i * backwards.tokens.strides[1],
                       OWN % LANES, f.chunks.value_dim, LANES);
    if (OWN < tokens) {
        const global float *terms = workspace + terms_at(f.chunks, own, head, 0) + OWN;
        float sum = terms[0] + (f.chunks.delta_rule ? terms[LONG_CHUNK] : 0.0f);
        float later = 0;
        for (int slab = 0; slab < f.chunks.slabs; slab++) {
            const global float *rows = terms + (TRIANGLE_ROWS + slab * SLAB_ROWS) * LONG_CHUNK;
            sum +=
                rows[BY_OUT * LONG_CHUNK] + (f.chunks.delta_rule ? rows[BY_W * LONG_CHUNK] : 0.0f);
            later += rows[BY_U * LONG_CHUNK];
        }
        through[OWN] = sum;
        after[OWN] = later;
        steps[OWN] = workspace[gates_at(f.chunks, own, OWN, head)];
    }
    local_barrier();
    if (OWN < LANES)
        sums[0][OWN] = add_row(traces + OWN * LANES);
    local_barrier();

    gate_values d = {0, 0, 0, 0};
    if (OWN < tokens) {
        float d_step = 0;
        float whole = 0;
        for (int i = 0; i < tokens; i++) {
            whole += bounded_decay(steps[i]);
            d_step += i < OWN ? after[i] : through[i];
        }
        // Every term has this token's decay as a factor. The kernels bounded that decay, so the
        // rest of it is applied here.
        d_step = fma(exp(whole), add_row(sums[0]), d_step) *
                 exp(fmin(steps[OWN] - STRONGEST_DECAY, 0.0f));
        const gate_values values = {
            load_own_gate(log_decay, f.log_decay, own, head),
            load_own_gate(beta, f.beta, own, head),
            bits_to_float(parameter_bits(A, f.A, head, 0), f.A.dtype),
            bits_to_float(parameter_bits(dt_bias, f.dt_bias, head, 0), f.dt_bias.dtype)};
        d = through_gates(values, f.chunks.delta_rule, f.options, d_step, add_row(by_token[OWN]));
        if (f.d_log_decay.dtype)
            store_float(d_log_decay, f.d_log_decay.dtype, own_gate_at(f.d_log_decay, own, head),
                        d.log_decay);
        if (f.d_beta.dtype)
            store_float(d_beta, f.d_beta.dtype, own_gate_at(f.d_beta, own, head), d.beta);
    }
    local_barrier();
    if (OWN < tokens) {
        sums[0][OWN] = d.A;
        sums[1][OWN] = d.dt_bias;
    }
    local_barrier();
    float sum = 0;
    for (int i = 0; i < tokens && OWN < 2; i++)
        sum += sums[OWN][i];
    if (OWN < 2)
        workspace[f.head_sums + (2 * id + OWN) * f.chunks.heads + head] = sum;
    local_barrier();
}

INLINE float add_shares(chunk_call c, const global float *parts) {
    float sum = 0;
    for (int share = 0; share < c.shares; share++)
        sum += parts[(long)share * c.key_dim];
    return sum;
}

// LANES items take one row of q or k. The parts already have the l2 norm as a factor, so all that
// remains of its gradient is to project out the row itself.
PLAIN_KERNEL void finish_keys(const finish_keys_call f, const global void *keys, global void *to,
                              const global float *workspace, long first_group) {
    local float along[PLAIN_ITEMS];
    local float squares[PLAIN_ITEMS];
    const sequences_layout s = f.chunks.sequences;
    long row = (first_group + (long)get_group_id(0)) * ROWS_AT_ONCE + OWN / LANES;
    const int key_head = (int)take_digit(&row, f.chunks.heads / f.chunks.group);
    const bool inside =
        row >= first_number(s, workspace, 0) && row < first_number(s, workspace, s.count);
    const int key_dim = inside ? f.chunks.key_dim : 0;
    const global float *parts = workspace + key_part_at(f.chunks, f.is_k, row, key_head, 0);
    const long token = take_digit(&row, s.time);
    const layout l = f.is_k ? f.chunks.k : f.chunks.q;
    const long from = position(l, row, token, key_head);

    float sums[2] = {0, 0};
    for (int key = OWN % LANES; key < key_dim && f.l2norm; key += LANES) {
        const float x = load_float(keys, l.dtype, from + key);
        sums[0] = fma(x, add_shares(f.chunks, parts + key), sums[0]);
        sums[1] = fma(x, x, sums[1]);
    }
    along[OWN] = sums[0];
    squares[OWN] = sums[1];
    local_barrier();
    const float length = add_row(squares + OWN / LANES * LANES) + 1e-6f;
    const float factor = add_row(along + OWN / LANES * LANES) / length;
    for (int key = OWN % LANES; key < key_dim; key += LANES) {
        float gradient = add_shares(f.chunks, parts + key);
        if (f.l2norm) // in a row of one element the two terms cancel, and only the epsilon is left
            gradient = key_dim == 1 ? gradient * (1e-6f / length)
                                    : fma(-factor, load_float(keys, l.dtype, from + key), gradient);
        store_float(to, f.to.dtype, position(f.to, row, token, key_head) + key, gradient);
    }
    local_barrier();
}
