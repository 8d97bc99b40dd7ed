// The causal convolution with lanes along the channels, for filters wider than usual.
//
// A lane owns only two channels over a run of tokens, so that enough warps fit beside their filters
// and last inputs. It loads each batch of tokens while it works on the one before. x is read once,
// but for the inputs before each run, which come from the cache, and out is written once.
#include "backend_cuda/common/segments.cuh"
#include "backend_cuda/ops/causal_conv.h"
#include "backend_cuda/primitives/cp_async.cuh"
#include "backend_cuda/primitives/functions.cuh"
#include "backend_cuda/primitives/vec4.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int BLOCK_CHANNELS = 2 * THREADS;
constexpr int RESIDENT = 4;     // blocks that a multiprocessor holds without spilling
constexpr int BATCH_BYTES = 32; // of each channel that are in flight, with as many asked into L2

template <class T>
struct alignas(2 * sizeof(T)) Pair {
    T x[2];
};

// The last `used` of TAPS entries of the block's channels, in a filter or a state. The entries of
// one channel are mostly adjacent in memory, so they pass through shared memory.
template <int TAPS>
struct Table {
    float entry[TAPS][BLOCK_CHANNELS + 2];

    // `corner` is entry 0 of the block's first channel, or null for zeros.
    DEVICE void load(const char *corner, int64_t channel_stride, int64_t entry_stride,
                     int32_t dtype, int channels, int used) {
        constexpr int AT_ONCE = THREADS / MOST_TAPS; // channels
        const int own = int(threadIdx.x % MOST_TAPS);
        const int given = own - (TAPS - used);
        const int first = int(threadIdx.x / MOST_TAPS);
        const char *from =
            corner + (first * channel_stride + given * entry_stride) * float_bytes(dtype);
        const int64_t step = AT_ONCE * channel_stride * float_bytes(dtype);
        const int limit = corner && given >= 0 && given < used ? channels - first : 0;
        with_float_type(corner ? dtype : LR_F32, [&](auto type) {
            uint32_t bits[BLOCK_CHANNELS / AT_ONCE];
            UNROLLED (pass, COUNT_OF(bits))
                bits[pass] = load_if<sizeof type>(pass * AT_ONCE < limit, from + pass * step);
            __syncthreads();
            UNROLLED (pass, COUNT_OF(bits)) {
                memcpy(static_cast<void *>(&type), &bits[pass], sizeof type);
                if (own < TAPS)
                    entry[own][pass * AT_ONCE + first] = float(type);
            }
        });
        __syncthreads();
    }

    DEVICE float2 own(int index) const {
        return reinterpret_cast<const float2 *>(entry[index])[threadIdx.x];
    }
};

// An unused tap is skipped rather than zero, or it would carry a NaN further than the filter
// reaches. At most three are.
template <class T, int TAPS>
DEVICE Pair<T> convolve(const conv_call &c, const float2 (&filter)[TAPS], float2 sum,
                        const float2 *oldest) {
    UNROLLED (j, TAPS)
        if (j >= 3 || j + c.width >= TAPS)
            sum = {fmaf(filter[j].x, oldest[j].x, sum.x), fmaf(filter[j].y, oldest[j].y, sum.y)};
    if (c.silu)
        sum = {silu(sum.x), silu(sum.y)};
    return {{T(sum.x), T(sum.y)}};
}

template <class T>
DEVICE float2 widened(const Words<T, 2> &pair) {
    return {pair[0], pair[1]};
}

// In place, an entry comes from x or from the table, which has the state as it was.
template <class T, int TAPS>
DEVICE void store_state(const conv_call &c, const Table<TAPS> &before, int64_t sequence,
                        int first_channel) {
    const int64_t row = pool_row(c.state_out, c.sequences.slots_out, sequence);
    const span all = sequence_span(c.sequences, sequence);
    const int entry = int(threadIdx.x % MOST_TAPS);
    const int64_t t = all.end - (c.width - 1) + entry;
    const int channels =
        row < 0 || t >= all.end ? 0 : min(c.channels - first_channel, BLOCK_CHANNELS);
#pragma unroll 4
    for (int i = int(threadIdx.x / MOST_TAPS); i < channels; i += THREADS / MOST_TAPS)
        store_float(element_at(c.state_out, row, first_channel + i, entry), c.state_out.dtype,
                    t < all.begin ? before.entry[TAPS + t - all.begin][i]
                                  : float(*element_at<T>(c.x, all.row, t, first_channel + i)));
}

template <class T, int TAPS>
__global__ void __launch_bounds__(THREADS, RESIDENT)
    wide_kernel(const __grid_constant__ conv_call c, int slabs) {
    constexpr int BATCH = BATCH_BYTES / sizeof(T);
    constexpr int HISTORY = TAPS - 1;
    __shared__ __align__(8) Table<TAPS> table;
    const int64_t id = block_index() / slabs;
    const int first = int(block_index() - id * slabs) * BLOCK_CHANNELS;
    const int channel = first + 2 * int(threadIdx.x);
    const Segment run = find_segment(c.sequences, c.split, id);
    if (!run.exists || run.tokens.end - run.tokens.begin >= c.shortest_by_time)
        return;
    const bool exists = channel < c.channels;
    int64_t left = exists ? run.tokens.end - run.tokens.begin : 0;
    const int64_t pitch = c.x.strides[1];
    const T *x = element_at<T>(c.x, run.tokens.row, run.tokens.begin, channel);
    Words<T, 2> before[HISTORY];
    Words<T, 2> batch[BATCH];
    UNROLLED (t, HISTORY)
        before[t] = Words<T, 2>::load_if(exists && !run.first && HISTORY - t < c.width,
                                         x + (t - HISTORY) * pitch);
    UNROLLED (t, BATCH) {
        batch[t] = Words<T, 2>::load_if(t < left, x);
        x += pitch;
    }

    const auto bias_of = [&](int i) {
        return request_if(exists, element_at(c.bias, channel + i, 0, 0), c.bias.dtype);
    };
    const PendingLoad biases[] = {bias_of(0), bias_of(1)};
    float2 filter[TAPS];
    table.load(element_at(c.weight, first, 0, 0), c.weight.strides[0], c.weight.strides[1],
               c.weight.dtype, c.channels - first, c.width);
    UNROLLED (j, TAPS)
        filter[j] = table.own(j);
    const float2 bias = {biases[0].value(c.bias.dtype), biases[1].value(c.bias.dtype)};
    if (run.first) {
        const int64_t row = pool_row(c.state_in, c.sequences.slots_in, run.sequence);
        table.load(row < 0 ? nullptr : element_at(c.state_in, row, first, 0), c.state_in.strides[1],
                   c.state_in.strides[2], c.state_in.dtype, c.channels - first, c.width - 1);
        store_state<T>(c, table, run.sequence, first);
    }
    float2 window[HISTORY + BATCH];
    UNROLLED (t, HISTORY)
        window[t] = run.first ? table.own(t + 1) : widened(before[t]);

    T *out = element_at<T>(c.out, run.tokens.row, run.tokens.begin, channel);
#pragma unroll 1
    for (; left > 0; left -= BATCH) {
        const int count = int(min64(left, 2 * BATCH));
        if (3 * BATCH <= left && lane_index() < BATCH * int(sizeof(T) / 2))
            prefetch_to_l2(x + (BATCH + lane_index() % BATCH) * pitch);
        UNROLLED (t, BATCH) {
            window[HISTORY + t] = widened(batch[t]);
            batch[t] = Words<T, 2>::load_if(BATCH + t < count, x);
            x += pitch;
            const Pair<T> y = convolve<T>(c, filter, bias, window + t);
            if (t < count)
                *reinterpret_cast<Pair<T> *>(out) = y;
            out += c.out.strides[1];
        }
        UNROLLED (t, HISTORY)
            window[t] = window[BATCH + t];
    }
}

} // namespace

cudaError_t launch_conv_wide(const conv_call *c, cudaStream_t stream) {
    const int slabs = int(ceil_div(c->channels, BLOCK_CHANNELS));
    return with_float_type(c->x.dtype, [&](auto type) {
        using T = decltype(type);
        return launch(c->width <= 8    ? wide_kernel<T, 8>
                      : c->width <= 12 ? wide_kernel<T, 12>
                                       : wide_kernel<T, MOST_TAPS>,
                      grid_of(c->split.ids * slabs), THREADS, 0, stream, *c, slabs);
    });
}
