// The causal convolution with lanes along time. It is bound by memory.
//
// A warp owns one channel over a run of tokens. A lane loads an aligned quad of them, and gets the
// inputs before it from its neighbours. The few tokens at the ends that fill no quad take a lane
// each. x is read once and out is written once.
#include "backend_cuda/four.cuh"
#include "backend_cuda/functions.cuh"
#include "backend_cuda/ops/causal_conv.h"
#include "backend_cuda/segments.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int PASS_TOKENS = 4 * WARP;

// One channel of one sequence, with tokens numbered from a run's first.
template <class T>
struct Line {
    const T *x;
    int64_t start;         // of the sequence
    const char *state_end; // past its newest entry, or null
    int64_t state_step;
    int32_t state_dtype;

    // A token on its way, from x or from the state.
    struct Input {
        Arriving stored;
        Loose<T> given;
        bool is_stored;
    };

    // Any token that the filter reaches; 0 if it is not wanted.
    DEVICE Input request(int64_t t, bool wanted) const {
        return {
            request_if(wanted & (t < start) & (state_end != nullptr),
                       state_end + (t - start) * state_step, state_dtype),
            {{load_if<sizeof(T)>(wanted & (t >= start), reinterpret_cast<const char *>(x + t))}},
            t < start};
    }

    DEVICE float value(const Input &input) const {
        return input.is_stored ? input.stored.value(state_dtype) : widened(input.given).x[0];
    }
};

template <int TAPS>
struct Filter {
    float tap[TAPS];
    float bias;

    DEVICE Filter(const conv_call &c, int channel) {
        const int j = lane_index() - (TAPS - c.width);
        const Arriving own = request_if((j >= 0) & (j < c.width),
                                        element_at(c.weight, channel, j, 0), c.weight.dtype);
        bias = load_float(element_at(c.bias, channel, 0, 0), c.bias.dtype);
        UNROLLED (i, TAPS)
            tap[i] = __shfl_sync(ALL_LANES, own.value(c.weight.dtype), i);
    }

    // An unused tap is skipped rather than zero, or it would carry a NaN too far. They are tested
    // four at a time, as a predicate for each of many would cost as much as the sums.
    template <int COUNT>
    DEVICE void apply(const conv_call &c, const float *oldest, float (&y)[COUNT]) const {
        const auto add_taps = [&](int first, int unused) {
            UNROLLED (j, 4)
                UNROLLED (i, COUNT)
                    if (j >= unused)
                        y[i] = fmaf(tap[first + j], oldest[first + j + i], y[i]);
        };
        UNROLLED (i, COUNT)
            y[i] = bias;
        UNROLLED (four, TAPS / 4) {
            const int unused = TAPS - c.width - 4 * four;
            if (TAPS > 4 && unused <= 0)
                add_taps(4 * four, 0);
            else if (TAPS == 4 || unused < 4)
                add_taps(4 * four, unused);
        }
        UNROLLED (i, COUNT)
            y[i] = c.silu ? silu(y[i]) : y[i];
    }
};

// A lane's four outputs, from its quad in this pass and in the one before.
template <int TAPS>
DEVICE Quad<float> convolve(const conv_call &c, const Filter<TAPS> &filter,
                            const Quad<float> &before, const Quad<float> &now) {
    float window[TAPS + 3];
    UNROLLED (i, TAPS + 3) {
        const int back = (TAPS + 2 - i) / 4; // lanes
        const int e = (i + 1) % 4;
        const float offered = lane_index() + back < WARP ? now.x[e] : before.x[e];
        window[i] = back ? __shfl_sync(ALL_LANES, offered, lane_index() - back) : now.x[e];
    }
    Quad<float> y;
    filter.apply(c, window, y.x);
    return y;
}

template <class T, int PASSES>
DEVICE void request_quads(Quad<T> (&quads)[PASSES], const T *x, int first, int end) {
    UNROLLED (pass, PASSES) {
        const int t = first + pass * PASS_TOKENS + 4 * lane_index();
        quads[pass] = load_quad_if(t < end, x + t);
    }
}

// Tokens [t, end), whose first quads are on their way. Y is the type of out.
template <class Y, class T, int TAPS, int PASSES>
DEVICE void stream_quads(const conv_call &c, const Filter<TAPS> &filter, const T *x,
                         Quad<T> (&quads)[PASSES], Quad<float> before, int t, int end, Four out) {
#pragma unroll 1
    for (; t < end; t += PASSES * PASS_TOKENS) {
        Quad<T> upcoming[PASSES];
        request_quads(upcoming, x, t + PASSES * PASS_TOKENS, end);
        UNROLLED (pass, PASSES) {
            const Quad<float> now = widened(quads[pass]);
            out.next(t + pass * PASS_TOKENS + 4 * lane_index() < end)
                .store<Y>(convolve(c, filter, before, now));
            before = now;
            quads[pass] = upcoming[pass];
        }
    }
}

// PASSES quads of each lane are in flight while it works on as many.
template <class T, int TAPS, int PASSES>
__global__ void __launch_bounds__(WARPS *WARP) by_time_kernel(const __grid_constant__ conv_call c) {
    const int lane = lane_index();
    const int64_t item = block_index() * WARPS + warp_index();
    const int64_t id = item / c.channels;
    const int channel = int(item - id * c.channels);
    const Segment run = find_segment(c.sequences, c.split, id);
    const span all = sequence_span(c.sequences, run.sequence);
    if (!run.exists || all.end - all.begin < c.shortest_by_time)
        return;
    const int history = c.width - 1;
    const int64_t row_in = pool_row(c.state_in, c.sequences.slots_in, run.sequence);
    const Line<T> line = {element_at<T>(c.x, all.row, run.tokens.begin, channel),
                          all.begin - run.tokens.begin,
                          row_in < 0 ? nullptr : element_at(c.state_in, row_in, channel, history),
                          c.state_in.strides[2] * float_bytes(c.state_in.dtype), c.state_in.dtype};

    // Tokens [first, end) are whole quads.
    const int tokens = int(run.tokens.end - run.tokens.begin);
    const int first = min(int(-uintptr_t(line.x) / sizeof(T) % 4), tokens);
    const int end = first + (tokens - first) / 4 * 4;
    Quad<T> quads[PASSES];
    request_quads(quads, line.x, first, end);
    const auto earlier = line.request(first - WARP + lane, WARP - lane <= history);
    const Filter<TAPS> filter(c, channel);
    Quad<float> before; // only the last lanes' are used
    UNROLLED (i, 4)
        before.x[i] = __shfl_sync(ALL_LANES, line.value(earlier), 4 * lane + i);

    char *out = element_at(c.out, all.row, run.tokens.begin, channel);
    const int size = float_bytes(c.out.dtype);
    const int64_t step = c.out.strides[1] * size;
    const Four to = {out + (first + 4 * lane) * step, step, PASS_TOKENS * step, c.out.dtype, 4};
    if (c.out.dtype == c.x.dtype && step == sizeof(T) && uintptr_t(to.at) % sizeof(Quad<T>) == 0) {
        stream_quads<T>(c, filter, line.x, quads, before, first, end, to);
    } else {
        Quad<T> one[] = {quads[0]}; // its stores need the registers
        stream_quads<Any>(c, filter, line.x, one, before, first, end, to);
    }

    const int odd = lane < first ? lane : end + lane - first;
    if (odd < tokens) {
        float window[TAPS];
        UNROLLED (j, TAPS)
            window[j] = line.value(line.request(odd - (TAPS - 1) + j, j + c.width >= TAPS));
        float y[1];
        filter.apply(c, window, y);
        store_float(out + odd * step, c.out.dtype, y[0]);
    }
    const int64_t row_out = pool_row(c.state_out, c.sequences.slots_out, run.sequence);
    __syncwarp();
    if (run.first && row_out >= 0 && lane < history) // the sequence is longer than that
        store_float(element_at(c.state_out, row_out, channel, lane), c.state_out.dtype,
                    float(line.x[all.end - all.begin - history + lane]));
}

} // namespace

cudaError_t launch_conv_by_time(const conv_call *c, cudaStream_t stream) {
    return with_float_type(c->x.dtype, [&](auto type) {
        using T = decltype(type);
        return launch(c->width <= USUAL_TAPS ? by_time_kernel<T, USUAL_TAPS, 4>
                                             : by_time_kernel<T, MOST_TAPS, 2>,
                      grid_of(divide_up(c->split.ids * c->channels, WARPS)), WARPS * WARP, 0,
                      stream, *c);
    });
}
