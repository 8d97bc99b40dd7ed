// The selective scan's decode kernel, which takes a token at a time. It is bound by moving the
// state, which it reads once and writes once.
//
// Adjacent lanes own one channel, and each holds four adjacent elements of its state. They do so
// for CHANNELS channels at once, which keeps enough loads in flight. What a channel needs only
// once, such as its softplus, is found by one lane of the warp and shuffled.
//
// In a large batch a warp takes several sequences in turn, so that it loads the parameters once and
// the grid is one wave. Only the first state is prefetched, since prefetching all is slower.
#include "backend_cuda/common/sequences.cuh"
#include "backend_cuda/primitives/cp_async.cuh"
#include "backend_cuda/primitives/functions.cuh"
#include "backend_cuda/primitives/vec4.cuh"
#include "backend_cuda/scan/selective_scan.h"

namespace {

constexpr int THREADS = 128;
constexpr int RESIDENT = 5;       // blocks on a multiprocessor
constexpr int MOST_SEQUENCES = 8; // of a warp
constexpr int CHANNELS = DECODE_LANE_CHANNELS;

// T is the activation type. With REGULAR, A and the pools consist of aligned vec4s of f32, B and C
// consist of aligned vec4s of T, and a warp's channels belong to one group.
template <class T, bool REGULAR>
class ScanWarp {
    using Wide = std::conditional_t<REGULAR, float, Any>;
    using Narrow = std::conditional_t<REGULAR, T, Any>;
    static constexpr int GROUPS = REGULAR ? 1 : CHANNELS; // that a lane can meet
    using State = Vec4<float>[CHANNELS];

    const scan_decode_call &c;
    const int side_by_side = WARP >> c.lanes_shift; // channels
    const int first_channel =
        int(blockIdx.x * (THREADS / WARP) + warp_index()) * CHANNELS * side_by_side;
    const int own = min(first_channel + lane_index(), c.channels - 1);
    const int own_group = own / c.group_channels;
    const int first_state = 4 * (lane_index() & ((1 << c.lanes_shift) - 1));
    State rate; // A, to base 2
    PendingLoad skip;
    PendingLoad bias;

    // Returns the lane whose own channel is this lane's n-th.
    DEVICE int owner(int n) const {
        return n * side_by_side + (lane_index() >> c.lanes_shift);
    }

    DEVICE bool exists(int n) const {
        return first_channel + owner(n) < c.channels;
    }

    // Returns a reference to this lane's first channel, whose pitch leads to its next.
    DEVICE Vec4Ref by_channel(const view &v, char *at, int axis, bool wanted) const {
        return {at, v.strides[axis] * float_bytes(v.dtype),
                side_by_side * v.strides[axis - 1] * float_bytes(v.dtype), v.dtype,
                wanted ? c.states - first_state : 0};
    }

    DEVICE Vec4Ref in_pool(const view &pool, int64_t row) const {
        return by_channel(pool, element_at(pool, row, first_channel + owner(0), first_state), 2,
                          row >= 0);
    }

    // Loads B or C for this lane's n-th channel.
    DEVICE Loaded<Narrow> load_by_group(const view &v, const span &rest, int n) const {
        const int group = __shfl_sync(ALL_LANES, own_group, owner(n));
        const Vec4Ref from = {element_at(v, rest.row, rest.begin, group, first_state),
                              v.strides[3] * float_bytes(v.dtype), 0, v.dtype,
                              c.states - first_state};
        return from.load<Narrow>();
    }

    // Returns the sum over all lanes' parts of this lane's own channel.
    DEVICE float own_sum(float (&parts)[CHANNELS]) const {
#pragma unroll 1
        for (int distance = 1; distance < 1 << c.lanes_shift; distance *= 2)
            UNROLLED (n, CHANNELS)
                parts[n] += __shfl_xor_sync(ALL_LANES, parts[n], distance);
        float sum = 0;
        UNROLLED (n, CHANNELS) {
            const float theirs = __shfl_sync(ALL_LANES, parts[n], lane_index() << c.lanes_shift);
            sum = lane_index() >= n * side_by_side ? theirs : sum;
        }
        return sum;
    }

    DEVICE void take_token(const span &rest, State &h) const {
        const T given_x = *element_at<T>(c.x, rest.row, rest.begin, own);
        const T given_z = *element_at<T>(c.z.data ? c.z : c.x, rest.row, rest.begin, own);
        const T given_dt = *element_at<T>(c.dt, rest.row, rest.begin, own);
        Loaded<Narrow> b[GROUPS];
        Loaded<Narrow> read[GROUPS];
        UNROLLED (n, GROUPS) {
            b[n] = load_by_group(c.B, rest, n);
            read[n] = load_by_group(c.C, rest, n);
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
                h[n].x[i] = fmaf(power_of_two(step * rate[n].x[i]), h[n].x[i],
                                 input * widened(b[n % GROUPS]).x[i]);
                y[n] = fmaf(h[n].x[i], widened(read[n % GROUPS]).x[i], y[n]);
            }
        }
        const float out =
            fmaf(skip.value(c.D.dtype), x, own_sum(y)) * (c.z.data ? z * sigmoid(z) : 1);
        if (lane_index() < CHANNELS * side_by_side && first_channel + lane_index() < c.channels)
            store_float(element_at(c.out, rest.row, rest.begin, own), c.out.dtype, out);
    }

    // Packed sequences are guessed to have one token each.
    DEVICE void prefetch_token(int64_t sequence) const {
        const int64_t row = c.sequences.bounds ? 0 : sequence;
        const int64_t t = sequence - row;
        const int group = uniform(own_group);
        const auto prefetch = [&](const view &v, int at) {
            if (v.data && t < c.sequences.time)
                prefetch_to_l2(element_at<T>(v, row, t, at));
        };
        prefetch(c.x, uniform(own));
        prefetch(c.dt, uniform(own));
        prefetch(c.z, uniform(own));
        prefetch(c.B, group);
        prefetch(c.C, group);
    }

  public:
    DEVICE explicit ScanWarp(const scan_decode_call &call) : c(call) {}

    // Here and in `run`, lane n is given the n-th of the warp's sequences as `sequence`.
    DEVICE void prefetch(int64_t first, int64_t sequence) const {
        const int64_t row = likely_pool_row(c.state_in, c.sequences.slots_in, first);
        const int channel = first_channel + (lane_index() * CHANNELS >> c.lanes_shift);
        const int state = 4 * (lane_index() * CHANNELS & ((1 << c.lanes_shift) - 1));
        prefetch_token(sequence);
        if (row >= 0 && channel < c.channels && state < c.states)
            prefetch_to_l2(element_at(c.state_in, row, channel, state));
    }

    DEVICE void run(int64_t sequence, int count) {
        Vec4Ref A =
            by_channel(c.A, element_at(c.A, first_channel + owner(0), first_state, 0), 1, true);
        UNROLLED (n, CHANNELS)
            rate[n] = widened(A.next(exists(n)).template load<Wide>());
        skip = request_if(true, element_at(c.D, own, 0, 0), c.D.dtype);
        bias = request_if(true, element_at(c.dt_bias, own, 0, 0), c.dt_bias.dtype);
        const span spans = sequence_span(c.sequences, sequence);
        const int64_t rows_in = pool_row(c.state_in, c.sequences.slots_in, sequence);
        const int64_t rows_out = pool_row(c.state_out, c.sequences.slots_out, sequence);
        UNROLLED (e, 4 * CHANNELS)
            rate[e / 4].x[e % 4] = finite_decay(rate[e / 4].x[e % 4] * LOG2_E);

#pragma unroll 1
        for (int index = 0; index < count; index++) {
            const auto current = [&](int64_t x) { return __shfl_sync(ALL_LANES, x, index); };
            Vec4Ref from = in_pool(c.state_in, current(rows_in));
            State h;
            UNROLLED (n, CHANNELS)
                h[n] = widened(from.next(exists(n)).template load<Wide>());
            span rest = {current(spans.row), current(spans.begin), current(spans.end)};
#pragma unroll 1
            for (; rest.begin < rest.end; rest.begin++)
                take_token(rest, h);
            Vec4Ref to = in_pool(c.state_out, current(rows_out));
            UNROLLED (n, CHANNELS)
                to.next(exists(n)).template store<Wide>(h[n]);
        }
    }
};

template <class T, bool REGULAR>
__global__ void __launch_bounds__(THREADS, REGULAR ? RESIDENT : 1)
    scan_decode_kernel(const __grid_constant__ scan_decode_call c, int warp_sequences) {
    pdl_trigger();
    const int64_t first = block_sequence() * warp_sequences;
    if (first >= c.sequences.count)
        return;
    const int count = int(min64(c.sequences.count - first, warp_sequences));
    const int64_t sequence = first + min(lane_index(), count - 1);
    ScanWarp<T, REGULAR> warp(c);
    warp.prefetch(first, sequence);
    pdl_wait();
    warp.run(sequence, count);
}

bool is_regular(const scan_decode_call &c) {
    const int warp_channels = CHANNELS * WARP >> c.lanes_shift;
    return c.states % 4 == 0 && has_vec4s(c.A, 1, LR_F32) && has_vec4s(c.state_in, 2, LR_F32) &&
           has_vec4s(c.state_out, 2, LR_F32) && has_vec4s(c.B, 3, c.x.dtype) &&
           has_vec4s(c.C, 3, c.x.dtype) &&
           (c.group_channels == c.channels || c.group_channels % warp_channels == 0);
}

} // namespace

cudaError_t launch_scan_decode(const scan_decode_call *c, cudaStream_t stream) {
    const auto kernel = with_float_type(c->x.dtype, [&](auto type) {
        return is_regular(*c) ? scan_decode_kernel<decltype(type), true>
                              : scan_decode_kernel<decltype(type), false>;
    });
    const int64_t blocks = ceil_div(int64_t(c->channels) << c->lanes_shift, THREADS * CHANNELS);
    const int64_t wave_sequences = max64(c->multiprocessors * RESIDENT / blocks, 1);
    const auto each = int(min64(ceil_div(c->sequences.count, wave_sequences), MOST_SEQUENCES));
    return launch_dependent(kernel, grid_by_sequence(blocks, ceil_div(c->sequences.count, each)),
                            THREADS, 0, stream, *c, each);
}
