// The chunked gated delta rule at f32 accuracy, for f32 inputs and for the widest keys. It follows
// the equations of gated_delta_chunked.cuh with chunks of one block, and with decays as products of
// steps, which lose nothing to a strong one.
//
// Prepare gives a warp one chunk of one key head, and writes a Record for each of its heads. The
// walk is precise_walk.cuh's. Each of its blocks reads q, k and the records once.
#include "backend_cuda/linear_attention/gated_delta.h"
#include "backend_cuda/linear_attention/tf32x3_state.cuh"
#include "backend_cuda/primitives/functions.cuh"

namespace {

struct alignas(PIECE) Intra {
    float t[CHUNK][CHUNK];
    float p[CHUNK][CHUNK];
    float recall[CHUNK];
    float query[CHUNK];
    float key_write[CHUNK];
    float decay[8];
};
static_assert(sizeof(Intra) == DELTA_TF32X3_INTRA_BYTES);

DEVICE Intra &intra_of(const delta_call &c, int64_t chunk, int head) {
    return static_cast<Intra *>(c.intra_results)[chunk * c.heads + head];
}

// ---- Prepare ----

constexpr int INTRA_WARPS = 4;

DEVICE float load_gate(const view &gate, const span &tokens, int j, int head) {
    const int64_t t = tokens.begin + j;
    return gate.data && t < tokens.end
               ? load_float(element_at(gate, tokens.row, t, head), gate.dtype)
               : 0;
}

// Lane j of the first half-warp makes column j of T and P.
DEVICE void write_intra(const delta_call &c, const span &tokens, int head, Grams &shared,
                        Intra &to) {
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
    to.key_write[j] = gamma * k_norm;
    const float whole = __shfl_sync(LANES, from_start, CHUNK - 1);
    if (j < COUNT_OF(to.decay))
        to.decay[j] = whole;
    __syncwarp(LANES);
    solve_column(shared.l, beta, to.t);
    __syncwarp(LANES);
}

template <class T>
__global__ void __launch_bounds__(INTRA_WARPS *WARP)
    tf32x3_intra_kernel(const __grid_constant__ delta_call c) {
    pdl_wait();
    __shared__ __align__(16) Grams grams[INTRA_WARPS];
    const int warp = warp_index();
    const int key_heads = c.heads / c.group;
    const int64_t item = int64_t(blockIdx.x) * INTRA_WARPS + warp;
    const int64_t chunk = item / key_heads;
    const span tokens =
        chunk < c.work.chunk_bound ? chunk_at(c.sequences, c.work, unsigned(chunk)) : span{};
    if (tokens.begin == tokens.end)
        return;
    const int first_head = int(item % key_heads) * c.group;
    find_grams<T>({c.q, c.k, c.v, c.key_dim, c.value_dim}, tokens, first_head / c.group,
                  grams[warp]);
    if (lane_index() < CHUNK)
        for (int head = first_head; head < first_head + c.group; head++)
            write_intra(c, tokens, head, grams[warp], intra_of(c, chunk, head));
}

// ---- Walk ----

enum { BY_K, BY_Q };

template <class T, int KEYS>
__global__ void __launch_bounds__(Tf32x3Pass<T, KEYS, Intra>::THREADS, 1)
    tf32x3_state_pass_kernel(const __grid_constant__ delta_call c) {
    pdl_wait();
    Tf32x3Pass<T, KEYS, Intra> state_pass;
    if (!state_pass.find_work(c, c.value_dim))
        return;
    state_pass.run(c, {c.q, c.k, c.v, c.key_dim, c.value_dim},
                   [&](const auto &stage, const span &, auto write) {
                       Accumulator by_k = {}; // (K S)^T
                       Accumulator by_q = {};
                       UNROLLED (d, state_pass.WARP_KEY_BLOCKS) {
                           const Split s = split(state_pass.state[0][d]);
                           add(by_k, product(s, state_pass.keys(stage.k, d)));
                           add(by_q, product(state_pass.keys(stage.q, d), s));
                       }
                       state_pass.share(BY_K, by_k);
                       state_pass.share(BY_Q, by_q);
                       __syncthreads();

                       Accumulator residual =
                           scaled(state_pass.total(BY_K), ColumnFactors(stage.intra.recall));
                       add(residual, state_pass.values(stage));
                       const Accumulator u =
                           product(split(residual), split(load_block(stage.intra.t[0], CHUNK)));
                       state_pass.update(stage.k, scaled(u, ColumnFactors(stage.intra.key_write)),
                                         stage.intra.decay[0]);
                       if (state_pass.first_key == 0)
                           write(state_pass.outputs(stage, BY_Q, u));
                   });
}

} // namespace

cudaError_t launch_delta_tf32x3(const delta_call *c, int64_t sequence_bound, cudaStream_t stream) {
    const auto intra_grid =
        unsigned(ceil_div(c->work.chunk_bound * (c->heads / c->group), INTRA_WARPS));
    return with_tf32x3_instance(c->q.dtype, c->keys, [&](auto type, auto keys) {
        using T = decltype(type);
        CUDA_TRY(launch_under(c->work.condition, tf32x3_intra_kernel<T>, intra_grid,
                              INTRA_WARPS * WARP, 0, stream, *c));
        return Tf32x3Pass<T, keys, Intra>::start(tf32x3_state_pass_kernel<T, keys>, *c,
                                                 sequence_bound, c->value_dim, stream);
    });
}
