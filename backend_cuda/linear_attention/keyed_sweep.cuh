// The second half of the keyed gradient kernel. A warp has the gradients of one chunk's operands
// and triangles for one slab, and each lane takes one key back through its running products and
// the gates.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_KEYED_SWEEP_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_KEYED_SWEEP_CUH

#include "backend_cuda/linear_attention/keyed.cuh"
#include "backend_cuda/primitives/lanes.cuh"

static_assert(SLAB == WARP);

// One warp's shared memory.
template <class Update>
struct alignas(PIECE) SweepScratch {
    using Rows = float[CHUNK][SLAB + PADDING];

    union {
        Rows d_readers[Update::READERS];
        // Once those are in registers: the derivatives of each log_decay, as in Decay.
        float2 slopes[CHUNK][SLAB];
    };
    Rows d_writers[Update::WRITERS];
    // The triangles' gradients by column, and then by row.
    struct alignas(4 * Update::READERS * Update::WRITERS) {
        float of[Update::READERS][Update::WRITERS];
    } d_triangles[CHUNK][CHUNK + 1];
    float d_decay[SLAB];
    float factor[2][CHUNK];
    float beta[2][CHUNK]; // and its slope
};

// The gradients of the parameters, summed over a chunk.
struct ParameterSums {
    float A_log;
    float dt_bias;
    float bonus;
};

// Everything is unrolled, so that a key's tokens stay in registers. A token's gradients take the
// registers that its inputs leave.
template <class T, class Update>
class KeySweep {
    static constexpr int READERS = Update::READERS;
    static constexpr int WRITERS = Update::WRITERS;
    using Bits = uint32_t[CHUNK];
    using Line = float[CHUNK];

    // The gradients of one token's readers and writers, by their slots, and of its log_decay.
    struct Gradients {
        float of[Update::OPERANDS];
        float log_decay;
    };

    const attention_call &c;
    SweepScratch<Update> &shared;
    const span tokens;
    const int head;
    const int key;

    Line q, k, a, b, w;
    Line reader[READERS];
    Line sum[READERS]; // R
    float end_sum;

    DEVICE KeyLine line(const view &v, int own_head) const {
        return {c, v, tokens, own_head, key};
    }

    DEVICE void request(const KeyLine &from, Bits &bits) const {
        IS_F32<T> ? from.request(bits) : from.template request<2>(bits);
    }

    DEVICE void widen(const Bits &bits, Line &values) const {
        KeyLine any = line(c.args.q, 0);
        any.dtype = IS_F32<T> ? any.dtype : LR_BF16;
        any.widen(bits, values);
    }

    DEVICE KeyInputs inputs(int t) const {
        return {
            q[t], k[t], WRITERS == 2 ? a[t] : 0, WRITERS == 2 ? b[t] : 0, w[t], shared.beta[0][t]};
    }

    DEVICE float writer_of(int t, int writer) const {
        return operand_of<Update>(c, inputs(t), Update::RECALLS ? WRITER_B + writer : WRITER_K);
    }

    DEVICE void load_inputs() {
        const int length = int(tokens.end - tokens.begin);
        Bits bits[5];
        const KeyLine decay = line(c.args.log_decay, head);
        decay.request(bits[0]);
        UNROLLED (n, 2 * WRITERS)
            request(n < 2 ? line(n ? c.args.k : c.args.q, head / c.group)
                          : line(n == 2 ? c.args.a : c.args.b, head),
                    bits[1 + n]);
        const float rate =
            negated_rate(load_float(element_at(c.args.A, head, 0, 0), c.args.A.dtype));
        const float bias = load_by_key(c, c.args.dt_bias, head, key);
        UNROLLED (r, READERS)
            UNROLLED (t, CHUNK)
                sum[r][t] = shared.d_readers[r][t][lane_index()];
        end_sum = shared.d_decay[lane_index()];
        __syncwarp();

        decay.widen(bits[0], w);
        UNROLLED (t, CHUNK)
            w[t] += bias;
        for_each_decay<CHUNK>(c, w, rate, [&](int t, const Decay &own) INLINED {
            w[t] = keyed_decay_factor<T>(own.log);
            shared.slopes[t][lane_index()] =
                t < length ? float2{own.by_dt, own.by_A_log} : float2{};
        });
        __syncwarp(); // or the compiler would keep the slopes in registers too
        UNROLLED (n, 2 * WRITERS)
            widen(bits[1 + n], n == 0 ? q : n == 1 ? k : n == 2 ? a : b);
        UNROLLED (t, CHUNK) {
            w[t] = t < length ? w[t] : 1;
            q[t] *= shared.factor[0][t];
            k[t] *= Update::DELTA_RULE ? shared.factor[1][t] : 1;
            UNROLLED (r, READERS)
                reader[r][t] = operand_of<Update>(c, inputs(t), Update::RECALLS ? r : READER_Q);
        }
    }

    DEVICE Gradients sweep(int t) {
        Gradients d = {{}, end_sum};
        float writer[WRITERS];
        end_sum *= w[t];
        UNROLLED (r, READERS)
            d.of[r] = sum[r][t];
        UNROLLED (y, WRITERS) {
            writer[y] = writer_of(t, y);
            d.of[READERS + y] = shared.d_writers[y][t][lane_index()];
            end_sum = fmaf(d.of[READERS + y], writer[y], end_sum);
        }
        UNROLLED (back, CHUNK - 1) {
            const int i = CHUNK - 1 - back;
            if (i <= t)
                continue;
            const auto entry = shared.d_triangles[t][i];
            d.log_decay *= w[i];
            UNROLLED (y, WRITERS)
                d.of[READERS + y] *= w[i];
            UNROLLED (r, READERS) {
                d.log_decay = fmaf(sum[r][i], reader[r][i], d.log_decay);
                sum[r][i] *= w[t];
                UNROLLED (y, WRITERS) {
                    d.of[READERS + y] = fmaf(entry.of[r][y], reader[r][i], d.of[READERS + y]);
                    sum[r][i] = fmaf(entry.of[r][y], writer[y], sum[r][i]);
                }
            }
        }
        d.log_decay *= w[t];
        return d;
    }

    // Adds the diagonal, and goes from the readers and the writers back to the inputs, which it
    // replaces by their gradients. It returns the token's term of keyed_sums.by_token.
    DEVICE float finish_token(int t, Gradients d, float bonus, ParameterSums &sums) {
        const bool has_bonus = !Update::RECALLS && c.args.bonus.data;
        const float *own = shared.d_triangles[t][t].of[READERS - 1];
        float d_q = d.of[READERS - 1] * (has_bonus ? 1 : w[t]);
        d.log_decay += has_bonus ? 0 : d_q * q[t];
        UNROLLED (y, WRITERS) {
            d_q = fmaf(own[y] * bonus, writer_of(t, y), d_q);
            d.of[READERS + y] = fmaf(own[y] * bonus, q[t], d.of[READERS + y]);
        }
        float d_k = d.of[Update::OPERANDS - 1];
        const float d_beta = d_k * k[t];
        if constexpr (Update::DELTA_RULE) {
            d_k = (d_k * shared.beta[0][t] - d.of[READER_A] * w[t]) * shared.factor[1][t];
            d.log_decay = fmaf(d.of[READER_A], reader[READER_A][t], d.log_decay);
        }
        const float2 slopes = shared.slopes[t][lane_index()];
        sums.bonus = Update::RECALLS ? 0 : fmaf(own[0] * q[t], k[t], sums.bonus);
        sums.A_log = fmaf(d.log_decay, slopes.y, sums.A_log);
        q[t] = d_q * shared.factor[0][t];
        k[t] = d_k;
        a[t] = d.of[0];
        b[t] = d.of[READERS];
        w[t] = d.log_decay * slopes.x;
        sums.dt_bias += w[t];
        return Update::DELTA_RULE ? d_beta : w[t];
    }

    DEVICE void store_token_sums(const Line &terms, float *to) const {
        const int t = lane_index();
        float total = sum_across_lanes<CHUNK>(terms, terms + CHUNK / 2);
        total += __shfl_xor_sync(ALL_LANES, total, CHUNK);
        if (tokens.begin + t < tokens.end)
            to[t] = Update::DELTA_RULE ? total * shared.beta[1][t] : total;
    }

  public:
    DEVICE KeySweep(const attention_call &call, SweepScratch<Update> &scratch, const span &chunk,
                    int own_head, int own_key)
        : c(call), shared(scratch), tokens(chunk), head(own_head), key(own_key) {}

    // Stores the gradients of the tokens. `by_token` is the chunk's place in keyed_sums, or null.
    DEVICE ParameterSums run(float *by_token) {
        const float bonus =
            !Update::RECALLS && c.args.bonus.data ? load_by_key(c, c.args.bonus, head, key) : 1;
        ParameterSums sums = {};
        Line terms;
        load_inputs();
        UNROLLED (t, CHUNK)
            terms[t] = finish_token(t, sweep(t), bonus, sums);
        const span share = {head % c.group * c.batch + tokens.row, tokens.begin, tokens.end};
        KeyLine(c, c.key_parts[0], share, head / c.group, key).store(q);
        KeyLine(c, c.key_parts[1], share, head / c.group, key).store(k);
        if (Update::DELTA_RULE || !by_token)
            line(c.grads.log_decay, head).store(w);
        if constexpr (WRITERS == 2) {
            line(c.grads.a, head).store(a);
            line(c.grads.b, head).store(b);
        }
        if (by_token)
            store_token_sums(terms, by_token);
        return sums;
    }
};

#endif
