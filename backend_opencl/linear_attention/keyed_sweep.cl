// The second half of the keyed gradient kernel. An item takes one key of a chunk back through its
// running products and the gates.
#include "backend_opencl/linear_attention/keyed_inputs.cl"

// The gradients of one chunk's operands and triangles, for one slab.
typedef struct {
    float operand[KEYED_OPERANDS][KEYED_CHUNK][KEYED_SLAB + 2];
    float triangle[KEYED_CHUNK][KEYED_CHUNK][4]
        __attribute__((aligned(16))); // by column, row, and 2 reader + writer
    float decay[4][KEYED_SLAB];       // d_lambda, in the parts that different lanes have
} chunk_gradients;

// The slab's inputs. They come in by GIVEN, and each item then replaces those of its key.
enum { OWN_Q = GIVEN_Q, OWN_K, OWN_A, OWN_B, OWN_W = GIVEN };

typedef struct {
    float of[GIVEN + 1][KEYED_CHUNK][KEYED_SLAB] __attribute__((aligned(16)));
} sweep_inputs;

// For each token: the factors on q and k, beta, and its slope.
typedef struct {
    float of[4][KEYED_CHUNK];
} chunk_factors;

// The work of one work-group.
typedef struct {
    span tokens;
    long chunk;
    int head;
    int slab;
} slab_task;

// The gradients of one token's readers and writers, and of its log_decay.
typedef struct {
    float of[KEYED_OPERANDS];
    float log_decay;
} token_gradients;

INLINE token_gradients sweep_token(local chunk_gradients *sums, const local sweep_inputs *in,
                                   int own, int t, key_inputs x, bool has_bonus, float *end_sum) {
    token_gradients d;
    UNROLLED (operand, KEYED_OPERANDS)
        d.of[operand] = sums->operand[operand][t][own];
    d.log_decay = *end_sum;
    *end_sum = fma(*end_sum, x.w,
                   fma(d.of[WRITER_B], x.operand[WRITER_B], d.of[WRITER_K] * x.operand[WRITER_K]));
    for (int i = KEYED_CHUNK - 1; i > t; i--) {
        const vec4 entry = read_vec4(sums->triangle[t][i]);
        const float w = in->of[OWN_W][i][own];
        d.log_decay *= w;
        d.of[WRITER_B] *= w;
        d.of[WRITER_K] *= w;
        UNROLLED (reader, 2) {
            const float value = reader == READER_A ? in->of[OWN_A][i][own]
                                                   : in->of[OWN_Q][i][own] * (has_bonus ? 1.0f : w);
            float sum = sums->operand[reader][i][own];
            d.log_decay = fma(sum, value, d.log_decay);
            sum *= x.w;
            UNROLLED (with, 2) {
                d.of[WRITER_B + with] =
                    fma(entry.at[2 * reader + with], value, d.of[WRITER_B + with]);
                sum = fma(entry.at[2 * reader + with], x.operand[WRITER_B + with], sum);
            }
            sums->operand[reader][i][own] = sum;
        }
    }
    d.log_decay *= x.w;
    return d;
}

INLINE void load_factors(local chunk_factors *to, keyed_call c, slab_task task, int t,
                         const global void *beta, const global float *workspace) {
    const global float *floats = workspace + record_at(c, task.chunk, task.head) + c.keys;
    const float given = token_element(beta, c.beta, task.tokens, t, task.head, 0, true);
    to->of[0][t] = floats[Q_FACTORS + t];
    to->of[1][t] = floats[K_FACTORS + t];
    to->of[2][t] = find_beta(given, c.options);
    to->of[3][t] = beta_slope(given, c.options);
}

INLINE void find_sweep_inputs(local sweep_inputs *in, const local chunk_factors *factors,
                              keyed_call c, key_parameters p, int own, int tokens) {
    ROLLED (t, KEYED_CHUNK) {
        const token_factors factor = {factors->of[0][t], factors->of[1][t], factors->of[2][t]};
        float given[GIVEN];
        in->of[GIVEN_DECAY][t][own] += p.dt_bias;
        UNROLLED (n, GIVEN)
            given[n] = in->of[n][t][own];
        const key_inputs x = find_key_inputs(c, given, p.A_log, factor, t < tokens);
        in->of[OWN_Q][t][own] = x.q;
        in->of[OWN_K][t][own] = x.k;
        in->of[OWN_A][t][own] = x.operand[READER_A];
        in->of[OWN_B][t][own] = x.operand[WRITER_B];
        in->of[OWN_W][t][own] = x.w;
    }
}

INLINE void store_element(global void *data, layout l, slab_task task, int t, int key,
                          float value) {
    if (l.dtype)
        store_float(data, l.dtype,
                    position(l, task.tokens.row, task.tokens.begin + t, task.head) +
                        key * l.strides[3],
                    value);
}

// The gradients of A_log, dt_bias and bonus.
typedef struct {
    float of[3];
} parameter_sums;

// Stores the gradients of one key's tokens. What has to be summed over the keys for each token is
// left in the place of READER_Q's gradient.
INLINE parameter_sums sweep_key(keyed_gradients_call g, slab_task task, key_parameters p, int own,
                                local chunk_gradients *sums, local sweep_inputs *in,
                                const local chunk_factors *factors, global void *d_a,
                                global void *d_b, global void *d_log_decay,
                                global float *workspace) {
    const int key = task.slab * KEYED_SLAB + own;
    find_sweep_inputs(in, factors, g.keyed, p, own, (int)task.tokens.length);
    float end_sum =
        sums->decay[0][own] + sums->decay[1][own] + sums->decay[2][own] + sums->decay[3][own];
    parameter_sums total = {{0, 0, 0}};
    for (int t = 0; t < task.tokens.length; t++) {
        const token_factors factor = {factors->of[0][t], factors->of[1][t], factors->of[2][t]};
        const delta_decay decay = find_decay(in->of[GIVEN_DECAY][t][own], p.A_log, g.keyed.options);
        const key_inputs x = {in->of[OWN_Q][t][own],
                              in->of[OWN_K][t][own],
                              in->of[OWN_W][t][own],
                              {in->of[OWN_A][t][own], 0, in->of[OWN_B][t][own],
                               g.keyed.writes_v ? in->of[OWN_K][t][own] : 0.0f}};
        token_gradients d = sweep_token(sums, in, own, t, x, g.keyed.bonus.dtype, &end_sum);

        // Next come the diagonal, and the steps from the inputs to the readers and the writers.
        const local float *diagonal = &sums->triangle[t][t][2 * READER_Q];
        float d_q = d.of[READER_Q] * (g.keyed.bonus.dtype ? 1.0f : x.w);
        d.log_decay += g.keyed.bonus.dtype ? 0.0f : d_q * x.q;
        UNROLLED (with, 2) {
            d_q = fma(diagonal[with] * p.bonus, x.operand[WRITER_B + with], d_q);
            d.of[WRITER_B + with] = fma(diagonal[with] * p.bonus, x.q, d.of[WRITER_B + with]);
        }
        if (!g.keyed.writes_v) {
            d.of[WRITER_K] = d.of[WRITER_B] * factor.beta - d.of[READER_A] * x.w;
            d.log_decay += d.of[READER_A] * x.operand[READER_A];
        }
        const float d_given = d.log_decay * decay.by_dt;
        sums->operand[READER_Q][t][own] =
            g.keyed.writes_v ? d_given : d.of[WRITER_B] * x.k * factors->of[3][t];
        total.of[0] = fma(d.log_decay, decay.by_A_log, total.of[0]);
        total.of[1] += d_given;
        total.of[2] = fma(diagonal[WITH_V] * x.q, x.k, total.of[2]);
        if (key >= g.keyed.pass.key_dim)
            continue;
        store_element(d_a, g.d_a, task, t, key, d.of[READER_A]);
        store_element(d_b, g.d_b, task, t, key, d.of[WRITER_B]);
        store_element(d_log_decay, g.d_log_decay, task, t, key, d_given);
        UNROLLED (is_k, 2)
            if (g.key_parts >= 0)
                workspace[g.key_parts +
                          ((is_k * g.tokens + task.tokens.number + t) * g.keyed.pass.heads +
                           task.head) *
                              g.keyed.pass.key_dim +
                          key] = is_k ? d.of[WRITER_K] * factor.k : d_q * factor.q;
    }
    return total;
}
