// The last backward kernels, which combine the partial results of the gradient kernel into the
// caller's gradients.
//
// For the gates, a warp takes one chunk of one head, with two tokens to a lane. For q and k,
// ROW_LANES lanes take one row.
#include "backend_cuda/linear_attention/backward_gates.cuh"
#include "backend_cuda/primitives/lanes.cuh"

namespace {

constexpr int WARPS = 8; // adjacent heads, which together write whole sectors of a gate
constexpr int ROW_LANES = 8;
constexpr int BLOCK_ROWS = WARPS * WARP / ROW_LANES;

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

// The keys that a row's lanes hold at once, in one of q and k and in its gradient.
struct RowPart {
    static constexpr int VEC4S = 4;
    static constexpr int KEYS = 4 * VEC4S * ROW_LANES;
    float gradient[VEC4S][4];
    float x[VEC4S][4];

    static DEVICE int key_of(int first, int n) {
        return first + 4 * (n * ROW_LANES + lane_index() % ROW_LANES);
    }
};

// One row of q or of k.
struct KeyRow {
    const attention_call &c;
    const bool is_k;
    const int64_t row;
    const int64_t t;
    const int key_head;
    const int keys; // 0 if the row has no gradient

    template <class T>
    DEVICE void add(const view &from, int64_t own_row, int first,
                    float (&to)[RowPart::VEC4S][4]) const {
        const T *start = element_at<T>(from, own_row, t, key_head);
        Vec4<T> loaded[RowPart::VEC4S];
        if (from.alignment >= int(sizeof(Vec4<T>)) && c.key_dim % 4 == 0) {
            UNROLLED (n, RowPart::VEC4S)
                loaded[n] = load_vec4_if(RowPart::key_of(first, n) < keys,
                                         start + RowPart::key_of(first, n));
        } else {
            UNROLLED (n, RowPart::VEC4S)
                loaded[n] = load_vec4(start + RowPart::key_of(first, n),
                                      keys - RowPart::key_of(first, n), 0);
        }
        UNROLLED (e, 4 * RowPart::VEC4S)
            to[e / 4][e % 4] += float(loaded[e / 4].x[e % 4]);
    }

    DEVICE RowPart load(int first) const {
        const view &own = is_k ? c.args.k : c.args.q;
        RowPart part = {};
        if (c.l2norm)
            with_float_type(own.dtype,
                            [&](auto type) { add<decltype(type)>(own, row, first, part.x); });
#pragma unroll 1
        for (int share = 0; share < c.shares; share++)
            add<float>(c.key_parts[is_k], share * c.batch + row, first, part.gradient);
        return part;
    }

    // Stores factor * gradient - along * x.
    DEVICE void store(int first, RowPart part, float factor, float along) const {
        const view &to = is_k ? c.grads.k : c.grads.q;
        UNROLLED (e, 4 * RowPart::VEC4S)
            part.x[e / 4][e % 4] =
                factor * part.gradient[e / 4][e % 4] - along * part.x[e / 4][e % 4];
        with_float_type(to.dtype, [&](auto type) {
            UNROLLED (n, RowPart::VEC4S)
                store_vec4(element_at<decltype(type)>(to, row, t, key_head) +
                               RowPart::key_of(first, n),
                           keys - RowPart::key_of(first, n), to.alignment, part.x[n]);
        });
    }

    // Adds up the parts. They already have the l2 norm as a factor, so all that remains of its
    // gradient is to project out the row itself. The first keys are loaded last, and only once.
    DEVICE void finish() const {
        RowPart part;
        float along = 0;
        float squares = 0;
#pragma unroll 1
        for (int first = (c.key_dim - 1) / RowPart::KEYS * RowPart::KEYS; first >= 0;
             first -= RowPart::KEYS) {
            part = load(first);
            UNROLLED (e, 4 * RowPart::VEC4S) {
                const float x = part.x[e / 4][e % 4];
                along = c.l2norm ? fmaf(x, part.gradient[e / 4][e % 4], along) : 0;
                squares = fmaf(x, x, squares);
            }
        }
        UNROLLED (round, 3) {
            along += __shfl_xor_sync(ALL_LANES, along, 1 << round);
            squares += __shfl_xor_sync(ALL_LANES, squares, 1 << round);
        }
        squares += L2_EPSILON;
        const bool cancels = c.l2norm && c.key_dim == 1; // so that only the epsilon is left
#pragma unroll 1
        for (int first = 0; first < keys; first += RowPart::KEYS)
            store(first, first ? load(first) : part, cancels ? L2_EPSILON / squares : 1,
                  cancels ? 0 : along / squares);
    }
};

__host__ DEVICE int64_t count_rows(const attention_call &c) {
    return c.batch * c.sequences.time * (c.heads / c.group);
}

__global__ void __launch_bounds__(WARPS *WARP)
    finish_keys_kernel(const __grid_constant__ attention_call c) {
    const sequences &s = c.sequences;
    const int key_heads = c.heads / c.group;
    const int64_t rows = holds(c.work.condition) ? count_rows(c) : 0;
    const bool is_k = blockIdx.z;
#pragma unroll 1
    for (int64_t first = block_index() * BLOCK_ROWS; first < rows;
         first += int64_t(gridDim.x) * gridDim.y * BLOCK_ROWS) {
        const int64_t item = first + threadIdx.x / ROW_LANES;
        const int64_t number = item / key_heads;
        const int64_t row = number / s.time;
        const bool exists = item < rows && (is_k ? c.grads.k : c.grads.q).data &&
                            (!s.bounds || (number >= s.bounds[0] && number < s.bounds[s.count]));
        KeyRow{c,
               is_k,
               row,
               number - row * s.time,
               int(item - number * key_heads),
               exists ? c.key_dim : 0}
            .finish();
    }
}

} // namespace

cudaError_t launch_finish_gates(const attention_call *c, cudaStream_t stream) {
    return launch(finish_gates_kernel, grid_of(ceil_div(c->work.chunk_bound * c->heads, WARPS)),
                  WARPS * WARP, 0, stream, *c);
}

cudaError_t launch_finish_keys(const attention_call *c, cudaStream_t stream) {
    const int64_t blocks = blocks_for(ceil_div(count_rows(*c), BLOCK_ROWS), c->work.condition,
                                      4 * c->work.costs.multiprocessors);
    dim3 grid = grid_of(blocks);
    grid.z = 2; // for q and for k
    return launch(finish_keys_kernel, grid, WARPS * WARP, 0, stream, *c);
}
