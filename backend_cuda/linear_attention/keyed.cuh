// What the kernels of the keyed form share. core/families/keyed.h has the equations and the names.
//
//   intra-chunk   all chunks at once: the gates, the operands and the triangles
//   state pass    the chunks in order, on tensor cores; in the backward pass it runs in both
//                 directions, and stores checkpoints and each token's rows
//   gradients     all chunks at once: the operands' gradients on tensor cores, and then each key's
//                 sweep back through its running products
//
// One source serves KDA, GLA and RWKV, as three kinds of update. T is bf16, or float for 3xTF32,
// which f16 takes for the sake of its range.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_KEYED_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_KEYED_CUH

#include "backend_cuda/linear_attention/call.cuh"
#include "backend_cuda/linear_attention/gates.cuh"
#include "core/families/keyed.h"

constexpr int CHUNK = KEYED_CHUNK;
constexpr int SLAB = KEYED_SLAB;
constexpr int SLAB_BLOCKS = SLAB / BLOCK;
static_assert(CHUNK == BLOCK);

// An update that RECALLS has a and b, and one that WRITES_V has the term k v^T.
template <bool RECALLS_, bool WRITES_V_>
struct KeyedUpdate {
    static constexpr bool RECALLS = RECALLS_;
    static constexpr bool WRITES_V = WRITES_V_;
    static constexpr bool DELTA_RULE = !WRITES_V;
    static constexpr int READERS = RECALLS + 1;
    static constexpr int WRITERS = RECALLS + WRITES_V;
    static constexpr int OPERANDS = READERS + WRITERS;

    static constexpr __host__ DEVICE bool has(int operand) {
        return operand == READER_Q || (operand == WRITER_K ? WRITES_V : RECALLS);
    }

    // Arrays have room only for what the update has. These give the places in them.
    static constexpr __host__ DEVICE int side(int with) {
        return RECALLS ? with : 0;
    }

    static constexpr __host__ DEVICE int slot(int operand) {
        return operand < WRITER_B ? side(operand) : READERS + side(operand - WRITER_B);
    }
};

// Calls `action` with a value of T, and one of the call's KeyedUpdate.
template <class Action>
auto with_keyed_instance(const attention_call &c, Action action) {
    const auto with_type = [&](auto update) {
        return c.args.q.dtype == LR_BF16 ? action(bf16(), update) : action(float(), update);
    };
    if (c.delta_rule)
        return with_type(KeyedUpdate<true, false>());
    return c.args.a.dtype ? with_type(KeyedUpdate<true, true>())
                          : with_type(KeyedUpdate<false, true>());
}

// ---- The intra-chunk results ----

template <class T, class Update>
struct KeyedSlab {
    TileOf<T, CHUNK, SLAB> operand[Update::OPERANDS];
    float decay[SLAB]; // lambda
};

// The results for one chunk of one head, which its slabs follow. In bf16 a second record follows
// those. It has the low terms of the operands and the triangles, if the chunk is ill-conditioned.
template <class T, class Update>
struct KeyedRecord {
    using Slab = KeyedSlab<T, Update>;
    static constexpr int TERMS = !IS_F32<T> && Update::RECALLS ? 2 : 1;

    // T is in the place of <a, b>.
    TileOf<T, CHUNK, CHUNK> triangle[Update::READERS][Update::WRITERS];
    float factor[2][CHUNK]; // on q and on k: the scale and the norms
    bool is_ill_conditioned;

    static constexpr __host__ DEVICE int bytes(int keys) {
        return int(sizeof(KeyedRecord) + keys / SLAB * sizeof(Slab));
    }

    // `chunk` counts chunks of CHUNK tokens, of which one of the schedule's may have several.
    static DEVICE KeyedRecord *of(const attention_call &c, int64_t chunk, int head) {
        return reinterpret_cast<KeyedRecord *>(static_cast<char *>(c.intra_results) +
                                               (chunk * c.heads + head) * (TERMS * bytes(c.keys)));
    }

    DEVICE Slab *slabs() {
        return reinterpret_cast<Slab *>(this + 1);
    }
};

// ---- What the state pass stores for the gradient kernel ----

// 16 columns of one head, over CHECKPOINT_CHUNKS chunks. As in the state pass, the columns are each
// block's rows. For each 16 keys, S before those chunks and dS after them follow.
template <class T, class Update>
struct KeyedStrip {
    // F, dO, E and V, in the slots of the operands whose gradients they give.
    Stored<T> tokens[CHECKPOINT_CHUNKS][Update::OPERANDS];

    static __host__ DEVICE int64_t bytes(int keys) {
        return sizeof(KeyedStrip) + keys / BLOCK * 2 * sizeof(Stored<T>);
    }

    static DEVICE KeyedStrip *of(const attention_call &c, int64_t checkpoint, int head, int strip) {
        const int64_t index = (checkpoint * c.heads + head) * c.checkpoints.strips + strip;
        return reinterpret_cast<KeyedStrip *>(static_cast<char *>(c.checkpoints.states) +
                                              index * bytes(c.keys));
    }

    DEVICE Stored<T> &state(int key_block, bool backward) {
        return reinterpret_cast<Stored<T> *>(this + 1)[2 * key_block + backward];
    }
};

// ---- Tokens ----

// In bf16, the error of the hardware's exponential is far below that of the products.
template <class T>
DEVICE float keyed_decay_factor(float log_decay) {
    return IS_F32<T> ? decay_factor(log_decay) : exponential(log_decay);
}

// One key's inputs of one token. q and k have their factors.
struct KeyInputs {
    float q;
    float k;
    float a;
    float b;
    float w;
    float beta;
};

template <class Update>
DEVICE float operand_of(const attention_call &c, const KeyInputs &x, int operand) {
    if (operand == READER_Q)
        return !Update::RECALLS && c.args.bonus.data ? x.q : x.q * x.w;
    if (Update::DELTA_RULE)
        return operand == READER_A ? -x.k * x.w : x.beta * x.k;
    return operand == READER_A ? x.a : operand == WRITER_B ? x.b : x.k;
}

// Starts loading one key's element of a parameter [heads, key_dim].
DEVICE PendingLoad request_by_key(const attention_call &c, const view &parameter, int head,
                                  int key) {
    return request_if(key < c.key_dim, element_at(parameter, head, key, 0), parameter.dtype);
}

DEVICE float load_by_key(const attention_call &c, const view &parameter, int head, int key) {
    return request_by_key(c, parameter, head, key).value(parameter.dtype);
}

// One key of one head of a tensor [batch, time, heads, key_dim], over a chunk's tokens. Each branch
// on a type is outside the loop over the tokens, so that all loads are in flight together.
struct KeyLine {
    char *first;
    int64_t pitch; // in bytes
    int tokens;    // 0 if there is no such key or tensor
    int32_t dtype;

    DEVICE KeyLine(const attention_call &c, const view &v, const span &chunk, int head, int key)
        : first(element_at(v, chunk.row, chunk.begin, head, key)),
          pitch(v.strides[1] * float_bytes(v.dtype)),
          tokens(v.data && key < c.key_dim ? int(chunk.end - chunk.begin) : 0), dtype(v.dtype) {}

    template <int BYTES>
    DEVICE void request(uint32_t (&bits)[CHUNK]) const {
        UNROLLED (t, CHUNK)
            bits[t] = load_if<BYTES>(t < tokens, first + t * pitch);
    }

    DEVICE void request(uint32_t (&bits)[CHUNK]) const {
        dtype == LR_F32 ? request<4>(bits) : request<2>(bits);
    }

    DEVICE void widen(const uint32_t (&bits)[CHUNK], float *values) const {
        if (dtype == LR_F16) {
            UNROLLED (t, CHUNK)
                values[t] = ::widen(bits[t], LR_F16);
        } else {
            UNROLLED (t, CHUNK)
                values[t] = __uint_as_float(bits[t] << (dtype == LR_F32 ? 0 : 16));
        }
    }

    DEVICE void store(const float (&values)[CHUNK]) const {
        if (dtype == LR_F32) {
            UNROLLED (t, CHUNK)
                store_if<4>(t < tokens, first + t * pitch, __float_as_uint(values[t]));
        } else if (dtype) {
            UNROLLED (t, CHUNK)
                store_if<2>(t < tokens, first + t * pitch,
                            dtype == LR_F16 ? pack_pair<f16>(values[t], 0)
                                            : pack_pair<bf16>(values[t], 0));
        }
    }
};

#endif
