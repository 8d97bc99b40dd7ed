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

// Returns the gradient of ssd's dt, from those of the step size and of the log decay.
INLINE float through_step(finish_gates_call f, float dt, int head, const global void *A,
                          const global void *dt_bias, float d_delta, float d_log_decay) {
    const float rate = bits_to_float(parameter_bits(A, f.A, head, 0), f.A.dtype);
    const float raw =
        dt + bits_to_float(parameter_bits(dt_bias, f.dt_bias, head, 0), f.dt_bias.dtype);
    const float slope = find_step(raw, rate, f.softplus, f.dt_min, f.dt_max).slope;
    const float d_free = d_delta + (isinf(rate) ? 0.0f : rate * d_log_decay);
    return slope == 0 ? 0.0f : d_free * slope;
}

// A work-group takes one chunk of one head. It also finds <S, dS> and each w . e.
PLAIN_KERNEL void finish_gates(const finish_gates_call given, const global void *e,
                               const global void *dt, const global void *A,
                               const global void *dt_bias, global void *d_log_decay,
                               global void *d_beta, global float *workspace, long first_group) {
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

    float d_step = 0;
    float d_factor = 0;
    if (OWN < tokens) {
        float whole = 0;
        for (int i = 0; i < tokens; i++) {
            whole += bounded_decay(steps[i]);
            d_step += i < OWN ? after[i] : through[i];
        }
        // Every term has this token's decay as a factor. The kernels bounded that decay, so the
        // rest of it is applied here.
        d_step = fma(exp(whole), add_row(sums[0]), d_step) *
                 exp(fmin(steps[OWN] - STRONGEST_DECAY, 0.0f));
        d_factor = add_row(by_token[OWN]);
        if (!f.chunks.delta_rule)
            d_factor = through_step(
                f, load_float(dt, f.dt.dtype, chunk_at(f.dt, own, head) + OWN * f.dt.strides[1]),
                head, A, dt_bias, d_factor, d_step);
        if (f.d_log_decay.dtype)
            store_float(d_log_decay, f.d_log_decay.dtype,
                        chunk_at(f.d_log_decay, own, head) + OWN * f.d_log_decay.strides[1],
                        d_step);
        if (f.d_beta.dtype)
            store_float(d_beta, f.d_beta.dtype,
                        chunk_at(f.d_beta, own, head) + OWN * f.d_beta.strides[1], d_factor);
    }
    local_barrier();
    if (OWN < tokens) {
        sums[0][OWN] = d_step * workspace[gates_at(f.chunks, own, OWN, head) + 1];
        sums[1][OWN] = d_factor;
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
