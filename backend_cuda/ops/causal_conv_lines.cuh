// What the convolution's two by-time kernels share. A warp owns one channel over a run of tokens,
// and in each pass a lane has an aligned vec4 of them.
#ifndef BACKEND_CUDA_OPS_CAUSAL_CONV_LINES_CUH
#define BACKEND_CUDA_OPS_CAUSAL_CONV_LINES_CUH

#include "backend_cuda/common/segments.cuh"
#include "backend_cuda/ops/causal_conv.h"
#include "backend_cuda/primitives/cp_async.cuh"
#include "backend_cuda/primitives/functions.cuh"
#include "backend_cuda/primitives/vec4.cuh"

constexpr int WARPS = 4;
constexpr int PASS_TOKENS = 4 * WARP;

// One channel of one sequence, with tokens numbered from a run's first.
template <class T>
struct Line {
    const T *x;
    int64_t start;         // of the sequence
    const char *state_end; // past the state's newest entry, or null
    int64_t state_step;
    int32_t state_dtype;

    DEVICE Line(const conv_call &c, const Segment &run, const span &all, int channel)
        : x(element_at<T>(c.x, all.row, run.tokens.begin, channel)),
          start(all.begin - run.tokens.begin),
          state_step(c.state_in.strides[2] * float_bytes(c.state_in.dtype)),
          state_dtype(c.state_in.dtype) {
        const int64_t row = pool_row(c.state_in, c.sequences.slots_in, run.sequence);
        state_end = row < 0 ? nullptr : element_at(c.state_in, row, channel, c.width - 1);
    }

    // A pending load of one token, from x or from the state.
    struct Input {
        PendingLoad stored;
        Strided<T> given;
        bool is_stored;
    };

    // Starts loading any token that the filter reaches. It is 0 if it is not wanted.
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
        const PendingLoad own = request_if((j >= 0) & (j < c.width),
                                           element_at(c.weight, channel, j, 0), c.weight.dtype);
        bias = load_float(element_at(c.bias, channel, 0, 0), c.bias.dtype);
        UNROLLED (i, TAPS)
            tap[i] = __shfl_sync(ALL_LANES, own.value(c.weight.dtype), i);
    }

    // Adds the taps to the bias. An unused tap is skipped and not multiplied by zero, which would
    // spread a NaN too far. Taps are tested four at a time, because a predicate for each would cost
    // as much as the sums.
    template <int COUNT>
    DEVICE void add_up(const conv_call &c, const float *oldest, float (&y)[COUNT]) const {
        const auto add_taps = [&](int first, int unused) {
            UNROLLED (j, 4)
                UNROLLED (i, COUNT)
                    if (j >= unused)
                        y[i] = fmaf(tap[first + j], oldest[first + j + i], y[i]);
        };
        UNROLLED (i, COUNT)
            y[i] = bias;
        UNROLLED (group_of_four, TAPS / 4) {
            const int unused = TAPS - c.width - 4 * group_of_four;
            if (TAPS > 4 && unused <= 0)
                add_taps(4 * group_of_four, 0);
            else if (TAPS == 4 || unused < 4)
                add_taps(4 * group_of_four, unused);
        }
    }

    template <int COUNT>
    DEVICE void apply(const conv_call &c, const float *oldest, float (&y)[COUNT]) const {
        add_up(c, oldest, y);
        UNROLLED (i, COUNT)
            y[i] = c.silu ? silu(y[i]) : y[i];
    }
};

// Gathers the COUNT tokens that end with this lane's vec4, from this pass and the previous one.
template <int COUNT>
DEVICE void gather_window(const Vec4<float> &before, const Vec4<float> &now,
                          float (&window)[COUNT]) {
    UNROLLED (i, COUNT) {
        const int back = (COUNT - 1 - i) / 4; // lanes
        const int e = 3 - (COUNT - 1 - i) % 4;
        const float offered = lane_index() + back < WARP ? now.x[e] : before.x[e];
        window[i] = back ? __shfl_sync(ALL_LANES, offered, lane_index() - back) : now.x[e];
    }
}

// Prefetches a whole run into L2, for kernels that have too few registers to keep enough of it in
// flight.
template <class T>
DEVICE void prefetch_tokens(const T *first, int tokens) {
    constexpr int LINE = 128 / sizeof(T);
    for (int t = lane_index() * LINE; t < tokens; t += WARP * LINE)
        prefetch_to_l2(first + t);
}

#endif
