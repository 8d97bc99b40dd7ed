// The keyed form's intra-chunk pass in bf16. It reads q, k, a, b and the gates once, and writes
// each chunk's record.
//
// A warp takes one chunk of one head, and a lane holds all its tokens for two keys at a time. The
// running products for the operands therefore stay within a lane. The triangles come from tensor
// cores, by halving. Cut a block of tokens in two. For i in its later half and j in its earlier,
// the decay between them is that from the cut to i times that from j to the cut. So this quarter of
// a triangle is one product of scaled rows, and four sizes of block cover a chunk.
//
// keyed_intra_exact.cu then takes the chunks again that this kernel finds ill-conditioned.
#include "backend_cuda/linear_attention/keyed_intra.cuh"

namespace {

constexpr int WARPS = INTRA_THREADS / WARP;

// Two adjacent keys of each token, in bf16.
using Words = uint32_t[CHUNK];

DEVICE float key_of(uint32_t word, int which) {
    return __uint_as_float(which ? word & 0xffff0000 : word << 16);
}

DEVICE uint32_t multiply_words(uint32_t a, uint32_t b) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
    return a;
}

DEVICE bool has_words(const attention_call &c, const view &v) {
    return v.dtype == LR_BF16 && v.strides[3] == 1 && v.alignment >= 4 && c.key_dim % 2 == 0;
}

// Returns the given keys' two values of one token. It serves the layouts that have no words.
__device__ __noinline__ uint32_t load_unaligned_word(const char *at, int keys) {
    return load_if<2>(keys > 0, at) | load_if<2>(keys > 1, at + 2) << 16;
}

DEVICE void request_words(const attention_call &c, const view &v, const span &tokens, int head,
                          int key, Words &words) {
    const KeyLine line(c, v, tokens, head, key);
    if (has_words(c, v))
        return line.request<4>(words);
    UNROLLED (t, CHUNK)
        words[t] =
            load_unaligned_word(line.first + t * line.pitch, t < line.tokens ? c.key_dim - key : 0);
}

// Finds w, as [key][token].
DEVICE void load_decays(const attention_call &c, const span &tokens, int head, int key,
                        float (&w)[2 * CHUNK]) {
    const view &v = c.args.log_decay;
    const PendingLoad A_log = request_if(true, element_at(c.args.A, head, 0, 0), c.args.A.dtype);
    const PendingLoad bias[2] = {request_by_key(c, c.args.dt_bias, head, key),
                                 request_by_key(c, c.args.dt_bias, head, key + 1)};
    Words bits[2];
    if (has_words(c, v)) {
        KeyLine(c, v, tokens, head, key).request<4>(bits[0]);
        UNROLLED (i, 2 * CHUNK)
            w[i] = key_of(bits[0][i % CHUNK], i / CHUNK);
    } else {
        UNROLLED (which, 2)
            KeyLine(c, v, tokens, head, key + which).request(bits[which]);
        UNROLLED (which, 2)
            KeyLine(c, v, tokens, head, key).widen(bits[which], w + which * CHUNK);
    }
    UNROLLED (i, 2 * CHUNK)
        w[i] += bias[i / CHUNK].value(c.args.dt_bias.dtype);
    const float rate = negated_rate(A_log.value(c.args.A.dtype));
    for_each_decay<2 * CHUNK>(c, w, rate, [&](int i, const Decay &decay) INLINED {
        w[i] = keyed_decay_factor<bf16>(decay.log);
    });
    const int length = int(tokens.end - tokens.begin);
    if (length < CHUNK)
        UNROLLED (i, 2 * CHUNK)
            w[i] = i % CHUNK < length ? w[i] : 1;
}

// One warp's shared memory.
template <class Update>
struct Shared {
    // The readers and the writers in their slots, and then what meets a token's own writers.
    Tile<CHUNK, PASS_KEYS> rows[Update::OPERANDS + 1];
    IntraScratch<Update> scratch;
    // Were these in registers, every tensor's address would be hoisted out of the loop, and
    // spilled.
    span tokens;
    int head;
};

template <class Update>
struct Chunk {
    static constexpr int READERS = Update::READERS;
    static constexpr int WRITERS = Update::WRITERS;
    static constexpr int OWN_Q = Update::OPERANDS;

    const attention_call &c;
    Shared<Update> &shared;
    const span &tokens = shared.tokens;
    const int &head = shared.head;
    Accumulator triangle[READERS][WRITERS] = {};
    float w[2 * CHUNK];
    Words operand[Update::OPERANDS];

    DEVICE void put_row(int slot, int t, uint32_t word) {
        *reinterpret_cast<uint32_t *>(shared.rows[slot].at(t, 2 * lane_index())) = word;
    }

    // Stores this lane's keys of the operands, and leaves the readers and writers themselves in
    // `operand` and in shared memory.
    DEVICE void take_keys(int key, KeyedSlab<bf16, Update> &to) {
        Words q, k, a = {}, b = {};
        request_words(c, c.args.q, tokens, head / c.group, key, q);
        request_words(c, c.args.k, tokens, head / c.group, key, k);
        if constexpr (WRITERS == 2) {
            request_words(c, c.args.a, tokens, head, key, a);
            request_words(c, c.args.b, tokens, head, key, b);
        }
        load_decays(c, tokens, head, key, w);
        const auto inputs = [&](int t, int which) INLINED {
            const IntraScratch<Update> &own = shared.scratch;
            return KeyInputs{key_of(q[t], which) * own.factor[0][t],
                             key_of(k[t], which) * (Update::DELTA_RULE ? own.factor[1][t] : 1),
                             key_of(a[t], which),
                             key_of(b[t], which),
                             w[which * CHUNK + t],
                             own.beta[t]};
        };
        const auto take = [&](int name, int t, const float (&decay)[2]) INLINED {
            const int slot = Update::slot(name);
            const float x[2] = {operand_of<Update>(c, inputs(t, 0), name),
                                operand_of<Update>(c, inputs(t, 1), name)};
            *reinterpret_cast<uint32_t *>(to.operand[slot].at(t, key % SLAB)) =
                pack_pair<bf16>(x[0] * decay[0], x[1] * decay[1]);
            put_row(slot, t, operand[slot][t] = pack_pair<bf16>(x[0], x[1]));
        };

        const bool has_bonus = !Update::RECALLS && c.args.bonus.data;
        float bonus[2], head_decay[2] = {1, 1}, tail_decay[2] = {1, 1};
        UNROLLED (which, 2)
            bonus[which] = has_bonus ? load_by_key(c, c.args.bonus, head, key + which) : 1;
        UNROLLED (t, CHUNK) {
            UNROLLED (with, 2) {
                if (Update::has(READER_A + with))
                    take(READER_A + with, t, head_decay);
                if (Update::has(WRITER_B + with))
                    take(WRITER_B + with, CHUNK - 1 - t, tail_decay);
            }
            put_row(OWN_Q, t,
                    pack_pair<bf16>(inputs(t, 0).q * bonus[0], inputs(t, 1).q * bonus[1]));
            UNROLLED (which, 2) {
                head_decay[which] *= w[which * CHUNK + t];
                tail_decay[which] *= w[which * CHUNK + CHUNK - 1 - t];
            }
        }
        *reinterpret_cast<float2 *>(to.decay + key % SLAB) = {head_decay[0], head_decay[1]};
    }

    // Scales the rows on both sides of each cut by their decay from it. Those that touch a cut have
    // none, and no smaller block has changed them.
    template <int HALF>
    DEVICE void scale_rows() {
        UNROLLED (block, CHUNK / HALF / 2) {
            const int cut = (2 * block + 1) * HALF;
            float later[2] = {1, 1}, earlier[2] = {1, 1};
            UNROLLED (n, HALF - 1) {
                UNROLLED (which, 2) {
                    later[which] *= w[which * CHUNK + cut + n];
                    earlier[which] *= w[which * CHUNK + cut - 1 - n];
                }
                UNROLLED (slot, Update::OPERANDS) {
                    const int t = slot < READERS ? cut + 1 + n : cut - 2 - n;
                    const float *decay = slot < READERS ? later : earlier;
                    put_row(slot, t,
                            multiply_words(operand[slot][t], pack_pair<bf16>(decay[0], decay[1])));
                }
            }
        }
    }

    // Adds the entries whose tokens lie on two sides of a cut between halves of HALF tokens. A HALF
    // of 0 gives the diagonal.
    template <int HALF>
    DEVICE void add_quarters() {
        if constexpr (HALF > 1) {
            __syncwarp();
            scale_rows<HALF>();
        }
        __syncwarp();
        Accumulator products[READERS][WRITERS] = {};
        UNROLLED (d, PASS_KEYS / BLOCK) {
            Fragment writers[WRITERS];
            UNROLLED (writer, WRITERS)
                writers[writer] = shared.rows[READERS + writer].template load<RIGHT>(0, d);
            UNROLLED (reader, READERS) {
                const Fragment rows = shared.rows[!HALF && reader == READERS - 1 ? OWN_Q : reader]
                                          .template load<LEFT>(0, d);
                UNROLLED (writer, WRITERS)
                    multiply<bf16>(products[reader][writer], rows, writers[writer]);
            }
        }
        UNROLLED (e, 8) {
            const int differing = row_of(e) ^ column_of(e);
            const bool belongs =
                HALF ? row_of(e) > column_of(e) && differing / max(HALF, 1) == 1 : !differing;
            UNROLLED (n, READERS * WRITERS)
                triangle[n / WRITERS][n % WRITERS].x[e] +=
                    belongs ? products[n / WRITERS][n % WRITERS].x[e] : 0;
        }
    }

    // The first 16 lanes find the factors on q, and the others those on k.
    DEVICE void find_factors() {
        const PendingLoad beta = request_gate(c.args.beta, tokens, lane_index() % CHUNK, head);
        float norm = 1;
        if (Update::DELTA_RULE && c.l2norm) {
            float squares[2][CHUNK] = {};
#pragma unroll 1
            for (int key = 2 * lane_index(); key < c.keys; key += PASS_KEYS) {
                Words words[2];
                UNROLLED (which, 2)
                    request_words(c, which ? c.args.k : c.args.q, tokens, head / c.group, key,
                                  words[which]);
                UNROLLED (i, 4 * CHUNK) {
                    const float x = key_of(words[i / 2 / CHUNK][i / 2 % CHUNK], i % 2);
                    float &sum = squares[i / 2 / CHUNK][i / 2 % CHUNK];
                    sum = fmaf(x, x, sum);
                }
            }
            norm = rsqrtf(sum_across_lanes<WARP>(squares[0], squares[1]) + L2_EPSILON);
        }
        shared.scratch.factor[lane_index() / CHUNK][lane_index() % CHUNK] =
            lane_index() < CHUNK ? c.scale * norm : norm;
        if (lane_index() < CHUNK)
            shared.scratch.beta[lane_index()] = delta_beta(c, beta);
    }

    DEVICE void run(KeyedRecord<bf16, Update> &record) {
        find_factors();
#pragma unroll 1
        for (int key = 2 * lane_index(); key < c.keys; key += PASS_KEYS) {
            __syncwarp();
            take_keys(key, record.slabs()[key / SLAB]);
            add_quarters<0>();
            add_quarters<1>();
            add_quarters<2>();
            add_quarters<4>();
            add_quarters<8>();
        }
        UNROLLED (n, READERS * WRITERS)
            UNROLLED (e, 8)
                shared.scratch.triangle[n / WRITERS][n % WRITERS][row_of(e)][column_of(e)] =
                    triangle[n / WRITERS][n % WRITERS].x[e];
        record.is_ill_conditioned =
            finish_record(shared.scratch, record, 0); // by both half-warps alike
    }
};

template <class Update>
__global__ void __launch_bounds__(INTRA_THREADS, Update::WRITERS == 1 ? 3 : 2)
    intra_kernel(const __grid_constant__ attention_call c) {
    extern __shared__ __align__(128) char memory[];
    const int64_t item = block_index() * WARPS + warp_index();
    const int64_t chunk = item / c.heads;
    const int head = int(item - chunk * c.heads);
    const span tokens = keyed_chunk_at(c, chunk);
    if (tokens.begin >= tokens.end)
        return;
    Shared<Update> &shared = reinterpret_cast<Shared<Update> *>(memory)[warp_index()];
    if (lane_index() == 0) {
        shared.tokens = tokens;
        shared.head = head;
    }
    __syncwarp();
    Chunk<Update> work = {c, shared};
    work.run(*KeyedRecord<bf16, Update>::of(c, chunk, head));
}

} // namespace

cudaError_t launch_keyed_intra(const attention_call *c, cudaStream_t stream) {
    CUDA_TRY(with_keyed_instance(*c, [&](auto type, auto update) {
        using Update = decltype(update);
        if constexpr (IS_F32<decltype(type)>)
            return cudaSuccess;
        else
            return launch(intra_kernel<Update>,
                          grid_of(ceil_div(count_keyed_chunks(*c) * c->heads, WARPS)),
                          INTRA_THREADS, WARPS * sizeof(Shared<Update>), stream, *c);
    }));
    return launch_exact_intra(*c, stream);
}
