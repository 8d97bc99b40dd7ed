// The keyed form's intra-chunk pass at f32 accuracy. It serves f32 and f16. In bf16 it takes the
// ill-conditioned chunks again, and gives their operands and triangles two terms.
//
// A half-warp takes one chunk of one head, with four keys to a lane. It goes through the tokens in
// order, and keeps what each earlier token has written, decayed up to the present one. A token's
// row of each triangle is then 16 dot products, which one transposing reduction adds up. It is
// bound by those instructions.
#include "backend_cuda/linear_attention/keyed_intra.cuh"
#include "backend_cuda/primitives/vec4.cuh"

namespace {

// X is bf16 if the activations and the decay consist of aligned vec4s, and otherwise Any.
template <class X>
struct TokenLoads {
    Loaded<X> q, k, a, b, decay;
    Words<float> wide_decay; // in the place of `decay`, if that is f32 and X is not Any
};

template <class X, class Update>
struct TokenStream {
    Vec4Ref q, k, a, b, decay;

    static DEVICE Vec4Ref of(const attention_call &c, const view &v, const span &tokens, int head,
                             int key) {
        const int size = float_bytes(v.dtype);
        return {element_at(v, tokens.row, tokens.begin, head, key), v.strides[3] * size,
                v.strides[1] * size, v.dtype, v.data ? c.key_dim - key : 0};
    }

    DEVICE TokenStream(const attention_call &c, const span &tokens, int head, int key)
        : q(of(c, c.args.q, tokens, head / c.group, key)),
          k(of(c, c.args.k, tokens, head / c.group, key)), a(of(c, c.args.a, tokens, head, key)),
          b(of(c, c.args.b, tokens, head, key)), decay(of(c, c.args.log_decay, tokens, head, key)) {
    }

    DEVICE TokenLoads<X> next(bool exists) {
        TokenLoads<X> loads = {q.next(exists).load<X>(), k.next(exists).load<X>()};
        if constexpr (Update::RECALLS && Update::WRITES_V) {
            loads.a = a.next(exists).load<X>();
            loads.b = b.next(exists).load<X>();
        }
        const bool wide = !std::is_same_v<X, Any> && decay.dtype == LR_F32;
        loads.wide_decay = Vec4Ref(decay).next(exists && wide).load<float>();
        loads.decay = decay.next(exists && !wide).load<X>();
        return loads;
    }
};

// One pass of a half-warp over a chunk's tokens.
template <class T, class X, class Update>
struct Sweep {
    const attention_call &c;
    IntraScratch<Update> &shared;
    KeyedSlab<T, Update> &to;
    const int length;
    const int key;
    const int low; // the bytes to the low terms, or 0
    TokenStream<X, Update> stream;
    TokenLoads<X> next;
    float rate;
    float bias[4];
    float bonus[4];
    float head_decay[4] = {1, 1, 1, 1};
    // Entry n is the writer of the token that is n before the present one.
    float written[Update::WRITERS][CHUNK + 1][4] = {};

    DEVICE void start(int head) {
        next = stream.next(true);
        rate = negated_rate(load_float(element_at(c.args.A, head, 0, 0), c.args.A.dtype));
        UNROLLED (i, 4) {
            bias[i] = load_by_key(c, c.args.dt_bias, head, key + i);
            bonus[i] = !Update::RECALLS && c.args.bonus.data
                           ? load_by_key(c, c.args.bonus, head, key + i)
                           : 1;
        }
    }

    DEVICE void take_inputs(int t, KeyInputs (&x)[4]) {
        const bool wide = !std::is_same_v<X, Any> && c.args.log_decay.dtype == LR_F32;
        Vec4<float> given = wide ? widened(next.wide_decay) : widened(next.decay);
        UNROLLED (i, 4)
            given.x[i] += bias[i];
        for_each_decay<4>(c, given.x, rate, [&](int i, const Decay &decay) INLINED {
            x[i].w = t < length ? keyed_decay_factor<T>(decay.log) : 1;
        });
        UNROLLED (i, 4)
            x[i] = {widened(next.q).x[i] * shared.factor[0][t],
                    widened(next.k).x[i] * shared.factor[1][t],
                    widened(next.a).x[i],
                    widened(next.b).x[i],
                    x[i].w,
                    shared.beta[t]};
        next = stream.next(t + 1 < length);
    }

    // Adds these keys' part of row t of a triangle. The row has at most WIDTH entries.
    template <int WIDTH>
    DEVICE void add_row(int t, const KeyInputs (&x)[4], int reader, int writer) {
        float sums[WIDTH] = {};
        UNROLLED (i, 4) {
            const float value = operand_of<Update>(c, x[i], reader);
            sums[0] = fmaf(reader == READER_Q ? x[i].q * bonus[i] : value, written[writer][0][i],
                           sums[0]);
            UNROLLED (n, WIDTH - 1)
                sums[n + 1] = fmaf(value, written[writer][n + 1][i], sums[n + 1]);
        }
        float sum = sum_across_lanes<WIDTH>(sums, sums + WIDTH / 2);
        if constexpr (WIDTH < CHUNK)
            sum += __shfl_xor_sync(ALL_LANES, sum, WIDTH);
        if (const int j = t - lane_index() % CHUNK; j >= 0)
            shared.triangle[Update::side(reader)][writer][t][j] += sum;
    }

    template <int WIDTH>
    DEVICE void take_token(int t) {
        KeyInputs x[4];
        take_inputs(t, x);
        UNROLLED (reader, 2)
            if (Update::has(reader)) {
                float row[4];
                UNROLLED (i, 4)
                    row[i] = operand_of<Update>(c, x[i], reader) * head_decay[i];
                store_terms<T>(to.operand[Update::slot(reader)], t, key % SLAB, low, row);
            }
        UNROLLED (i, 4)
            head_decay[i] *= x[i].w;
        UNROLLED (writer, Update::WRITERS) {
            auto &own = written[writer];
            UNROLLED (i, 4)
                own[0][i] =
                    operand_of<Update>(c, x[i], Update::RECALLS ? WRITER_B + writer : WRITER_K);
            UNROLLED (reader, 2)
                if (Update::has(reader))
                    add_row<WIDTH>(t, x, reader, writer);
            UNROLLED (back, WIDTH)
                UNROLLED (i, 4) {
                    const int n = WIDTH - 1 - back;
                    own[n + 1][i] = n ? own[n][i] * x[i].w : own[0][i];
                }
        }
    }

    DEVICE void run(int head) {
        start(head);
#pragma unroll 1
        for (int t = 0; t < CHUNK / 2; t++)
            take_token<CHUNK / 2>(t);
#pragma unroll 1
        for (int t = CHUNK / 2; t < CHUNK; t++)
            take_token<CHUNK>(t);
        UNROLLED (writer, Update::WRITERS)
            UNROLLED (t, CHUNK)
                store_terms<T>(to.operand[Update::READERS + writer], t, key % SLAB, low,
                               written[writer][CHUNK - t]);
        *reinterpret_cast<float4 *>(to.decay + key % SLAB) = {head_decay[0], head_decay[1],
                                                              head_decay[2], head_decay[3]};
    }
};

// Lane t finds token t's beta, and its factors on q and k.
template <class X, class Update>
DEVICE void find_factors(const attention_call &c, const span &tokens, int head,
                         IntraScratch<Update> &shared) {
    const int lane = lane_index() % CHUNK;
    const PendingLoad beta = request_gate(c.args.beta, tokens, lane, head);
    float factor[2] = {c.scale, 1};
    if (Update::DELTA_RULE && c.l2norm) {
#pragma unroll 1
        for (int which = 0; which < 2; which++) {
            float squares[CHUNK] = {};
#pragma unroll 1
            for (int key = 4 * lane; key < c.keys; key += PASS_KEYS) {
                Vec4Ref rows = TokenStream<X, Update>::of(c, which ? c.args.k : c.args.q, tokens,
                                                          head / c.group, key);
                Loaded<X> loaded[CHUNK];
                UNROLLED (t, CHUNK)
                    loaded[t] = rows.next(tokens.begin + t < tokens.end).load<X>();
                UNROLLED (e, 4 * CHUNK) {
                    const float x = widened(loaded[e / 4]).x[e % 4];
                    squares[e / 4] = fmaf(x, x, squares[e / 4]);
                }
            }
            const float norm =
                rsqrtf(sum_across_lanes<CHUNK>(squares, squares + CHUNK / 2) + L2_EPSILON);
            factor[0] *= which ? 1 : norm;
            factor[1] = norm;
        }
    }
    UNROLLED (which, 2)
        shared.factor[which][lane] = factor[which];
    shared.beta[lane] = delta_beta(c, beta);
}

// Lane t has L2 fetch token t's inputs, since the sweep loads only one token ahead.
DEVICE void prefetch_inputs(const attention_call &c, const span &tokens, int head) {
    const int64_t t = tokens.begin + lane_index() % CHUNK;
    const auto prefetch = [&](const view &v, int own_head) {
#pragma unroll 1
        for (int key = 0; v.data && t < tokens.end && key < c.key_dim;
             key += 128 / float_bytes(v.dtype))
            prefetch_to_l2(element_at(v, tokens.row, t, own_head, key));
    };
    prefetch(c.args.q, head / c.group);
    prefetch(c.args.k, head / c.group);
    prefetch(c.args.log_decay, head);
    prefetch(c.args.a, head);
    prefetch(c.args.b, head);
}

template <class T, class X, class Update>
__global__ void __launch_bounds__(INTRA_THREADS,
                                  Update::WRITERS == 1 && !std::is_same_v<X, Any> ? 3 : 2)
    exact_intra_kernel(const __grid_constant__ attention_call c) {
    using Record = KeyedRecord<T, Update>;
    __shared__ IntraScratch<Update> scratch[INTRA_THREADS / CHUNK];
    IntraScratch<Update> &shared = scratch[threadIdx.x / CHUNK];
    const int lane = lane_index() % CHUNK;

    // The halves of a warp take two heads of one chunk. After an odd head, they both take that.
    const int pairs = (c.heads + 1) / 2;
    const int64_t item = block_index() * (INTRA_THREADS / WARP) + warp_index();
    const int64_t chunk = item / pairs;
    const int head = min(int(item % pairs) * 2 + lane_index() / CHUNK, c.heads - 1);
    const span tokens = keyed_chunk_at(c, chunk);
    Record &record = *Record::of(c, chunk, head);
    if (tokens.begin >= tokens.end ||
        (!IS_F32<T> && !__any_sync(ALL_LANES, record.is_ill_conditioned)))
        return;

    prefetch_inputs(c, tokens, head);
    UNROLLED (n, Update::READERS * Update::WRITERS * CHUNK / 4)
        reinterpret_cast<float4 *>(
            shared.triangle[n / 4 / Update::WRITERS][n / 4 % Update::WRITERS][lane])[n % 4] = {};
    find_factors<X>(c, tokens, head, shared);
    __syncwarp();

    const int low = IS_F32<T> ? 0 : Record::bytes(c.keys);
#pragma unroll 1
    for (int key = 4 * lane; key < c.keys; key += PASS_KEYS) {
        Sweep<T, X, Update> sweep = {
            c,   shared, record.slabs()[key / SLAB], int(tokens.end - tokens.begin),
            key, low,    {c, tokens, head, key}};
        sweep.run(head);
    }
    finish_record(shared, record, low);
}

bool has_bf16_vec4s(const attention_call &c) {
    const attention_views &a = c.args;
    for (const view *v : {&a.q, &a.k, &a.a, &a.b})
        if (!has_vec4s(*v, 3, LR_BF16))
            return false;
    return c.key_dim % 4 == 0 &&
           (has_vec4s(a.log_decay, 3, LR_BF16) || has_vec4s(a.log_decay, 3, LR_F32));
}

} // namespace

cudaError_t launch_exact_intra(const attention_call &c, cudaStream_t stream) {
    const dim3 grid =
        grid_of(ceil_div(count_keyed_chunks(c) * ceil_div(c.heads, 2), INTRA_THREADS / WARP));
    return with_keyed_instance(c, [&](auto type, auto update) {
        using T = decltype(type);
        using Update = decltype(update);
        if constexpr (IS_F32<T>)
            return launch(exact_intra_kernel<T, Any, Update>, grid, INTRA_THREADS, 0, stream, c);
        else if constexpr (Update::RECALLS)
            return launch(has_bf16_vec4s(c) ? exact_intra_kernel<T, T, Update>
                                            : exact_intra_kernel<T, Any, Update>,
                          grid, INTRA_THREADS, 0, stream, c);
        else
            return cudaSuccess;
    });
}
