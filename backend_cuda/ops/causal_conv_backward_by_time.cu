// The causal convolution's backward pass, with lanes along time.
//
// In each pass a lane recomputes four sums, and from them their gradients g. Together with its
// neighbours' it then has the gradients of the inputs TAPS tokens back. The passes start before the
// run and end after it. A vec4 moves an element at a time if an end cuts it, or if dO or dx is not
// aligned like x. x and dO are read once, and dx is written once. Instruction issue is the limit.
#include "backend_cuda/ops/causal_conv_lines.cuh"
#include "backend_cuda/primitives/lanes.cuh"

namespace {

constexpr int RESIDENT =
    6; // blocks of the usual filter that a multiprocessor holds without spilling

// One channel of one run, with tokens numbered from the run's first.
template <class T>
struct Run {
    const conv_call &c;
    const conv_gradients &grads;
    const Segment &run;
    const int channel;
    const span all = sequence_span(c.sequences, run.sequence);
    const Line<T> line = {c, run, all, channel};
    const int entries = c.width - 1;
    const int tokens = int(run.tokens.end - run.tokens.begin);
    // The tokens from the run's first to the sequence's end, capped at as many as can matter.
    const int rest = int(min64(all.end - run.tokens.begin, tokens + entries));
    const char *d_out = element_at(grads.out, all.row, run.tokens.begin, channel);
    char *d_x = element_at(grads.x, all.row, run.tokens.begin, channel);

    DEVICE bool is_aligned(const view &v, const char *first) const {
        return v.dtype == c.x.dtype && v.strides[1] == 1 &&
               (uintptr_t(first) - uintptr_t(line.x)) % sizeof(Vec4<T>) == 0;
    }

    // A vec4 that starts in [0, limit) is whole.
    const unsigned x_limit = max(rest - 3, 0);
    const unsigned d_out_limit = is_aligned(grads.out, d_out) ? x_limit : 0;
    const unsigned d_x_limit =
        is_aligned(grads.x, d_x)
            ? max(min(tokens, grads.state_out.data ? rest - entries : rest) - 3, 0)
            : 0;

    DEVICE Vec4<float> inputs(const Words<T> &loaded, int t) const {
        Vec4<float> x = widened(loaded);
        if (unsigned(t) >= x_limit && t < rest)
            UNROLLED (i, 4)
                x.x[i] = line.value(line.request(t + i, t + i >= -entries && t + i < rest));
        return x;
    }

    DEVICE Vec4<float> gradients(const Words<T> &loaded, int t) const {
        Vec4<float> d = widened(loaded);
        const int64_t step = grads.out.strides[1] * float_bytes(grads.out.dtype);
        if (unsigned(t) >= d_out_limit && t < rest && t > -4)
            UNROLLED (i, 4)
                d.x[i] = request_if(unsigned(t + i) < unsigned(rest), d_out + (t + i) * step,
                                    grads.out.dtype)
                             .value(grads.out.dtype);
        return d;
    }

    // Stores one input's gradient. The input may belong to the incoming state, and may also be part
    // of the outgoing one.
    DEVICE void store_element(int t, float value) const {
        const int64_t outgoing = run.tokens.begin + t - (all.end - entries);
        if (outgoing >= 0)
            value += load_float(element_at(grads.state_out, run.sequence, channel, outgoing),
                                grads.state_out.dtype);
        const view &to = t < 0 ? grads.state_in : grads.x;
        if (to.data)
            store_float(t < 0 ? element_at(to, run.sequence, channel, entries + t)
                              : element_at(to, all.row, run.tokens.begin + t, channel),
                        to.dtype, value);
    }

    DEVICE void store_whole(const Vec4<float> &values, int t) const {
        Vec4Ref{d_x + t * int(sizeof(T)), 0, 0, 0, 4}.store<T>(values);
    }

    DEVICE void store(Vec4<float> values, int t) const {
        if (unsigned(t) < d_x_limit) {
            store_whole(values, t);
            return;
        }
#pragma unroll 1
        for (const int end = min(t + 4, tokens); t < end; t++) {
            if (t >= (run.first ? -entries : 0))
                store_element(t, values.x[0]);
            values = {{values.x[1], values.x[2], values.x[3]}};
        }
    }
};

template <int TAPS>
struct Lane {
    Vec4<float> x_before = {};
    Vec4<float> g_before = {};
    float sums[TAPS + 1] = {}; // the gradients of the taps, then that of the bias

    // Takes this lane's four tokens, of which the first `own` are in the run. Returns dx for the
    // tokens TAPS back.
    DEVICE Vec4<float> step(const conv_call &c, const Filter<TAPS> &filter, const Vec4<float> &x,
                            Vec4<float> g, int own) {
        float inputs[TAPS + 3];
        gather_window(x_before, x, inputs);
        if (c.silu) {
            float y[4];
            filter.add_up(c, inputs, y);
            UNROLLED (i, 4)
                g.x[i] *= Silu(y[i]).slope;
        }
        UNROLLED (i, 4) {
            const float counted = i < own ? g.x[i] : 0;
            UNROLLED (j, TAPS)
                sums[j] = fmaf(counted, inputs[i + j], sums[j]);
            sums[TAPS] = __fadd_rn(sums[TAPS], counted);
        }
        float later[TAPS + 4];
        gather_window(g_before, g, later);
        x_before = x;
        g_before = g;
        Vec4<float> d_x = {};
        UNROLLED (j, TAPS)
            UNROLLED (i, 4)
                d_x.x[i] = fmaf(filter.tap[TAPS - 1 - j], later[i + j], d_x.x[i]);
        return d_x;
    }
};

template <class T, int TAPS>
DEVICE void run_backward(const conv_call &c, const Run<T> &run, Lane<TAPS> &lane) {
    const auto *d_out = reinterpret_cast<const T *>(run.d_out);
    const int origin = -int(uintptr_t(run.line.x) / sizeof(T) % 4) - TAPS;
    Words<T> inputs;
    Words<T> gradients;
    const auto request = [&](int t) {
        inputs = Words<T>::load_if(unsigned(t) < run.x_limit, run.line.x + t);
        gradients = Words<T>::load_if(unsigned(t) < run.d_out_limit, d_out + t);
    };
    request(origin + 4 * lane_index());
    prefetch_tokens(run.line.x, run.tokens);
    prefetch_tokens(d_out, int(run.d_out_limit));
    const Filter<TAPS> filter(c, run.channel);

    // Any later pass that starts before this token has only whole vec4s of the run.
    const int plain_end = int(min(run.d_out_limit, run.d_x_limit)) - PASS_TOKENS + 4;
#pragma unroll 1
    for (int first = origin; first < run.tokens + TAPS;) {
        int t = first + 4 * lane_index();
        const Vec4<float> x = run.inputs(inputs, t);
        const Vec4<float> g = run.gradients(gradients, t);
        request(t + PASS_TOKENS);
        run.store(lane.step(c, filter, x, g, run.tokens - t), t - TAPS);
#pragma unroll 1
        for (first += PASS_TOKENS; first < plain_end; first += PASS_TOKENS) {
            t += PASS_TOKENS;
            const Vec4<float> plain_x = widened(inputs);
            const Vec4<float> plain_g = widened(gradients);
            request(t + PASS_TOKENS);
            run.store_whole(lane.step(c, filter, plain_x, plain_g, 4), t - TAPS);
        }
    }
}

template <class T, int TAPS>
__global__ void __launch_bounds__(WARPS *WARP, TAPS == USUAL_TAPS ? RESIDENT : 1)
    backward_by_time_kernel(const __grid_constant__ conv_call c,
                            const __grid_constant__ conv_gradients grads) {
    const int64_t item = block_index() * WARPS + warp_index();
    const int64_t id = item / c.channels;
    const int channel = int(item - id * c.channels);
    if (id >= c.split.ids)
        return;
    const Segment run = find_segment(c.sequences, c.split, id);
    Lane<TAPS> lane;
    if (run.exists)
        run_backward(c, Run<T>{c, grads, run, channel}, lane);
    if (!grads.filter_parts)
        return;
    float own = 0;
    UNROLLED (j, TAPS + 1) {
        const float sum = sum_over_warp(lane.sums[j]);
        own = j + c.width - TAPS == lane_index() ? sum : own;
    }
    if (lane_index() <= c.width)
        grads.filter_parts[(id * (c.width + 1) + lane_index()) * c.channels + channel] = own;
}

} // namespace

cudaError_t launch_conv_backward_by_time(const conv_call *c, const conv_gradients *grads,
                                         cudaStream_t stream) {
    return with_float_type(c->x.dtype, [&](auto type) {
        using T = decltype(type);
        return launch(c->width <= USUAL_TAPS ? backward_by_time_kernel<T, USUAL_TAPS>
                                             : backward_by_time_kernel<T, MOST_TAPS>,
                      grid_of(ceil_div(c->split.ids * c->channels, WARPS)), WARPS * WARP, 0, stream,
                      *c, *grads);
    });
}
