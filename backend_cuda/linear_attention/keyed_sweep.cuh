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
        // Once those are in registers, this brings each token's readers and decay there.
        float inputs[Update::READERS + 1][CHUNK][SLAB];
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

// One key of one head of a tensor [batch, time, heads, key_dim], from a chunk's first token on.
struct KeyLine {
    const view &v;
    char *first; // null if there is no such element

    DEVICE KeyLine(const view &of, const span &tokens, int head, int key, int keys)
        : v(of), first(v.data && key < keys ? element_at(v, tokens.row, tokens.begin, head, key)
                                            : nullptr) {}

    DEVICE char *at(int t) const {
        return first + t * (v.strides[1] * float_bytes(v.dtype));
    }

    DEVICE PendingLoad request(int t, bool exists) const {
        return request_if(exists & (first != nullptr), at(t), v.dtype);
    }

    DEVICE void store(int t, float value) const {
        if (first)
            store_float(at(t), v.dtype, value);
    }
};

// The gradients of the parameters, summed over a chunk.
struct ParameterSums {
    float A_log;
    float dt_bias;
    float bonus;
};

template <class T, class Update>
class KeySweep {
    static constexpr int READERS = Update::READERS;
    static constexpr int WRITERS = Update::WRITERS;
    static constexpr bool HAS_A = Update::RECALLS && Update::WRITES_V;

    struct Loads {
        PendingLoad q, k, a, b, decay;
    };

    // The gradients of one token's readers and writers, by their slots, and of its log_decay.
    struct Gradients {
        float of[Update::OPERANDS];
        float log_decay;
    };

    const attention_call &c;
    SweepScratch<Update> &shared;
    const span tokens;
    const int length;
    const int head;
    const int key;
    const float rate;
    const float bias;
    const KeyLine q, k, a, b, decay;

    float w[CHUNK];
    float reader[READERS][CHUNK];
    float sum[READERS][CHUNK]; // R
    float end_sum;
    float finished[READERS]; // the present token's R

    DEVICE KeyLine line(const view &v, int own_head) const {
        return {v, tokens, own_head, key, c.key_dim};
    }

    DEVICE Loads request(int t) const {
        const bool exists = t < length;
        Loads loads = {
            q.request(t, exists), k.request(t, exists), {}, {}, decay.request(t, exists)};
        if constexpr (HAS_A) {
            loads.a = a.request(t, exists);
            loads.b = b.request(t, exists);
        }
        return loads;
    }

    DEVICE Decay decay_of(const Loads &loads) const {
        return find_decay(c, loads.decay.value(c.args.log_decay.dtype) + bias, rate);
    }

    DEVICE KeyInputs inputs_of(const Loads &loads, int t, float log_decay) const {
        const int32_t dtype = IS_F32<T> ? c.args.q.dtype : LR_BF16;
        return {loads.q.value(dtype) * shared.factor[0][t],
                loads.k.value(dtype) * shared.factor[1][t],
                loads.a.value(dtype),
                loads.b.value(dtype),
                t < length ? keyed_decay_factor<T>(log_decay) : 1,
                shared.beta[0][t]};
    }

    DEVICE void fill_registers() {
        constexpr int AT_ONCE = 4;
        const int lane = lane_index();
        UNROLLED (r, READERS) {
            UNROLLED (t, CHUNK)
                sum[r][t] = shared.d_readers[r][t][lane];
            finished[r] = sum[r][0];
        }
        end_sum = shared.d_decay[lane];
        __syncwarp();
#pragma unroll 1
        for (int first = 0; first < CHUNK; first += AT_ONCE) {
            Loads loads[AT_ONCE];
            UNROLLED (n, AT_ONCE)
                loads[n] = request(first + n);
            UNROLLED (n, AT_ONCE) {
                const KeyInputs x = inputs_of(loads[n], first + n, decay_of(loads[n]).log);
                UNROLLED (r, READERS)
                    shared.inputs[r][first + n][lane] =
                        operand_of<Update>(c, x, Update::RECALLS ? r : READER_Q);
                shared.inputs[READERS][first + n][lane] = x.w;
            }
        }
        UNROLLED (t, CHUNK) {
            UNROLLED (r, READERS)
                reader[r][t] = shared.inputs[r][t][lane];
            w[t] = shared.inputs[READERS][t][lane];
        }
    }

    DEVICE Gradients sweep(int t, const KeyInputs &x) {
        Gradients d = {{}, end_sum};
        float writer[WRITERS];
        end_sum *= x.w;
        UNROLLED (r, READERS)
            d.of[r] = finished[r];
        UNROLLED (y, WRITERS) {
            writer[y] = operand_of<Update>(c, x, Update::RECALLS ? WRITER_B + y : WRITER_K);
            d.of[READERS + y] = shared.d_writers[y][t][lane_index()];
            end_sum = fmaf(d.of[READERS + y], writer[y], end_sum);
        }
        UNROLLED (back, CHUNK - 1) {
            const int i = CHUNK - 1 - back;
            if (i <= t)
                break;
            const auto entry = shared.d_triangles[t][i];
            d.log_decay *= w[i];
            UNROLLED (y, WRITERS)
                d.of[READERS + y] *= w[i];
            UNROLLED (r, READERS) {
                d.log_decay = fmaf(sum[r][i], reader[r][i], d.log_decay);
                sum[r][i] *= x.w;
                UNROLLED (y, WRITERS) {
                    d.of[READERS + y] = fmaf(entry.of[r][y], reader[r][i], d.of[READERS + y]);
                    sum[r][i] = fmaf(entry.of[r][y], writer[y], sum[r][i]);
                }
                finished[r] = sum[r][i];
            }
        }
        d.log_decay *= x.w;
        return d;
    }

  public:
    DEVICE KeySweep(const attention_call &call, SweepScratch<Update> &scratch, const span &chunk,
                    int own_head, int own_key)
        : c(call), shared(scratch), tokens(chunk), length(int(chunk.end - chunk.begin)),
          head(own_head), key(own_key),
          rate(negated_rate(load_float(element_at(c.args.A, head, 0, 0), c.args.A.dtype))),
          bias(load_by_key(c, c.args.dt_bias, head, key)), q(line(c.args.q, head / c.group)),
          k(line(c.args.k, head / c.group)), a(line(c.args.a, head)), b(line(c.args.b, head)),
          decay(line(c.args.log_decay, head)) {}

    // Stores the gradients of the tokens. `by_token` is the chunk's place in keyed_sums, or null.
    DEVICE ParameterSums run(float *by_token) {
        const bool has_bonus = !Update::RECALLS && c.args.bonus.data;
        const float bonus = has_bonus ? load_by_key(c, c.args.bonus, head, key) : 1;
        const span share = {head % c.group * c.batch + tokens.row, tokens.begin, tokens.end};
        const KeyLine to_q(c.key_parts[0], share, head / c.group, key, c.key_dim);
        const KeyLine to_k(c.key_parts[1], share, head / c.group, key, c.key_dim);
        const KeyLine to_a = line(c.grads.a, head);
        const KeyLine to_b = line(c.grads.b, head);
        const KeyLine to_decay(c.grads.log_decay, tokens, head, key,
                               Update::WRITES_V && by_token ? 0 : c.key_dim);
        ParameterSums sums = {};
        fill_registers();
        Loads next = request(0);
#pragma unroll 1
        for (int t = 0; t < length; t++) {
            const Decay gate = decay_of(next);
            const KeyInputs x = inputs_of(next, t, gate.log);
            next = request(t + 1);
            Gradients d = sweep(t, x);

            // Next come the diagonal, and the steps from the inputs to the readers and the writers.
            const float *own = shared.d_triangles[t][t].of[READERS - 1];
            float d_q = d.of[READERS - 1] * (has_bonus ? 1 : x.w);
            d.log_decay += has_bonus ? 0 : d_q * x.q;
            UNROLLED (y, WRITERS) {
                d_q =
                    fmaf(own[y] * bonus,
                         operand_of<Update>(c, x, Update::RECALLS ? WRITER_B + y : WRITER_K), d_q);
                d.of[READERS + y] = fmaf(own[y] * bonus, x.q, d.of[READERS + y]);
            }
            float d_k = d.of[Update::OPERANDS - 1];
            const float d_beta = d_k * x.k * shared.beta[1][t];
            if constexpr (Update::DELTA_RULE) {
                d_k = d_k * x.beta - d.of[READER_A] * x.w;
                d.log_decay -= d.of[READER_A] * x.w * x.k;
            }

            const float d_given = d.log_decay * gate.by_dt;
            to_q.store(t, d_q * shared.factor[0][t]);
            to_k.store(t, d_k * shared.factor[1][t]);
            to_decay.store(t, d_given);
            if constexpr (HAS_A) {
                to_a.store(t, d.of[READER_A]);
                to_b.store(t, d.of[WRITER_B]);
            }
            if (by_token) {
                const float total = sum_over_warp(Update::DELTA_RULE ? d_beta : d_given);
                if (lane_index() == 0)
                    by_token[t] = total;
            }
            sums.A_log = fmaf(d.log_decay, gate.by_A_log, sums.A_log);
            sums.dt_bias += d_given;
            sums.bonus = fmaf(own[0] * x.q, x.k, sums.bonus);
        }
        return sums;
    }
};

#endif
