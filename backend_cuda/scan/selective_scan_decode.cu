// The selective scan's decode kernel, which takes a token at a time. It is bound by moving the
// state, which it reads once and writes once.
//
// Adjacent lanes own one channel of one sequence, and each holds four adjacent elements of its
// state.
#include "backend_cuda/common/sequences.cuh"
#include "backend_cuda/primitives/functions.cuh"
#include "backend_cuda/primitives/vec4.cuh"
#include "backend_cuda/scan/selective_scan.h"

namespace {

constexpr int THREADS = 128;

__host__ __device__ int64_t blocks_of_sequence(const scan_decode_call &c) {
    return ceil_div(int64_t(c.channels) << c.lanes_shift, THREADS);
}

// T is the activation type. With VEC4S, A and the pools consist of aligned vec4s of f32, and B and
// C of aligned vec4s of T.
template <class T, bool VEC4S>
__global__ void __launch_bounds__(THREADS)
    scan_decode_kernel(const __grid_constant__ scan_decode_call c) {
    using Wide = std::conditional_t<VEC4S, float, Any>;
    using Narrow = std::conditional_t<VEC4S, T, Any>;
    const int64_t sequence = block_index() / blocks_of_sequence(c);
    if (sequence >= c.sequences.count)
        return;
    const int thread =
        int(block_index() - sequence * blocks_of_sequence(c)) * THREADS + int(threadIdx.x);
    const int channel = min(thread >> c.lanes_shift, c.channels - 1);
    const int first = 4 * (thread & ((1 << c.lanes_shift) - 1));
    const int count = thread >> c.lanes_shift < c.channels ? c.states - first : 0;
    const int group = channel / c.group_channels;

    const auto reference = [&](const view &v, char *at, int axis) {
        return Vec4Ref{at, v.strides[axis] * float_bytes(v.dtype), 0, v.dtype, count};
    };
    const auto in_pool = [&](const view &pool, const index_view &slots) {
        const int64_t row = pool_row(pool, slots, sequence);
        return reference(pool, element_at(pool, row, channel, first), 2).next(row >= 0);
    };
    Vec4<float> h = widened(in_pool(c.state_in, c.sequences.slots_in).template load<Wide>());
    const Vec4Ref to = in_pool(c.state_out, c.sequences.slots_out);
    const Vec4<float> rate =
        widened(reference(c.A, element_at(c.A, channel, first, 0), 1).template load<Wide>());
    const PendingLoad skip = request_if(true, element_at(c.D, channel, 0, 0), c.D.dtype);
    const PendingLoad bias =
        request_if(true, element_at(c.dt_bias, channel, 0, 0), c.dt_bias.dtype);

    const span tokens = sequence_span(c.sequences, sequence);
#pragma unroll 1
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        const auto b =
            reference(c.B, element_at(c.B, tokens.row, t, group, first), 3).template load<Narrow>();
        const auto read =
            reference(c.C, element_at(c.C, tokens.row, t, group, first), 3).template load<Narrow>();
        const float x = float(*element_at<T>(c.x, tokens.row, t, channel));
        const float z = float(*element_at<T>(c.z.data ? c.z : c.x, tokens.row, t, channel));
        const float raw =
            float(*element_at<T>(c.dt, tokens.row, t, channel)) + bias.value(c.dt_bias.dtype);
        const float step = c.softplus ? softplus(raw) : raw;
        float y = 0;
        UNROLLED (i, 4) {
            h.x[i] = fmaf(power_of_two(step * finite_decay(rate.x[i] * LOG2_E)), h.x[i],
                          step * x * widened(b).x[i]);
            y = fmaf(h.x[i], widened(read).x[i], y);
        }
        for (int distance = 1; distance < 1 << c.lanes_shift; distance *= 2)
            y += __shfl_xor_sync(ALL_LANES, y, distance);
        y = fmaf(skip.value(c.D.dtype), x, y) * (c.z.data ? z * sigmoid(z) : 1);
        if (first == 0 && count > 0)
            store_float(element_at(c.out, tokens.row, t, channel), c.out.dtype, y);
    }
    to.store<Wide>(h);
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
    return launch(kernel, grid_of(c->sequences.count * blocks_of_sequence(*c)), THREADS, 0, stream,
                  *c);
}
