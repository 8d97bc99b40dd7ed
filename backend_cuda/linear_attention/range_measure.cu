// The first kernel of the range check (see range_check.h), which finds the RangeStatistics of each
// chunk of each head.
//
// A block takes one chunk of some heads that share q and k. Its warps first measure each row, one
// head of one tensor at a time, and then each combines the rows of one head. It reads each input
// once, and in the backward pass each activation's gradient too, so it is bound by memory.
#include "backend_cuda/linear_attention/range_statistics.cuh"
#include "backend_cuda/primitives/cp_async.cuh"
#include "backend_cuda/primitives/vec4.cuh"

namespace {

constexpr int HEADS = 8;
constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;
constexpr int ROW_LANES = 2; // which together read whole sectors
constexpr int ROWS_AT_ONCE = WARP / ROW_LANES;
constexpr int LINE = 128; // bytes

using Sizes = Size[TILE_CHUNK];

// One head of a tensor [batch, time, heads, columns], over a chunk.
struct Head {
    const view *tensor;
    const view *gate; // if present, its silu is a factor
    int head;
    int columns;
    // Where the rows' sizes go. It is null for a result, which only has to be finite.
    Size *sizes;
};

DEVICE bool has_vectors(const view &v, int columns, int32_t dtype, int count) {
    return v.dtype == dtype && v.alignment >= count * float_bytes(dtype) && columns % count == 0;
}

// Adds this lane's part of a row, with LOADS loads of COUNT adjacent elements in flight.
template <class T, int COUNT, int LOADS, bool GATED>
DEVICE void add_vectors(Size &size, const char *row, const char *gate, int columns) {
    constexpr int ROUND = ROW_LANES * COUNT;
#pragma unroll 1
    for (int first = lane_index() % ROW_LANES * COUNT; first < columns; first += LOADS * ROUND) {
        Words<T, COUNT> x[LOADS];
        Words<T, COUNT> z[LOADS];
        UNROLLED (n, LOADS) {
            const int column = first + n * ROUND;
            x[n] = Words<T, COUNT>::load_if(column < columns, row + column * sizeof(T));
            if (GATED)
                z[n] = Words<T, COUNT>::load_if(column < columns, gate + column * sizeof(T));
        }
        UNROLLED (n, LOADS)
            if (n < LOADS / 2 || first + n * ROUND < columns)
                UNROLLED (i, COUNT)
                    size.add(GATED ? x[n][i] * silu(z[n][i]) : x[n][i]);
    }
}

DEVICE void add_elements(Size &size, const Head &own, const char *row, const char *gate,
                         int columns) {
    const auto load = [](const view *v, const char *first, int column) {
        return load_float(first + column * float_bytes(v->dtype), v->dtype);
    };
#pragma unroll 4
    for (int column = lane_index() % ROW_LANES; column < columns; column += ROW_LANES)
        size.add(load(own.tensor, row, column) * (gate ? silu(load(own.gate, gate, column)) : 1));
}

// Measures a head with one warp. For a result, it returns whether this lane's part is finite.
DEVICE bool measure(const Head &own, const span &tokens) {
    const view &x = *own.tensor;
    const bool pieces = has_vectors(x, own.columns, LR_F16, 8) &&
                        (!own.gate || has_vectors(*own.gate, own.columns, LR_F16, 8));
    const bool halves = !own.gate && has_vectors(x, own.columns, LR_F16, 4);
    const bool vec4s = !own.gate && has_vectors(x, own.columns, LR_F32, 4);
    const int64_t first = tokens.begin + lane_index() / ROW_LANES;
    const char *row = element_at(x, tokens.row, first, own.head);
    const int64_t step = ROWS_AT_ONCE * x.strides[1] * float_bytes(x.dtype);
    const int place = lane_index() % ROW_LANES * LINE;
    UNROLLED (later, TILE_CHUNK / ROWS_AT_ONCE - 1)
        if (first + (later + 1) * ROWS_AT_ONCE < tokens.end &&
            place < own.columns * float_bytes(x.dtype))
            prefetch_to_l2(row + (later + 1) * step + place);
    float sum = 0;
#pragma unroll 1
    for (int down = 0; down < TILE_CHUNK; down += ROWS_AT_ONCE, row += step) {
        const int columns = first + down < tokens.end ? own.columns : 0;
        const char *gate =
            own.gate ? element_at(*own.gate, tokens.row, first + down, own.head) : nullptr;
        Size size = {};
        if (pieces && gate)
            add_vectors<f16, 8, 4, true>(size, row, gate, columns);
        else if (pieces)
            add_vectors<f16, 8, 8, false>(size, row, gate, columns);
        else if (halves)
            add_vectors<f16, 4, 8, false>(size, row, gate, columns);
        else if (vec4s)
            add_vectors<float, 4, 8, false>(size, row, gate, columns);
        else
            add_elements(size, own, row, gate, columns);
        sum += size.squares;
        size.gather<ROW_LANES>();
        if (own.sizes && lane_index() % ROW_LANES == 0)
            own.sizes[down + lane_index() / ROW_LANES] = size;
    }
    return own.sizes || isfinite(sum);
}

struct Shared {
    Sizes q;
    Sizes k;
    Sizes v[HEADS];
    Sizes d_out[HEADS];
};

// Counts the tensors that have value heads: v, grads.out, grads.v and grads.z.
DEVICE int count_value_tensors(const range_call &call) {
    return !call.pass.backward ? 1 : call.pass.grads.z.data ? 4 : 3;
}

// Returns one item of the block's work. The items are q and k, in the backward pass their
// gradients, and then each head's value tensors.
DEVICE Head find_head(const range_call &call, int item, int first_head, Shared &shared) {
    const attention_call &c = call.pass;
    const int of_keys = call.pass.backward ? 4 : 2;
    if (item < of_keys) {
        return {item == 0   ? &c.args.q
                : item == 1 ? &c.args.k
                : item == 2 ? &c.grads.q
                            : &c.grads.k,
                nullptr, first_head / c.group, c.key_dim,
                item == 0   ? shared.q
                : item == 1 ? shared.k
                            : nullptr};
    }
    const int kinds = count_value_tensors(call);
    const int own = (item - of_keys) / kinds;
    const int kind = (item - of_keys) % kinds;
    return {kind == 0   ? &c.args.v
            : kind == 1 ? &c.grads.out
            : kind == 2 ? &c.grads.v
                        : &c.grads.z,
            kind == 1 && c.args.z.data ? &c.args.z : nullptr, first_head + own, c.value_dim,
            kind == 0   ? shared.v[own]
            : kind == 1 ? shared.d_out[own]
                        : nullptr};
}

// Under the l2 norm, a query's size matters only to its gradient.
DEVICE bool reads_queries(const range_call &call) {
    return call.pass.backward || !call.pass.l2norm;
}

DEVICE bool has_finite_gate_gradients(const range_call &call, int64_t chunk, int head) {
    const attention_call &c = call.pass;
    const float *sums = c.head_sums + chunk * c.heads + head;
    return !call.wrote_gates || isfinite(sums[0] + sums[c.work.chunk_bound * c.heads]);
}

// Combines the tokens of one head with one warp, two tokens to a lane.
DEVICE RangeStatistics gather_statistics(const range_call &call, const span &tokens, int head,
                                         int own, const Shared &shared) {
    const attention_call &c = call.pass;
    TokenGates gates[2];
    Size q[2];
    Size queries = {};
    UNROLLED (i, 2) {
        gates[i] = load_token_gates(c, tokens, 2 * lane_index() + i, head);
        q[i] = reads_queries(call) ? shared.q[2 * lane_index() + i] : Size{1, 1};
        queries.add(isfinite(q[i].squares) ? sqrtf(q[i].squares) * c.scale : 0);
    }
    queries.gather<WARP>();
    RangeStatistics statistics = {};
    UNROLLED (i, 2) {
        const int t = 2 * lane_index() + i;
        const Size d_out = call.pass.backward ? shared.d_out[own][t] : Size{};
        if (tokens.begin + t < tokens.end)
            statistics.append(RangeStatistics::of_token(
                c, {q[i], shared.k[t], shared.v[own][t], d_out, queries.largest}, gates[i]));
    }
    statistics.gather();
    return statistics;
}

__global__ void __launch_bounds__(THREADS, 8)
    range_measure_kernel(const __grid_constant__ range_call call, int group_blocks) {
    __shared__ Shared shared;
    const attention_call &c = call.pass;
    pdl_trigger();
    if (blockIdx.x == 0 && threadIdx.x == 0)
        *call.exceeded = 0;
    // Blocks go from the last chunk to the first, which the next kernel then finds in L2.
    const unsigned block = gridDim.x - 1 - blockIdx.x;
    const unsigned chunk_blocks = c.heads / c.group * group_blocks;
    const unsigned chunk = block / chunk_blocks;
    const span tokens = chunk_at(c.sequences, c.work, chunk);
    if (tokens.begin == tokens.end)
        return;
    const int first_member = int(block % group_blocks) * HEADS;
    const int first_head = int(block % chunk_blocks) / group_blocks * c.group + first_member;
    const int heads = min(c.group - first_member, HEADS);
    const view &gate = threadIdx.x < TILE_CHUNK ? c.args.beta : c.args.log_decay;
    if (const int64_t t = tokens.begin + threadIdx.x % TILE_CHUNK; gate.data && t < tokens.end)
        prefetch_to_l2(element_at(gate, tokens.row, t, first_head));

    bool finite = true;
    const int items = (call.pass.backward ? 4 : 2) + heads * count_value_tensors(call);
#pragma unroll 1
    for (int item = warp_index() + !reads_queries(call); item < items; item += WARPS) {
        const Head head = find_head(call, item, first_head, shared);
        if (head.tensor->data && (head.sizes || item >= 4 || first_member == 0))
            finite &= measure(head, tokens);
    }
    finite = __syncthreads_and(finite);

    for (int own = warp_index(); own < heads; own += WARPS) {
        RangeStatistics statistics = gather_statistics(call, tokens, first_head + own, own, shared);
        if (lane_index())
            continue;
        statistics.of[RangeStatistics::NON_FINITE_RESULT] =
            float(!finite || !has_finite_gate_gradients(call, chunk, first_head + own));
        statistics_of(call, chunk, first_head + own) = statistics;
    }
}

} // namespace

cudaError_t launch_range_measure(const range_call &call, cudaStream_t stream) {
    // Each block has statistics in the workspace, so no device has the memory to overflow the grid.
    const attention_call &c = call.pass;
    const int group_blocks = int(ceil_div(c.group, HEADS));
    const auto blocks = unsigned(c.work.chunk_bound * (c.heads / c.group) * group_blocks);
    return launch(range_measure_kernel, blocks, THREADS, 0, stream, call, group_blocks);
}
