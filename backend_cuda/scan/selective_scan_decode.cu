// The selective scan's decode kernel, which takes a token at a time. It is bound by moving the
// state, which it reads once and writes once.
//
// Adjacent lanes own one channel of one sequence, and each holds four adjacent elements of its
// state. They do so for CHANNELS channels at once, which keeps enough loads in flight. What a
// channel needs only once, such as its softplus, is found by one lane of the warp and shuffled.
#include "backend_cuda/common/sequences.cuh"
#include "backend_cuda/primitives/cp_async.cuh"
#include "backend_cuda/primitives/functions.cuh"
#include "backend_cuda/primitives/vec4.cuh"
#include "backend_cuda/scan/selective_scan.h"

namespace {

constexpr int THREADS = 128;
constexpr int RESIDENT = 4; // blocks on a multiprocessor, roughly
constexpr int CHANNELS = DECODE_LANE_CHANNELS;

// T is the activation type. With VEC4S, A and the pools consist of aligned vec4s of f32, and B and
// C of aligned vec4s of T.
template <class T, bool VEC4S>
__global__ void __launch_bounds__(THREADS)
    scan_decode_kernel(const __grid_constant__ scan_decode_call c, int wave) {
    using Wide = std::conditional_t<VEC4S, float, Any>;
    using Narrow = std::conditional_t<VEC4S, T, Any>;
    pdl_trigger();
    const int64_t sequence = block_sequence();
    if (sequence >= c.sequences.count)
        return;
    const int side_by_side = WARP >> c.lanes_shift; // channels
    const int first_channel =
        int(blockIdx.x * (THREADS / WARP) + warp_index()) * CHANNELS * side_by_side;
    const int own = min(first_channel + lane_index(), c.channels - 1);
    const int own_group = own / c.group_channels;
    const int first = 4 * (lane_index() & ((1 << c.lanes_shift) - 1));
    // Returns the lane whose own channel is this lane's n-th.
    const auto owner = [&](int n) { return n * side_by_side + (lane_index() >> c.lanes_shift); };
    const auto reference = [&](const view &v, char *at, int axis, int n) {
        return Vec4Ref{at, v.strides[axis] * float_bytes(v.dtype), 0, v.dtype,
                       first_channel + owner(n) < c.channels ? c.states - first : 0};
    };
    // Returns a reference to this lane's first channel, whose pitch leads to its next.
    const auto by_channel = [&](const view &v, char *at, int axis) {
        Vec4Ref channels = reference(v, at, axis, 0);
        channels.pitch = side_by_side * v.strides[axis - 1] * float_bytes(v.dtype);
        return channels;
    };
    const auto in_pool = [&](const view &pool, const index_view &slots) {
        const int64_t row = pool_row(pool, slots, sequence);
        Vec4Ref channels =
            by_channel(pool, element_at(pool, row, first_channel + owner(0), first), 2);
        channels.count = row >= 0 ? channels.count : 0;
        return channels;
    };
    const auto exists = [&](int n) { return first_channel + owner(n) < c.channels; };

    // Each wave of blocks has L2 fetch the next one's states, and the first also its own.
    const auto prefetch = [&](int64_t later) {
        const view &pool = c.state_in;
        const int64_t row = likely_pool_row(pool, c.sequences.slots_in, later);
        const int channel = first_channel + (lane_index() * CHANNELS >> c.lanes_shift);
        const int state = 4 * (lane_index() * CHANNELS & ((1 << c.lanes_shift) - 1));
        if (row >= 0 && channel < c.channels && state < c.states)
            prefetch_to_l2(element_at(pool, row, channel, state));
    };
    if (sequence < wave)
        prefetch(sequence);
    if (sequence + wave < c.sequences.count)
        prefetch(sequence + wave);
    pdl_wait();
    Vec4Ref from = in_pool(c.state_in, c.sequences.slots_in);
    Vec4Ref to = in_pool(c.state_out, c.sequences.slots_out);
    Vec4Ref A = by_channel(c.A, element_at(c.A, first_channel + owner(0), first, 0), 1);
    Vec4<float> h[CHANNELS];
    Vec4<float> rate[CHANNELS];
    UNROLLED (n, CHANNELS) {
        h[n] = widened(from.next(exists(n)).template load<Wide>());
        rate[n] = widened(A.next(exists(n)).template load<Wide>());
    }
    const PendingLoad skip = request_if(true, element_at(c.D, own, 0, 0), c.D.dtype);
    const PendingLoad bias = request_if(true, element_at(c.dt_bias, own, 0, 0), c.dt_bias.dtype);

    const span tokens = sequence_span(c.sequences, sequence);
#pragma unroll 1
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        const T given_x = *element_at<T>(c.x, tokens.row, t, own);
        const T given_z = *element_at<T>(c.z.data ? c.z : c.x, tokens.row, t, own);
        const T given_dt = *element_at<T>(c.dt, tokens.row, t, own);
        Loaded<Narrow> b[CHANNELS];
        Loaded<Narrow> read[CHANNELS];
        UNROLLED (n, CHANNELS) {
            const int group = __shfl_sync(ALL_LANES, own_group, owner(n));
            b[n] = reference(c.B, element_at(c.B, tokens.row, t, group, first), 3, n)
                       .template load<Narrow>();
            read[n] = reference(c.C, element_at(c.C, tokens.row, t, group, first), 3, n)
                          .template load<Narrow>();
        }
        const float x = float(given_x);
        const float z = float(given_z);
        const float raw = float(given_dt) + bias.value(c.dt_bias.dtype);
        const float own_step = c.softplus ? softplus(raw) : raw;
        float y[CHANNELS] = {};
        UNROLLED (n, CHANNELS) {
            const float step = __shfl_sync(ALL_LANES, own_step, owner(n));
            const float input = __shfl_sync(ALL_LANES, own_step * x, owner(n));
            UNROLLED (i, 4) {
                h[n].x[i] = fmaf(power_of_two(step * finite_decay(rate[n].x[i] * LOG2_E)),
                                 h[n].x[i], input * widened(b[n]).x[i]);
                y[n] = fmaf(h[n].x[i], widened(read[n]).x[i], y[n]);
            }
        }
#pragma unroll 1
        for (int distance = 1; distance < 1 << c.lanes_shift; distance *= 2)
            UNROLLED (n, CHANNELS)
                y[n] += __shfl_xor_sync(ALL_LANES, y[n], distance);
        float own_y = 0;
        UNROLLED (n, CHANNELS) {
            const float theirs = __shfl_sync(ALL_LANES, y[n], lane_index() << c.lanes_shift);
            own_y = lane_index() >= n * side_by_side ? theirs : own_y;
        }
        own_y = fmaf(skip.value(c.D.dtype), x, own_y) * (c.z.data ? z * sigmoid(z) : 1);
        if (lane_index() < CHANNELS * side_by_side && first_channel + lane_index() < c.channels)
            store_float(element_at(c.out, tokens.row, t, own), c.out.dtype, own_y);
    }
    UNROLLED (n, CHANNELS)
        to.next(exists(n)).template store<Wide>(h[n]);
}

} // namespace

cudaError_t launch_scan_decode(const scan_decode_call *c, cudaStream_t stream) {
    const int32_t act = c->x.dtype;
    const bool vec4s = c->states % 4 == 0 && has_vec4s(c->A, 1, LR_F32) &&
                       has_vec4s(c->state_in, 2, LR_F32) && has_vec4s(c->state_out, 2, LR_F32) &&
                       has_vec4s(c->B, 3, act) && has_vec4s(c->C, 3, act);
    const auto kernel = with_float_type(act, [&](auto type) {
        return vec4s ? scan_decode_kernel<decltype(type), true>
                     : scan_decode_kernel<decltype(type), false>;
    });
    const int64_t blocks = ceil_div(int64_t(c->channels) << c->lanes_shift, THREADS * CHANNELS);
    const auto wave = int(ceil_div(c->multiprocessors * RESIDENT,
                                   blocks)); // in sequences
    return launch_dependent(kernel, grid_by_sequence(blocks, c->sequences.count), THREADS, 0,
                            stream, *c, wave);
}
