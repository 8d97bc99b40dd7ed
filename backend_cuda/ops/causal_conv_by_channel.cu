// The causal convolution with lanes along the channels. It is bound by memory.
//
// A lane owns four channels over a run of tokens, and keeps their filters and last inputs in
// registers. It loads each batch of tokens while it works on the previous one. x is read once,
// except for the inputs before each run, which come from the cache. out is written once.
#include "backend_cuda/common/segments.cuh"
#include "backend_cuda/ops/causal_conv.h"
#include "backend_cuda/primitives/cp_async.cuh"
#include "backend_cuda/primitives/filter.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int BLOCK_CHANNELS = 4 * THREADS;
constexpr int RUN_BATCH = 8; // tokens in flight
// Further tokens that are prefetched into L2, which takes no registers.
constexpr int AHEAD = 16;

// The blocks that a multiprocessor holds without spilling. f16 takes more registers to widen.
template <class X, int TAPS, int BATCH>
constexpr int RESIDENT = TAPS > USUAL_TAPS        ? 2
                         : BATCH == 1             ? 8
                         : std::is_same_v<X, f16> ? 3
                                                  : 4;

// A lane's channels.
struct Channels {
    int first;
    int apart;
    int count;

    // Where rows are not aligned, adjacent lanes take adjacent channels instead of adjacent vec4s.
    DEVICE Channels(const conv_call &c, int slab, bool vec4s)
        : first(slab * BLOCK_CHANNELS + int(threadIdx.x) * (vec4s ? 4 : 1)),
          apart(vec4s ? 1 : THREADS), count((c.channels - first + apart - 1) / apart) {}

    DEVICE Vec4Ref in_token(const view &v, int64_t row, int64_t t) const {
        const int size = float_bytes(v.dtype);
        return {element_at(v, row, t, first), apart * v.strides[2] * size, v.strides[1] * size,
                v.dtype, count};
    }

    // Refers to these channels in a tensor whose axes from `axis` on are [channels, entries]. The
    // reference is empty if `row` is negative.
    DEVICE Vec4Ref in_table(const view &v, int axis, int64_t row = 0) const {
        const int size = float_bytes(v.dtype);
        return {v.data + (row * v.strides[0] + first * v.strides[axis]) * size,
                apart * v.strides[axis] * size, v.strides[axis + 1] * size, v.dtype,
                v.data && row >= 0 ? count : 0};
    }
};

// X is the type of x, and also of out unless it is Strided.
template <class X, int TAPS, int BATCH>
__global__ void __launch_bounds__(THREADS, (RESIDENT<X, TAPS, BATCH>))
    by_channel_kernel(const __grid_constant__ conv_call c, int slabs) {
    // With the usual filter, f32 has enough loads in flight without prefetching.
    constexpr bool PREFETCHES = BATCH == RUN_BATCH || TAPS > USUAL_TAPS;
    const int64_t id = block_index() / slabs;
    const Channels own(c, int(block_index() - id * slabs), !IS_STRIDED<X>);
    pdl_trigger();
    pdl_wait();
    const Segment run = find_segment(c.sequences, c.split, id);
    int64_t left = run.tokens.end - run.tokens.begin;
    if (!run.exists || own.count <= 0 || left >= c.shortest_by_time)
        return;

    // Every load that may go to memory is issued before the first wait.
    Vec4Ref x = own.in_token(c.x, run.tokens.row, run.tokens.begin);
    Loaded<X> batch[BATCH];
    UNROLLED (t, BATCH)
        batch[t] = x.next(t < left).load<X>();
    const auto inputs_before = [&](int64_t t) {
        return own.in_token(c.x, run.tokens.row, t - (c.width - 1));
    };
    Loaded<X> before[TAPS - 1];
    request_rows<X>(before, inputs_before(run.tokens.begin), run.first ? 0 : c.width - 1);
    const int64_t row_in =
        run.first ? pool_row(c.state_in, c.sequences.slots_in, run.sequence) : -1;
    const int64_t row_out =
        run.first ? pool_row(c.state_out, c.sequences.slots_out, run.sequence) : -1;
    const Vec4Ref state = own.in_table(c.state_in, 1, row_in);
    if (row_in >= 0 && c.width > 1)
        prefetch_to_l2(state.at);

    Table<1> bias;
    Table<TAPS> filter;
    Table<TAPS - 1> last_inputs;
    bias.load(own.in_table(c.bias, 0), 1);
    filter.load(own.in_table(c.weight, 0), c.width);
    last_inputs.take(before);
    if (row_in >= 0)
        last_inputs.load(state, c.width - 1);

    Vec4Ref out = own.in_token(c.out, run.tokens.row, run.tokens.begin);
    const auto step = [&](const Loaded<X> &token) {
        const Vec4<float> y =
            convolve(filter, c.width, c.silu, bias.entry[0], last_inputs, widened(token));
        const Vec4Ref to = out.next(true);
        if (IS_STRIDED<X> && c.out.dtype == LR_F32)
            to.store<Strided<float>>(y);
        else
            to.store<X>(y);
    };
#pragma unroll 1
    for (; left >= BATCH; left -= BATCH) {
        const int more = int(min64(left - BATCH, BATCH));
        Loaded<X> upcoming[BATCH];
        UNROLLED (t, BATCH)
            upcoming[t] = x.next(t < more).load<X>();
        if (PREFETCHES && 2 * BATCH + AHEAD <= left)
            UNROLLED (t, BATCH)
                prefetch_to_l2(x.at + (AHEAD - BATCH + t) * x.pitch);
        UNROLLED (t, BATCH) {
            step(batch[t]);
            batch[t] = upcoming[t];
        }
    }
#pragma unroll 1
    for (; BATCH > 1 && left > 0; left--) {
        step(batch[0]);
        UNROLLED (t, BATCH - 1)
            batch[t] = batch[t + 1];
    }

    if (row_out < 0)
        return;
    if (!run.last) {
        request_rows<X>(before, inputs_before(sequence_span(c.sequences, run.sequence).end),
                        c.width - 1);
        last_inputs.take(before);
    }
    last_inputs.store(own.in_table(c.state_out, 1, row_out), c.width - 1);
}

// Models use filters of up to four taps, so wider ones share the strided instance.
template <class X>
auto kernel_for(const conv_call &c, bool steps) {
    constexpr int BATCH = sizeof(Loaded<X>) > 8 ? RUN_BATCH / 2 : RUN_BATCH;
    if constexpr (IS_STRIDED<X>)
        if (c.width > USUAL_TAPS)
            return by_channel_kernel<X, MOST_TAPS, BATCH / 2>;
    return steps ? by_channel_kernel<X, USUAL_TAPS, 1> : by_channel_kernel<X, USUAL_TAPS, BATCH>;
}

} // namespace

cudaError_t launch_conv_by_channel(const conv_call *c, bool steps, cudaStream_t stream) {
    const bool vec4s = c->width <= USUAL_TAPS && c->channels % 4 == 0 &&
                       has_vec4s(c->x, 2, c->x.dtype) && has_vec4s(c->out, 2, c->x.dtype);

    const int slabs = int(ceil_div(c->channels, BLOCK_CHANNELS));
    return with_float_type(c->x.dtype, [&](auto type) {
        using T = decltype(type);
        return launch_dependent(vec4s ? kernel_for<T>(*c, steps)
                                      : kernel_for<Strided<T>>(*c, steps),
                                grid_of(c->split.ids * slabs), THREADS, 0, stream, *c, slabs);
    });
}
