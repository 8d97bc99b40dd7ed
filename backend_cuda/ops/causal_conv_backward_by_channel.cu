// The causal convolution's backward pass, with lanes along the channels.
//
// A lane goes forwards through a run of tokens. It recomputes each sum, and from it that sum's
// gradient g. An input's gradient is complete once the last sum that contains it is known, so it
// follows width - 1 tokens behind, and the lane continues that far into the next run. x and dO are
// read once, except for those overlaps, and dx is written once. The limit is memory latency, as the
// registers leave under three warps to a scheduler.
#include "backend_cuda/common/segments.cuh"
#include "backend_cuda/ops/causal_conv.h"
#include "backend_cuda/primitives/cp_async.cuh"
#include "backend_cuda/primitives/functions.cuh"
#include "backend_cuda/primitives/vec4.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int RESIDENT = 3; // blocks that a multiprocessor holds without spilling
constexpr int BATCH = 4;    // tokens in flight
constexpr int AHEAD = 8;    // further tokens that are prefetched into L2

// Steps through a lane's channels of a tensor, token by token. They are an aligned vec4 of type X,
// or with Any one channel of any type.
template <class X>
struct Cursor {
    static constexpr bool IS_ANY = std::is_same_v<X, Any>;
    static constexpr int SIDE = IS_ANY ? 1 : 4;
    using Pending = std::conditional_t<IS_ANY, PendingLoad, Loaded<X>>;

    const view &tensor;
    char *at;

    DEVICE int64_t pitch() const {
        return tensor.strides[1] * (IS_ANY ? float_bytes(tensor.dtype) : int(sizeof(X)));
    }

    DEVICE Pending load_next(bool wanted) {
        const char *from = at;
        at += pitch();
        if constexpr (IS_ANY)
            return request_if(wanted, from, tensor.dtype);
        else
            return Pending::load_if(wanted && tensor.data, from);
    }

    DEVICE float value(const Pending &pending, int i) const {
        if constexpr (IS_ANY)
            return pending.value(tensor.dtype);
        else
            return pending[i];
    }

    DEVICE void store_next(bool wanted, const Vec4<float> &values) {
        if constexpr (!IS_ANY)
            Vec4Ref{at, 0, 0, 0, wanted && tensor.data}.store<X>(values);
        else if (wanted && tensor.data)
            store_float(at, tensor.dtype, values.x[0]);
        at += pitch();
    }
};

// One channel's registers. A narrower filter has zeros for the oldest taps.
template <int TAPS>
struct Channel {
    float weight[TAPS];
    float bias;
    float d_weight[TAPS] = {};
    float d_bias = 0;
    float x[TAPS];      // the last inputs, oldest first
    float g[TAPS] = {}; // the last sums' gradients

    // Takes one token, and returns the gradient of the input that lies TAPS - 1 tokens back.
    DEVICE float step(const conv_call &c, float input, float d_out, bool own) {
        float sum = bias;
        UNROLLED (j, TAPS) {
            x[j] = j + 1 < TAPS ? x[j + 1] : input;
            sum = fmaf(weight[j], x[j], sum);
        }
        const float slope = Silu(sum).slope; // without a branch, so that the channels overlap
        const float d_sum = d_out * (c.silu ? slope : 1);
        float d_x = 0;
        UNROLLED (j, TAPS) {
            g[j] = j + 1 < TAPS ? g[j + 1] : d_sum;
            d_x = fmaf(weight[TAPS - 1 - j], g[j], d_x);
            if (own)
                d_weight[j] = fmaf(d_sum, x[j], d_weight[j]);
        }
        if (own)
            d_bias = __fadd_rn(d_bias, d_sum);
        return d_x;
    }
};

// Starts loading an entry of a state or its gradient, which is 0 if there is no such entry.
DEVICE PendingLoad request_entry(const conv_call &c, const view &pool, int64_t sequence,
                                 int channel, int64_t entry) {
    return request_if(entry >= 0 && entry < c.width - 1, element_at(pool, sequence, channel, entry),
                      pool.dtype);
}

template <class X, int TAPS>
class Lane {
    static constexpr int SIDE = Cursor<X>::SIDE;
    static constexpr int LAG = TAPS - 1;
    using Pending = typename Cursor<X>::Pending;

    const conv_call &c;
    const conv_gradients &grads;
    const Segment &run;
    const int channel;
    const int tokens = int(run.tokens.end - run.tokens.begin);
    // The tokens from the run's first to the sequence's end, capped at as many as can matter.
    const int rest = int(
        min64(sequence_span(c.sequences, run.sequence).end - run.tokens.begin, tokens + 2 * LAG));
    Cursor<X> x = {c.x, element_at(c.x, run.tokens.row, run.tokens.begin - LAG, channel)};
    Cursor<X> d_out = {grads.out, element_at(grads.out, run.tokens.row, run.tokens.begin, channel)};
    Cursor<X> d_x = {grads.x, element_at(grads.x, run.tokens.row, run.tokens.begin - LAG, channel)};
    Channel<TAPS> channels[SIDE];

    DEVICE void open() {
        Pending before[LAG];
        UNROLLED (t, LAG)
            before[t] = x.load_next(!run.first && LAG - t < c.width);
        UNROLLED (i, SIDE) {
            channels[i].bias = load_float(element_at(c.bias, channel + i, 0, 0), c.bias.dtype);
            UNROLLED (j, TAPS) {
                const int tap = j + c.width - TAPS;
                channels[i].weight[j] =
                    request_if(tap >= 0, element_at(c.weight, channel + i, tap, 0), c.weight.dtype)
                        .value(c.weight.dtype);
            }
            UNROLLED (t, LAG)
                channels[i].x[t + 1] = x.value(before[t], i);
        }
        if (run.first && c.state_in.data)
            UNROLLED (i, SIDE)
                UNROLLED (t, LAG)
                    channels[i].x[t + 1] =
                        request_entry(c, c.state_in, run.sequence, channel + i, t + c.width - TAPS)
                            .value(c.state_in.dtype);
    }

    DEVICE Vec4<float> step(const Pending &input, const Pending &gradient, bool own) {
        Vec4<float> behind;
        UNROLLED (i, SIDE)
            behind.x[i] = channels[i].step(c, x.value(input, i), d_out.value(gradient, i), own);
        return behind;
    }

    // Takes one step near either end of the sequence, where the input behind it may belong to a
    // state.
    DEVICE void step_with_care(int t) {
        const Pending input = x.load_next(t < rest);
        Vec4<float> behind = step(input, d_out.load_next(t < rest), t < tokens);
        const int entry = t - LAG + c.width - 1;
        UNROLLED (i, SIDE) {
            behind.x[i] +=
                request_entry(c, grads.state_out, run.sequence, channel + i, entry - rest)
                    .value(grads.state_out.dtype);
            if (run.first && t < LAG && entry >= 0 && grads.state_in.data)
                store_float(element_at(grads.state_in, run.sequence, channel + i, entry),
                            grads.state_in.dtype, behind.x[i]);
        }
        d_x.store_next(t >= LAG, behind);
    }

    // Takes steps [t, end) in whole batches.
    DEVICE void stream(int t, int end) {
        Pending inputs[BATCH];
        Pending gradients[BATCH];
        UNROLLED (n, BATCH) {
            inputs[n] = x.load_next(t < end);
            gradients[n] = d_out.load_next(t < end);
        }
#pragma unroll 1
        for (; t < end; t += BATCH)
            UNROLLED (n, BATCH) {
                const Pending input = inputs[n];
                const Pending gradient = gradients[n];
                if (t + 2 * BATCH + AHEAD <= end && grads.out.data) {
                    prefetch_to_l2(x.at + AHEAD * x.pitch());
                    prefetch_to_l2(d_out.at + AHEAD * d_out.pitch());
                }
                inputs[n] = x.load_next(t + BATCH < end);
                gradients[n] = d_out.load_next(t + BATCH < end);
                d_x.store_next(true, step(input, gradient, true));
            }
        x.at -= BATCH * x.pitch();
        d_out.at -= BATCH * d_out.pitch();
    }

  public:
    DEVICE Lane(const conv_call &call, const conv_gradients &gradients, const Segment &own,
                int first)
        : c(call), grads(gradients), run(own), channel(first) {}

    DEVICE void run_backward() {
        open();
        const int first = int(round_up(LAG, BATCH));
        const int end = first + max(tokens - first, 0) / BATCH * BATCH;
#pragma unroll 1
        for (int t = 0; t < tokens + LAG; t++) {
            if (t == first && first < end) {
                stream(first, end);
                t = end;
            }
            step_with_care(t);
        }
    }

    DEVICE void store_sums(float *part) const {
        UNROLLED (i, SIDE) {
            UNROLLED (j, TAPS)
                if (j + c.width >= TAPS)
                    part[int64_t(j + c.width - TAPS) * c.channels + channel + i] =
                        channels[i].d_weight[j];
            part[int64_t(c.width) * c.channels + channel + i] = channels[i].d_bias;
        }
    }
};

template <class X, int TAPS>
__global__ void __launch_bounds__(THREADS, RESIDENT)
    backward_by_channel_kernel(const __grid_constant__ conv_call c,
                               const __grid_constant__ conv_gradients grads, int slabs) {
    const int64_t id = block_index() / slabs;
    const int channel =
        (int(block_index() - id * slabs) * THREADS + int(threadIdx.x)) * Cursor<X>::SIDE;
    if (channel >= c.channels || id >= c.split.ids)
        return;
    const Segment run = find_segment(c.sequences, c.split, id);
    Lane<X, TAPS> lane(c, grads, run, channel);
    if (run.exists)
        lane.run_backward();
    if (grads.filter_parts)
        lane.store_sums(grads.filter_parts + id * (c.width + 1) * c.channels);
}

template <class X, int TAPS>
cudaError_t launch_as(const conv_call &c, const conv_gradients &grads, cudaStream_t stream) {
    const int slabs = int(ceil_div(c.channels, THREADS * Cursor<X>::SIDE));
    return launch(backward_by_channel_kernel<X, TAPS>, grid_of(c.split.ids * slabs), THREADS, 0,
                  stream, c, grads, slabs);
}

} // namespace

cudaError_t launch_conv_backward_by_channel(const conv_call *c, const conv_gradients *grads,
                                            cudaStream_t stream) {
    if (c->width > USUAL_TAPS)
        return launch_as<Any, MOST_TAPS>(*c, *grads, stream);
    bool vec4s = c->channels % 4 == 0;
    for (const view *v : {&c->x, &grads->x, &grads->out})
        vec4s &= has_vec4s(*v, 2, c->x.dtype);
    if (!vec4s)
        return launch_as<Any, USUAL_TAPS>(*c, *grads, stream);
    return with_float_type(c->x.dtype, [&](auto type) {
        return launch_as<decltype(type), USUAL_TAPS>(*c, *grads, stream);
    });
}
