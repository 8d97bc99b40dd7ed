// The second kernel of the range check (see range_check.h), which decides whether f16 holds every
// operand.
//
// A block takes one head of one sequence, and combines its chunks' statistics with those of its
// states. Overflow is ruled out by a bound on the largest operand. Underflow is judged by each
// operand's root mean square, because a small element does no harm among large ones.
#include "backend_cuda/linear_attention/range_statistics.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;

constexpr float MOST = 60000; // f16 ends at 65504
// Below 2^-14, f16 rounds to multiples of 2^-24. At this size that is a relative error of 0.0011.
constexpr float LEAST = 1.0F / (1 << 16);
// A forward pass that fell back has saved nothing, so its backward pass must fall back too, even if
// other strides have rounded a sum another way.
constexpr float BACKWARD_MARGIN = 1.25F;

// The statistics of one head of one sequence.
struct Sequence : RangeStatistics {
    Size state;   // before the sequence
    Size d_state; // after the sequence
    bool has_finite_inputs;
    bool has_finite_results;
};

// Measures one head's state with the whole block. Every thread gets the result.
DEVICE Size measure_state(const attention_call &c, const view &pool, int64_t row, int head) {
    __shared__ Size of_warp[WARPS];
    if (!pool.data || row < 0)
        return {};
    const int inner_axis = pool.strides[2] == 1 ? 2 : 3;
    const int inner = inner_axis == 2 ? c.key_dim : c.value_dim;
    const int64_t along = pool.strides[inner_axis] * float_bytes(pool.dtype);
    const int64_t across = pool.strides[5 - inner_axis] * float_bytes(pool.dtype);
    const char *first = element_at(pool, row, head, 0);
    Size size = {};
    if (along == 4 && pool.dtype == LR_F32 && pool.alignment == 16 && inner % 4 == 0) {
#pragma unroll 8
        for (int i = 4 * int(threadIdx.x); i < c.key_dim * c.value_dim; i += 4 * THREADS) {
            const Vec4<float> vec4 = load_vec4_if(
                true, reinterpret_cast<const float *>(first + i / inner * across) + i % inner);
            UNROLLED (e, 4)
                size.add(vec4.x[e]);
        }
    } else {
#pragma unroll 8
        for (int i = int(threadIdx.x); i < c.key_dim * c.value_dim; i += THREADS)
            size.add(load_float(first + i / inner * across + i % inner * along, pool.dtype));
    }
    size.gather<WARP>();
    __syncthreads();
    of_warp[warp_index()] = size;
    __syncthreads();
    size = of_warp[lane_index() % WARPS];
    size.gather<WARPS>();
    return size;
}

// Combines the statistics of a sequence's chunks with the whole block. Every thread gets the
// result.
DEVICE RangeStatistics join_chunks(const range_call &call, int64_t first, int64_t count, int head) {
    __shared__ RangeStatistics of_warp[WARPS];
    const int64_t each = ceil_div(count, THREADS);
    RangeStatistics joined = {};
    for (int64_t i = threadIdx.x * each; i < min64((threadIdx.x + 1) * each, count); i++)
        joined.append(statistics_of(call, first + i, head));
    joined.gather();
    __syncthreads();
    if (lane_index() == 0)
        of_warp[threadIdx.x / WARP] = joined;
    __syncthreads();
    joined = of_warp[0];
    for (int warp = 1; warp < WARPS && warp * WARP < count; warp++)
        joined.append(of_warp[warp]);
    return joined;
}

DEVICE Sequence gather_statistics(const range_call &call, int64_t sequence, int64_t chunks,
                                  int head) {
    const attention_call &c = call.pass;
    Size state = measure_state(c, c.args.state_in,
                               pool_row(c.args.state_in, c.sequences.slots_in, sequence), head);
    Size d_state = measure_state(c, c.grads.state_out, sequence, head);
    const Size result = measure_state(c, c.grads.state_in, sequence, head);
    pdl_wait();
    const int64_t first =
        c.sequences.bounds ? c.work.first_chunk[sequence] : sequence * c.work.row_chunks;
    const RangeStatistics tokens = join_chunks(call, first, chunks, head);
    const bool finite = isfinite(state.squares + d_state.squares);
    return {tokens, finite ? state : Size{}, finite ? d_state : Size{},
            finite && tokens.of[RangeStatistics::NON_FINITE_INPUT] == 0,
            isfinite(result.squares) && tokens.of[RangeStatistics::NON_FINITE_RESULT] == 0};
}

// Estimates the operands of one head of one sequence. A size is that of one element, except for q
// and k, where it is the row's norm.
class Operands : RangeFields {
    const attention_call &c;
    const Sequence &s;
    const float margin;
    const float keys = float(c.key_dim);
    const float columns = float(c.value_dim);
    const float tokens = fmaxf(s.of[TOKENS], 1);
    const float q = typical(Q);
    const float k = typical(K);
    const float raw_q = typical(RAW_Q);
    const float raw_k = typical(RAW_K);
    const float beta = typical(BETA);
    // This is what the initial state adds to v in the residual.
    const float recalled = c.delta_rule ? k * sqrtf(s.state.squares / (keys * columns)) : 0;
    const float u = typical(U) + beta * recalled;
    const float state = filled(WRITES, s.state);

    DEVICE float typical(Field field) const {
        return sqrtf(s.of[field] / tokens);
    }

    // Estimates an element of S or dS, which sums as many writes as it remembers, up to a chunk's.
    DEVICE float filled(Field writes, const Size &start) const {
        const float forgotten = 1 - exponential(2 * s.of[LOG_DECAY] / tokens);
        const float remembered = fminf(1 / fmaxf(forgotten, 1.0F / TILE_CHUNK), tokens);
        return sqrtf((s.of[writes] / tokens * remembered + start.squares / columns) / keys);
    }

    // Estimates the factor on a raw key, in the writes that survive to one end of the sequence.
    DEVICE float remaining(Field writes, Field raw, const Size &start) const {
        const float decay = exponential(2 * s.of[LOG_DECAY]);
        return sqrtf((s.of[writes] + decay * start.squares / columns) / s.of[raw]);
    }

    // A size of zero is exact, and a NaN here is the quotient of two zeros, so neither underflows.
    DEVICE bool underflow(std::initializer_list<float> sizes) const {
        bool any = false;
        for (const float size : sizes)
            any |= size > 0 && size < LEAST * margin;
        return any;
    }

  public:
    DEVICE Operands(const range_call &call, const Sequence &statistics)
        : c(call.pass), s(statistics), margin(call.pass.backward ? BACKWARD_MARGIN : 1) {}

    DEVICE bool overflow(float skip) const {
        const float *of = s.of;
        const float start = s.state.largest * (c.delta_rule ? sqrtf(keys) : 1);
        const float written = fminf(of[STEADY], sqrtf(of[GROWTH_OF_SQUARES]) + of[GROWTH]);
        const float most = fmaxf(start + written, 1) * exponential(of[LOG_EXPANSION]);
        const float largest = of[OPERAND] + skip + fmaxf(1, of[GAIN]) * most;
        return !(largest * margin < MOST);
    }

    DEVICE bool underflow_forwards(float skip) const {
        const float written = (typical(WRITES) + beta * k * recalled) / raw_k;
        const float weights =
            (c.l2norm ? fabsf(c.scale) : q) * k / sqrtf(keys) * (c.delta_rule ? 1 : beta);
        const float last = remaining(LAST_WRITES, LAST_RAW_K, s.state);
        return underflow({state, written, weights, last, skip}) ||
               (c.delta_rule && underflow({typical(V) + recalled, beta, u}));
    }

    DEVICE bool underflow_backwards() const {
        const float d_out = typical(D_OUT);
        const float d_writes = typical(D_WRITES);
        const float d_state = filled(D_WRITES, s.d_state);
        const float unit_k = c.delta_rule ? k : k * rsqrtf(k * k + 1); // see backward_gates.cuh
        const float m = d_out * u * sqrtf(columns);
        const float first =
            c.grads.state_in.data ? remaining(FIRST_D_WRITES, FIRST_RAW_Q, s.d_state) : 0;
        const float ungated = c.grads.z.data ? q * state : 0;
        const float corrected = (d_writes + sqrtf(s.d_state.squares / columns)) / raw_k;
        return underflow({d_out, d_writes / raw_q, d_state, d_state * unit_k,
                          q * unit_k / sqrtf(keys), m * k / raw_k, m * q / raw_q, first,
                          ungated}) ||
               (c.delta_rule && underflow({corrected, corrected * u * sqrtf(columns)}));
    }
};

__global__ void __launch_bounds__(THREADS)
    range_judge_kernel(const __grid_constant__ range_call call) {
    const attention_call &c = call.pass;
    pdl_trigger();
    const int64_t sequence = block_index() / c.heads;
    const int head = int(block_index() % c.heads);
    const span tokens =
        sequence < c.sequences.count ? sequence_span(c.sequences, sequence) : span{};
    if (tokens.end - tokens.begin < c.work.shortest) {
        pdl_wait();
        return;
    }
    const int64_t chunks = ceil_div(tokens.end - tokens.begin, TILE_CHUNK);
    const Sequence own = gather_statistics(call, sequence, chunks, head);

    // Heads of a group share results, so a non-finite input of any of them can explain one.
    bool overflowed = !own.has_finite_results;
    for (int member = 0; overflowed && member < c.group; member++)
        overflowed = gather_statistics(call, sequence, chunks, head / c.group * c.group + member)
                         .has_finite_inputs;
    if (threadIdx.x)
        return;

    const float skip = fabsf(
        request_if(true, element_at(c.args.D, head, 0, 0), c.args.D.dtype).value(c.args.D.dtype));
    const Operands operands(call, own);
    if (overflowed || operands.overflow(skip) || operands.underflow_forwards(skip) ||
        (call.pass.backward && operands.underflow_backwards()))
        *call.exceeded = 1;
}

} // namespace

cudaError_t launch_range_check(const attention_call *c, range_check check, bool wrote_gates,
                               cudaStream_t stream) {
    if (!check.exceeded || check.is_fallback)
        return cudaSuccess;
    const range_call call = {*c, check.statistics, check.exceeded, wrote_gates};
    CUDA_TRY(launch_range_measure(call, stream));
    return launch_dependent(range_judge_kernel, grid_of(c->sequences.count * c->heads), THREADS, 0,
                            stream, call);
}
