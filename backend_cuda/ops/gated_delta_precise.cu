// The chunked gated delta rule at f32 accuracy, for f32 inputs and for the widest keys. It follows
// the equations of gated_delta_chunked.cuh with chunks of one block, and with decays as products of
// steps, which lose nothing to a strong one.
//
// Prepare gives a warp one chunk of one key head, and writes a Record for each of its heads. The
// walk is precise_walk.cuh's. Each of its blocks reads q, k and the records once.
#include "backend_cuda/functions.cuh"
#include "backend_cuda/ops/gated_delta.h"
#include "backend_cuda/precise_walk.cuh"

namespace {

struct alignas(PIECE) Record {
    float t[CHUNK][CHUNK];
    float p[CHUNK][CHUNK];
    float recall[CHUNK];
    float query[CHUNK];
    float carry[CHUNK];
    float decay[8];
};
static_assert(sizeof(Record) == DELTA_PRECISE_RECORD_BYTES);

DEVICE Record &record_of(const delta_call &c, int64_t chunk, int head) {
    return static_cast<Record *>(c.records)[chunk * c.heads + head];
}

// ---- Prepare ----

constexpr int PREPARING_WARPS = 4;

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
    const float k_norm = c.l2norm ? rsqrtf(shared.kk[j][j] + L2_EPSILON) : 1;
    const float q_norm = c.l2norm ? c.scale * rsqrtf(shared.q_squares[j] + L2_EPSILON) : c.scale;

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
    solve_column(shared.l, beta, to.t);
    __syncwarp(LANES);
}

template <class T>
__global__ void __launch_bounds__(PREPARING_WARPS *WARP)
    precise_prepare_kernel(const __grid_constant__ delta_call c) {
    follow_predecessor();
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
    find_overlaps<T>({c.q, c.k, c.v, c.key_dim, c.value_dim}, tokens, first_head / c.group,
                     overlaps[warp]);
    if (lane_index() < CHUNK)
        for (int head = first_head; head < first_head + c.group; head++)
            write_record(c, tokens, head, overlaps[warp], record_of(c, chunk, head));
}

// ---- Walk ----

enum { BY_K, BY_Q };

template <class T, int KEYS>
__global__ void __launch_bounds__(PreciseWalk<T, KEYS, Record>::THREADS, 1)
    precise_walk_kernel(const __grid_constant__ delta_call c) {
    follow_predecessor();
    PreciseWalk<T, KEYS, Record> walk;
    if (!walk.find_work(c, c.value_dim))
        return;
    walk.run(c, {c.q, c.k, c.v, c.key_dim, c.value_dim},
             [&](const auto &stage, const span &, auto write) {
                 Accumulator by_k = {}; // (K S)^T
                 Accumulator by_q = {};
                 UNROLLED (d, walk.WARP_KEY_BLOCKS) {
                     const Split s = split(walk.state[0][d]);
                     add(by_k, product(s, walk.keys(stage.k, d)));
                     add(by_q, product(walk.keys(stage.q, d), s));
                 }
                 walk.share(BY_K, by_k);
                 walk.share(BY_Q, by_q);
                 __syncthreads();

                 Accumulator residual =
                     scaled(walk.total(BY_K), ColumnFactors(stage.record.recall));
                 add(residual, walk.values(stage));
                 const Accumulator u =
                     product(split(residual), split(load_block(stage.record.t[0], CHUNK)));
                 walk.update(stage.k, scaled(u, ColumnFactors(stage.record.carry)),
                             stage.record.decay[0]);
                 if (walk.first_key == 0)
                     write(walk.outputs(stage, BY_Q, u));
             });
}

} // namespace

cudaError_t launch_delta_precise(const delta_call *c, int64_t sequence_bound, cudaStream_t stream) {
    const auto preparing =
        unsigned(divide_up(c->work.chunk_bound * (c->heads / c->group), PREPARING_WARPS));
    return with_precise_instance(c->q.dtype, c->keys, [&](auto type, auto keys) {
        using T = decltype(type);
        CUDA_TRY(launch_under(c->work.condition, precise_prepare_kernel<T>, preparing,
                              PREPARING_WARPS * WARP, 0, stream, *c));
        return PreciseWalk<T, keys, Record>::start(precise_walk_kernel<T, keys>, *c, sequence_bound,
                                                   c->value_dim, stream);
    });
}
