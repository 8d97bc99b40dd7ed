// The chunked gated delta rule at f32 accuracy, for f32 inputs and for the widest keys. It follows
// the equations of gated_delta_chunked.cuh with chunks of one block, and with decays as products of
// steps, which lose nothing to a strong one.
//
// Prepare gives a warp one chunk of one key head, and writes a Record for each of its heads. In the
// walk, a warp holds 64 keys of 16 columns of S^T; the warps that share columns add their parts of
// K S and Q S through shared memory. Each block reads q, k and the records once.
#include "backend_cuda/ops/gated_delta.h"
#include "backend_cuda/output.cuh"
#include "backend_cuda/precise.cuh"
#include "backend_cuda/schedule.cuh"
#include "backend_cuda/state_blocks.cuh"

namespace {

constexpr int CHUNK = PRECISE_CHUNK;
static_assert(CHUNK == BLOCK);

struct alignas(PIECE) Record {
    float t[CHUNK][CHUNK];
    float p[CHUNK][CHUNK];
    float recall[CHUNK];
    float query[CHUNK];
    float carry[CHUNK];
    float decay[8];
};
static_assert(sizeof(Record) == PRECISE_RECORD_BYTES);

DEVICE Record &record_of(const delta_call &c, int64_t chunk, int head) {
    return static_cast<Record *>(c.records)[chunk * c.heads + head];
}

// ---- Prepare ----

constexpr int PREPARING_WARPS = 4;

struct Overlaps {
    float kk[CHUNK][CHUNK];
    float qk[CHUNK][CHUNK];
    float l[CHUNK][CHUNK];
    float q_squares[CHUNK];
};

// 16 keys of a chunk, straight from memory. Their order within a row is of no account.
template <class T>
DEVICE Accumulator load_keys(const view &v, const span &tokens, int head, int key, int key_dim) {
    Accumulator a;
    const int first = key + lane_index() % 4 * 4;
    UNROLLED (half, 2) {
        const int64_t t = tokens.begin + row_of(2 * half);
        const auto *from = reinterpret_cast<const T *>(element_at(v, tokens.row, t, head)) + first;
        const Quad<T> quad = load_quad(from, t < tokens.end ? key_dim - first : 0, v.alignment);
        UNROLLED (i, 4)
            a.x[2 * half + i % 2 + i / 2 * 4] = float(quad.x[i]);
    }
    return a;
}

template <class T>
DEVICE void find_overlaps(const delta_call &c, const span &tokens, int key_head, Overlaps &to) {
    Accumulator kk = {};
    Accumulator qk = {};
    float q_squares[2] = {};
#pragma unroll 2
    for (int key = 0; key < c.key_dim; key += BLOCK) {
        const Accumulator q = load_keys<T>(c.q, tokens, key_head, key, c.key_dim);
        const Split k = split(load_keys<T>(c.k, tokens, key_head, key, c.key_dim));
        add(kk, product(k, k));
        add(qk, product(split(q), k));
        UNROLLED (e, 8)
            q_squares[e / 2 % 2] += q.x[e] * q.x[e];
    }
    UNROLLED (e, 8) {
        to.kk[row_of(e)][column_of(e)] = kk.x[e];
        to.qk[row_of(e)][column_of(e)] = qk.x[e];
    }
    UNROLLED (half, 2) {
        q_squares[half] += __shfl_xor_sync(ALL_LANES, q_squares[half], 1);
        q_squares[half] += __shfl_xor_sync(ALL_LANES, q_squares[half], 2);
        if (lane_index() % 4 == 0)
            to.q_squares[row_of(2 * half)] = q_squares[half];
    }
    __syncwarp();
}

DEVICE float load_gate(const view &gate, const span &tokens, int j, int head) {
    const int64_t t = tokens.begin + j;
    return gate.data && t < tokens.end
               ? load_float(element_at(gate, tokens.row, t, head), gate.dtype)
               : 0;
}

// Lane j of the first half-warp makes column j of T and P.
DEVICE void write_record(const delta_call &c, const span &tokens, int head, Overlaps &shared,
                         Record &to) {
    constexpr unsigned LANES = (1U << CHUNK) - 1;
    const int j = lane_index();
    const float decay = decay_factor(load_gate(c.log_decay, tokens, j, head));
    const float beta = load_gate(c.beta, tokens, j, head);
    const float k_norm = c.l2norm ? rsqrtf(shared.kk[j][j] + 1e-6F) : 1;
    const float q_norm = c.l2norm ? c.scale * rsqrtf(shared.q_squares[j] + 1e-6F) : c.scale;

    float from_start = 1;
    float gamma = 0;
    UNROLLED (i, CHUNK) {
        const float step = __shfl_sync(LANES, decay, i);
        const float k_factor = __shfl_sync(LANES, beta * k_norm, i);
        const float q_factor = __shfl_sync(LANES, q_norm, i);
        from_start *= i <= j ? step : 1;
        gamma = i == j ? 1 : gamma * step;
        shared.l[i][j] = shared.kk[i][j] * k_factor * k_norm * gamma;
        to.p[i][j] = i < j ? 0 : shared.qk[i][j] * q_factor * k_norm * gamma;
    }
    to.recall[j] = -from_start * k_norm;
    to.query[j] = from_start * q_norm;
    to.carry[j] = gamma * k_norm;
    const float whole = __shfl_sync(LANES, from_start, CHUNK - 1);
    if (j < COUNT_OF(to.decay))
        to.decay[j] = whole;
    __syncwarp(LANES);

    float t[CHUNK];
    UNROLLED (i, CHUNK) {
        t[i] = i == j ? beta : 0;
        UNROLLED (m, i)
            t[i] -= shared.l[i][m] * t[m];
        to.t[i][j] = t[i];
    }
    __syncwarp(LANES);
}

template <class T>
__global__ void __launch_bounds__(PREPARING_WARPS *WARP)
    precise_prepare_kernel(const __grid_constant__ delta_call c) {
    __shared__ __align__(16) Overlaps overlaps[PREPARING_WARPS];
    const int warp = warp_index();
    const int key_heads = c.heads / c.group;
    const int64_t item = int64_t(blockIdx.x) * PREPARING_WARPS + warp;
    const int64_t chunk = item / key_heads;
    const span tokens =
        chunk < c.work.chunk_bound ? chunk_at(c.sequences, c.work, unsigned(chunk)) : span{};
    if (tokens.begin == tokens.end)
        return;
    const int first_head = int(item % key_heads) * c.group;
    find_overlaps<T>(c, tokens, first_head / c.group, overlaps[warp]);
    if (lane_index() < CHUNK)
        for (int head = first_head; head < first_head + c.group; head++)
            write_record(c, tokens, head, overlaps[warp], record_of(c, chunk, head));
}

// ---- Walk ----

constexpr int WARP_KEY_BLOCKS = 4;
constexpr int WARP_KEYS = WARP_KEY_BLOCKS * BLOCK;
constexpr int PADDING = 8; // elements after each row, which spread a block's rows over the banks

template <class T, int KEYS>
struct Walk {
    static constexpr int KEY_WARPS = KEYS / WARP_KEYS;
    static constexpr int WARPS = KEY_WARPS < 4 ? 4 : KEY_WARPS;
    static constexpr int THREADS = WARPS * WARP;
    static constexpr int COLUMNS = WARPS / KEY_WARPS * BLOCK;
    static constexpr int ROW_BYTES = KEYS * sizeof(T);
    static constexpr int STAGES = ROW_BYTES <= 512 ? 3 : ROW_BYTES <= 1024 ? 2 : 1; // in 99 KiB

    struct Stage {
        T q[CHUNK][KEYS + PADDING];
        T k[CHUNK][KEYS + PADDING];
        T v[CHUNK][COLUMNS + PADDING];
        Record record;
    };

    // The block's shared memory.
    Stage stages[STAGES];
    ParkedSum recalled[WARPS]; // parts of (K S)^T
    ParkedSum queried[WARPS];  // parts of Q S

    template <int PITCH>
    static DEVICE void fill(T (&to)[CHUNK][PITCH], const Rows &rows) {
        constexpr int PIECES = (PITCH - PADDING) * sizeof(T) / PIECE;
        constexpr int COPYING = CHUNK * PIECES < THREADS ? CHUNK * PIECES : THREADS;
        if (threadIdx.x < COPYING)
            copy_rows<CHUNK, PIECES, COPYING>(rows, threadIdx.x, [&](int row, int piece) {
                return shared_address(to[row]) + piece * PIECE;
            });
    }

    DEVICE void start_loading(const delta_call &c, const segment &piece, int head, int column,
                              int64_t chunk) {
        const span tokens = cut(piece.tokens, chunk, CHUNK);
        if (tokens.begin < tokens.end) {
            Stage &to = stages[chunk % STAGES];
            fill(to.q, token_rows<T>(c.q, tokens, head / c.group, 0, c.key_dim));
            fill(to.k, token_rows<T>(c.k, tokens, head / c.group, 0, c.key_dim));
            fill(to.v, token_rows<T>(c.v, tokens, head, column, c.value_dim));
            copy_bytes<sizeof(Record), THREADS>(
                &to.record, &record_of(c, piece.first_chunk + chunk, head), threadIdx.x);
        }
        commit_copies();
    }

    DEVICE void recall(const Stage &stage, const Accumulator (&state)[WARP_KEY_BLOCKS], int warp) {
        Accumulator by_k = {};
        Accumulator by_q = {};
        UNROLLED (d, WARP_KEY_BLOCKS) {
            const int key = warp % KEY_WARPS * WARP_KEYS + d * BLOCK;
            const Split s = split(state[d]);
            add(by_k, product(s, split(load_block(&stage.k[0][key], KEYS + PADDING))));
            add(by_q, product(split(load_block(&stage.q[0][key], KEYS + PADDING)), s));
        }
        recalled[warp].store(by_k);
        queried[warp].store(by_q);
    }

    static DEVICE Accumulator total(const ParkedSum (&parts)[WARPS], int warp) {
        Accumulator sum = {};
        UNROLLED (part, KEY_WARPS)
            add(sum, parts[warp / KEY_WARPS * KEY_WARPS + part].load());
        return sum;
    }

    // U^T
    DEVICE Accumulator solve(const Stage &stage, int warp) const {
        Accumulator residual = scaled(total(recalled, warp), ColumnFactors(stage.record.recall));
        add(residual,
            load_block_transposed(&stage.v[0][warp / KEY_WARPS * BLOCK], COLUMNS + PADDING));
        return product(split(residual), split(load_block(stage.record.t[0], CHUNK)));
    }

    static DEVICE void update(const Stage &stage, const Accumulator &u,
                              Accumulator (&state)[WARP_KEY_BLOCKS], int warp) {
        const Split carried = split(scaled(u, ColumnFactors(stage.record.carry)));
        UNROLLED (d, WARP_KEY_BLOCKS) {
            const int key = warp % KEY_WARPS * WARP_KEYS + d * BLOCK;
            const Accumulator step =
                product(carried, split(load_block_transposed(&stage.k[0][key], KEYS + PADDING)));
            UNROLLED (e, 8)
                state[d].x[e] = fmaf(stage.record.decay[0], state[d].x[e], step.x[e]);
        }
    }

    DEVICE Accumulator outputs(const Stage &stage, const Accumulator &u, int warp) const {
        Accumulator out = scaled(total(queried, warp), RowFactors(stage.record.query));
        add(out, product(split(load_block(stage.record.p[0], CHUNK)), split(u)));
        return out;
    }
};

template <class T, int KEYS>
__global__ void __launch_bounds__(Walk<T, KEYS>::THREADS)
    precise_walk_kernel(const __grid_constant__ delta_call c, int slices) {
    using W = Walk<T, KEYS>;
    extern __shared__ __align__(128) char memory[];
    W &walk = *reinterpret_cast<W *>(memory);
    const unsigned index = blockIdx.x / slices / c.heads;
    if (index >= counts_of(c.sequences, c.work).segments)
        return;
    const segment piece = segment_at(c.sequences, c.work, false, index);
    const int head = int(blockIdx.x / slices % c.heads);
    const int column = int(blockIdx.x % slices) * W::COLUMNS;
    const int warp = warp_index();
    const int first_key = warp % W::KEY_WARPS * WARP_KEYS;
    const int strip = warp / W::KEY_WARPS * BLOCK;
    const auto in_pool = [&](const view &pool, const view &slots) {
        return state_view(pool, pool_row(pool, slots, piece.sequence), head, c.key_dim, column,
                          c.value_dim);
    };

    for (int chunk = 0; chunk < W::STAGES - 1; chunk++)
        walk.start_loading(c, piece, head, column, chunk);
    Accumulator state[1][WARP_KEY_BLOCKS];
    load_state(state, in_pool(c.state_in, c.sequences.slots_in), first_key, strip);

    BlockWriter<T, 1, 1> writer(c.out, piece.tokens, head, column + strip, c.value_dim);
    const int64_t chunks = divide_up(piece.tokens.end - piece.tokens.begin, CHUNK);
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        await_copies<(W::STAGES > 2)>();
        __syncthreads();
        walk.start_loading(c, piece, head, column, chunk + W::STAGES - 1);
        if (W::STAGES == 1) {
            await_copies<0>();
            __syncthreads();
        }
        const auto &stage = walk.stages[chunk % W::STAGES];
        walk.recall(stage, state[0], warp);
        __syncthreads();
        const Accumulator u = walk.solve(stage, warp);
        W::update(stage, u, state[0], warp);
        if (first_key == 0) {
            const Accumulator out[1][1] = {{walk.outputs(stage, u, warp)}};
            writer.store_next(out);
        }
    }
    store_state(state, in_pool(c.state_out, c.sequences.slots_out), first_key, strip);
}

template <class T, int KEYS>
cudaError_t launch_both(const delta_call &c, int64_t sequences, cudaStream_t stream) {
    using W = Walk<T, KEYS>;
    const auto preparing =
        unsigned(divide_up(c.work.chunk_bound * (c.heads / c.group), PREPARING_WARPS));
    const cudaError_t error =
        launch(precise_prepare_kernel<T>, preparing, PREPARING_WARPS * WARP, 0, stream, c);
    if (error != cudaSuccess)
        return error;
    const int slices = int(divide_up(c.value_dim, W::COLUMNS));
    return launch(precise_walk_kernel<T, KEYS>, unsigned(sequences * c.heads * slices), W::THREADS,
                  sizeof(W), stream, c, slices);
}

} // namespace

cudaError_t launch_delta_precise(const delta_call *call, int64_t sequence_bound,
                                 cudaStream_t stream) {
    const auto both = call->q.dtype == LR_F16    ? launch_both<f16, 512>
                      : call->q.dtype == LR_BF16 ? launch_both<bf16, 512>
                      : call->keys == 64         ? launch_both<float, 64>
                      : call->keys == 128        ? launch_both<float, 128>
                      : call->keys == 256        ? launch_both<float, 256>
                                                 : launch_both<float, 512>;
    return both(*call, sequence_bound, stream);
}
