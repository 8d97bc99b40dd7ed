// The causal convolution with lanes along time. Instruction issue is a little busier than memory.
//
// A warp owns one channel over a run of tokens. A lane loads an aligned vec4 of tokens, and gets
// the earlier inputs from its neighbours. The few tokens at the ends that fill no vec4 take one
// lane each. x is read once and out is written once.
#include "backend_cuda/ops/causal_conv_lines.cuh"

namespace {

// Returns a lane's four outputs, from its vec4s of this pass and of the previous one.
template <int TAPS>
DEVICE Vec4<float> convolve(const conv_call &c, const Filter<TAPS> &filter,
                            const Vec4<float> &before, const Vec4<float> &now) {
    float window[TAPS + 3];
    gather_window(before, now, window);
    Vec4<float> y;
    filter.apply(c, window, y.x);
    return y;
}

template <class T, int PASSES>
DEVICE void request_vec4s(Words<T> (&vec4s)[PASSES], const T *x, int first, int end) {
    UNROLLED (pass, PASSES) {
        const int t = first + pass * PASS_TOKENS + 4 * lane_index();
        vec4s[pass] = Words<T>::load_if(t < end, x + t);
    }
}

// Convolves tokens [t, end), whose first vec4s are already being loaded. Y is the type of out.
template <class Y, class T, int TAPS, int PASSES>
DEVICE void stream_vec4s(const conv_call &c, const Filter<TAPS> &filter, const T *x,
                         Words<T> (&vec4s)[PASSES], Vec4<float> before, int t, int end,
                         Vec4Ref out) {
#pragma unroll 1
    for (; t < end; t += PASSES * PASS_TOKENS) {
        Words<T> upcoming[PASSES];
        request_vec4s(upcoming, x, t + PASSES * PASS_TOKENS, end);
        UNROLLED (pass, PASSES) {
            const Vec4<float> now = widened(vec4s[pass]);
            out.next(t + pass * PASS_TOKENS + 4 * lane_index() < end)
                .store<Y>(convolve(c, filter, before, now));
            before = now;
            vec4s[pass] = upcoming[pass];
        }
    }
}

// Each lane has PASSES vec4s in flight while it works on as many.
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
    const int entries = c.width - 1;
    const Line<T> line(c, run, all, channel);

    // Tokens [first, end) are whole vec4s.
    const int tokens = int(run.tokens.end - run.tokens.begin);
    const int first = min(int(-uintptr_t(line.x) / sizeof(T) % 4), tokens);
    const int end = first + (tokens - first) / 4 * 4;
    Words<T> vec4s[PASSES];
    request_vec4s(vec4s, line.x, first, end);
    if (TAPS > USUAL_TAPS)
        prefetch_tokens(line.x, tokens);
    const auto earlier = line.request(first - WARP + lane, WARP - lane <= entries);
    const Filter<TAPS> filter(c, channel);
    Vec4<float> before; // only the last lanes' values are used
    UNROLLED (i, 4)
        before.x[i] = __shfl_sync(ALL_LANES, line.value(earlier), 4 * lane + i);

    char *out = element_at(c.out, all.row, run.tokens.begin, channel);
    const int size = float_bytes(c.out.dtype);
    const int64_t step = c.out.strides[1] * size;
    const Vec4Ref to = {out + (first + 4 * lane) * step, step, PASS_TOKENS * step, c.out.dtype, 4};
    if (c.out.dtype == c.x.dtype && step == sizeof(T) && uintptr_t(to.at) % sizeof(Vec4<T>) == 0) {
        stream_vec4s<T>(c, filter, line.x, vec4s, before, first, end, to);
    } else {
        Words<T> one[] = {vec4s[0]}; // its stores need the registers
        stream_vec4s<Any>(c, filter, line.x, one, before, first, end, to);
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
    if (run.first && row_out >= 0 && lane < entries) // the sequence is longer than the state
        store_float(element_at(c.state_out, row_out, channel, lane), c.state_out.dtype,
                    float(line.x[all.end - all.begin - entries + lane]));
}

} // namespace

cudaError_t launch_conv_by_time(const conv_call *c, cudaStream_t stream) {
    return with_float_type(c->x.dtype, [&](auto type) {
        using T = decltype(type);
        return launch(c->width <= USUAL_TAPS ? by_time_kernel<T, USUAL_TAPS, 4>

                                             : by_time_kernel<T, MOST_TAPS, 2>,
                      grid_of(ceil_div(c->split.ids * c->channels, WARPS)), WARPS * WARP, 0, stream,
                      *c);
    });
}
