// The last backward kernels, which combine the partial results of the gradient kernel into the
// caller's gradients.
//
// For the gates, a warp takes one chunk of one head, with two tokens to a lane. For q and k, a warp
// takes one row.
#include "backend_cuda/linear_attention/backward_gates.cuh"
#include "backend_cuda/primitives/lanes.cuh"

namespace {

constexpr int WARPS = 8; // adjacent heads, which together write whole sectors of a gate
constexpr int MOST_KEYS = 2 * MAX_TILE_KEYS;

// Returns the sum over the lanes before this one, or with AFTER over the lanes after it.
template <bool AFTER>
DEVICE float sum_beside(float own) {
    const int room = AFTER ? WARP - 1 - lane_index() : lane_index();
    const auto from = [=](float x, int distance) {
        x = AFTER ? __shfl_down_sync(ALL_LANES, x, distance)
                  : __shfl_up_sync(ALL_LANES, x, distance);
        return distance <= room ? x : 0;
    };
    float sum = from(own, 1);
    UNROLLED (round, 5)
        sum += from(sum, 1 << round);
    return sum;
}

DEVICE void store_gate(const view &to, const span &tokens, int i, int head, float value) {
    if (to.data && tokens.begin + i < tokens.end)
        store_float(element_at(to, tokens.row, tokens.begin + i, head), to.dtype, value);
}

__global__ void __launch_bounds__(WARPS *WARP)
    finish_gates_kernel(const __grid_constant__ attention_call c) {
    const int64_t item = block_index() * WARPS + warp_index();
    const int64_t chunk = item / c.heads;
    const int head = int(item % c.heads);
    if (chunk >= c.work.chunk_bound)
        return;
    const span tokens = chunk_at(c.sequences, c.work, unsigned(chunk));
    const int first = 2 * lane_index();
    float terms[GateTerms::KINDS][2] = {};
    for (int slab = 0; slab < c.slabs && tokens.begin < tokens.end; slab++)
        UNROLLED (e, 2 * GateTerms::KINDS)
            terms[e / 2][e % 2] += terms_of(c, chunk, head)[slab].of[e / 2][first + e % 2];

    const float *through = terms[GateTerms::THROUGH];
    const float *after = terms[GateTerms::AFTER];
    const float others = sum_beside<true>(through[0] + through[1]) + through[1] +
                         sum_beside<false>(after[0] + after[1]);
    float d_A = 0;
    float d_bias = 0;
    UNROLLED (i, 2) {
        if (tokens.begin + first + i >= tokens.end)
            continue;
        const TokenGates own = load_token_gates(c, tokens, first + i, head);
        // Every term has this token's decay as a factor. The kernels bounded that decay, so the
        // rest of it is applied here.
        const float d_log_decay = (others + (i ? after[0] : through[0])) *
                                  exponential(fminf(own.log_decay - STRONGEST_DECAY, 0));
        float d_beta = terms[GateTerms::BETA][i];
        if (!c.delta_rule)
            d_beta = d_beta / gates_of(c, chunk, head).k_norm[first + i] +
                     (isinf(own.A) ? 0 : own.A * d_log_decay);
        d_beta = c.unit_beta ? own.by_dt * d_log_decay : own.slope == 0 ? 0 : d_beta * own.slope;
        store_gate(c.grads.log_decay, tokens, first + i, head, own.by_dt * d_log_decay);
        store_gate(c.grads.beta, tokens, first + i, head, d_beta);
        d_A += (c.delta_rule || c.unit_beta ? own.by_A_log : own.beta) * d_log_decay;
        d_bias += c.delta_rule ? own.by_dt * d_log_decay : d_beta;
    }
    d_A = sum_over_warp(d_A);
    d_bias = sum_over_warp(d_bias);
    if (lane_index() == 0) {
        c.head_sums[item] = d_A;
        c.head_sums[c.work.chunk_bound * c.heads + item] = d_bias;
    }
}

// Adds up the parts of one row. They already have the l2 norm as a factor, so all that remains of
// its gradient is to project out the row itself.
DEVICE void finish_row(const attention_call &c, const view &parts, const view &keys, const view &to,
                       int64_t row, int64_t t, int key_head) {
    float gradient[MOST_KEYS / WARP] = {};
    float x[MOST_KEYS / WARP] = {};
    for (int share = 0; share < c.shares; share++) {
        const float *from = element_at<float>(parts, share * c.batch + row, t, key_head);
        UNROLLED (n, MOST_KEYS / WARP)
            if (n * WARP + lane_index() < c.key_dim)
                gradient[n] += from[n * WARP + lane_index()];
    }
    float along = 0;
    float squares = 0;
    UNROLLED (n, MOST_KEYS / WARP)
        if (c.l2norm && n * WARP + lane_index() < c.key_dim) {
            x[n] =
                load_float(element_at(keys, row, t, key_head, n * WARP + lane_index()), keys.dtype);
            along = fmaf(x[n], gradient[n], along);
            squares = fmaf(x[n], x[n], squares);
        }
    squares = sum_over_warp(squares) + L2_EPSILON;
    along = sum_over_warp(along) / squares;
    if (c.l2norm && c.key_dim == 1) { // the two terms cancel, and only the epsilon is left
        gradient[0] *= L2_EPSILON / squares;
        along = 0;
    }
    UNROLLED (n, MOST_KEYS / WARP)
        if (n * WARP + lane_index() < c.key_dim)
            store_float(element_at(to, row, t, key_head, n * WARP + lane_index()), to.dtype,
                        gradient[n] - along * x[n]);
}

// Counts the rows of q and k together.
__host__ DEVICE int64_t count_rows(const attention_call &c) {
    return 2 * c.batch * c.sequences.time * (c.heads / c.group);
}

__global__ void __launch_bounds__(WARPS *WARP)
    finish_keys_kernel(const __grid_constant__ attention_call c) {
    const sequences &s = c.sequences;
    const int key_heads = c.heads / c.group;
    const int64_t rows = holds(c.work.condition) ? count_rows(c) : 0;
#pragma unroll 1
    for (int64_t item = block_index() * WARPS + warp_index(); item < rows;
         item += int64_t(gridDim.x) * gridDim.y * WARPS) {
        const int64_t number = item / 2 / key_heads;
        const bool is_k = item % 2;
        const view &to = is_k ? c.grads.k : c.grads.q;
        if (to.data && (!s.bounds || (number >= s.bounds[0] && number < s.bounds[s.count])))
            finish_row(c, c.key_parts[is_k], is_k ? c.args.k : c.args.q, to, number / s.time,
                       number % s.time, int(item / 2 % key_heads));
    }
}

} // namespace

cudaError_t launch_finish_gates(const attention_call *c, cudaStream_t stream) {
    return launch(finish_gates_kernel, grid_of(ceil_div(c->work.chunk_bound * c->heads, WARPS)),
                  WARPS * WARP, 0, stream, *c);
}

cudaError_t launch_finish_keys(const attention_call *c, cudaStream_t stream) {
    const int64_t blocks = blocks_for(ceil_div(count_rows(*c), WARPS), c->work.condition,
                                      4 * c->work.costs.multiprocessors);
    return launch(finish_keys_kernel, grid_of(blocks), WARPS * WARP, 0, stream, *c);
}
