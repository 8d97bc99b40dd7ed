// The causal convolution with lanes along the channels. It is bound by memory.
//
// A lane owns four channels over a run of tokens, with their filters and last inputs in registers.
// It loads each batch of tokens while it works on the one before. x is read once, but for the
// inputs before each run, which come from the cache, and out is written once.
#include "backend_cuda/four.cuh"
#include "backend_cuda/functions.cuh"
#include "backend_cuda/ops/causal_conv.h"
#include "backend_cuda/segments.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int BLOCK_CHANNELS = 4 * THREADS;
constexpr int RUN_BATCH = 8; // tokens in flight

// A lane's channels.
struct Channels {
    int first;
    int apart;
    int count;

    // Where rows are not aligned, adjacent lanes take adjacent channels instead of quads.
    DEVICE Channels(const conv_call &c, int slab, bool quads)
        : first(slab * BLOCK_CHANNELS + int(threadIdx.x) * (quads ? 4 : 1)),
          apart(quads ? 1 : THREADS), count((c.channels - first + apart - 1) / apart) {}

    DEVICE Four in_token(const view &v, int64_t row, int64_t t) const {
        const int size = float_bytes(v.dtype);
        return {element_at(v, row, t, first), apart * v.strides[2] * size, v.strides[1] * size,
                v.dtype, count};
    }

    // In a tensor whose axes from `axis` on are [channels, entries]. None if `row` is negative.
    DEVICE Four in_table(const view &v, int axis, int64_t row = 0) const {
        const int size = float_bytes(v.dtype);
        return {v.data + (row * v.strides[0] + first * v.strides[axis]) * size,
                apart * v.strides[axis] * size, v.strides[axis + 1] * size, v.dtype,
                v.data && row >= 0 ? count : 0};
    }
};

// The last `used` of ENTRIES values of each channel: a filter, or a state. The usual ones move as
// ENTRIES aligned quads, whichever of their axes is adjacent.
template <int ENTRIES>
struct Table {
    Quad<float> entry[ENTRIES];

    DEVICE void load(const Four &from, int used) {
        with_float_type(from.dtype ? from.dtype : LR_F32, [&](auto type) {
            using T = decltype(type);
            if (has_quads<T>(from, used))
                load_quads<T>(from);
            else
                load_rows<Loose<T>>(from, used);
        });
    }

    DEVICE void store(Four to, int used) const {
        with_float_type(to.dtype, [&](auto type) {
            using T = decltype(type);
            if (has_quads<T>(to, used)) {
                store_quads<T>(to);
                return;
            }
            to.at -= (ENTRIES - used) * to.pitch;
            UNROLLED (i, ENTRIES)
                to.next(i >= ENTRIES - used).store<Loose<T>>(entry[i]);
        });
    }

    template <class X>
    DEVICE void load_rows(Four from, int used) {
        Loaded<X> rows[ENTRIES];
        from.at -= (ENTRIES - used) * from.pitch;
        UNROLLED (i, ENTRIES)
            rows[i] = from.next(i >= ENTRIES - used).load<X>();
        UNROLLED (i, ENTRIES)
            entry[i] = widened(rows[i]);
    }

  private:
    template <class T>
    static DEVICE bool is_by_channel(const Four &f) {
        return f.step == ENTRIES * sizeof(T) && f.pitch == sizeof(T);
    }

    template <class T>
    static DEVICE bool has_quads(const Four &f, int used) {
        const bool by_entry = f.step == sizeof(T) && f.pitch % sizeof(Quad<T>) == 0;
        return ENTRIES <= USUAL_TAPS && used == ENTRIES && f.count >= 4 &&
               uintptr_t(f.at) % sizeof(Quad<T>) == 0 && (by_entry || is_by_channel<T>(f));
    }

    template <class T>
    DEVICE void load_quads(const Four &from) {
        const bool by_channel = is_by_channel<T>(from);
        Quad<T> quads[ENTRIES];
        UNROLLED (i, ENTRIES)
            quads[i] = *reinterpret_cast<Quad<T> *>(
                from.at + i * (by_channel ? sizeof(Quad<T>) : from.pitch));
        UNROLLED (e, 4 * ENTRIES) {
            const int i = e % ENTRIES;
            const int channel = e / ENTRIES;
            entry[i].x[channel] =
                by_channel ? float(quads[e / 4].x[e % 4]) : float(quads[i].x[channel]);
        }
    }

    template <class T>
    DEVICE void store_quads(const Four &to) const {
        const bool by_channel = is_by_channel<T>(to);
        UNROLLED (i, ENTRIES) {
            Quad<T> quad;
            UNROLLED (k, 4)
                quad.x[k] = T(by_channel ? entry[(4 * i + k) % ENTRIES].x[(4 * i + k) / ENTRIES]
                                         : entry[i].x[k]);
            *reinterpret_cast<Quad<T> *>(to.at + i * (by_channel ? sizeof(Quad<T>) : to.pitch)) =
                quad;
        }
    }
};

// Gives a token's output, and shifts it into the history. An unused tap is skipped rather than
// zero, or it would carry a NaN further than the filter reaches.
template <int TAPS>
DEVICE Quad<float> convolve(const conv_call &c, const Table<TAPS> &filter, Quad<float> sum,
                            Table<TAPS - 1> &history, const Quad<float> &now) {
    UNROLLED (j, TAPS) {
        const Quad<float> input = j + 1 < TAPS ? history.entry[j] : now;
        UNROLLED (i, 4)
            if (j + c.width >= TAPS)
                sum.x[i] = fmaf(filter.entry[j].x[i], input.x[i], sum.x[i]);
        if (j)
            history.entry[j - 1] = input;
    }
    UNROLLED (i, 4)
        sum.x[i] = c.silu ? silu(sum.x[i]) : sum.x[i];
    return sum;
}

// X is the type of x.
template <class X, int TAPS, int BATCH>
__global__ void __launch_bounds__(THREADS)
    by_channel_kernel(const __grid_constant__ conv_call c, int slabs) {
    const int64_t id = block_index() / slabs;
    const Channels own(c, int(block_index() - id * slabs), !IS_LOOSE<X>);
    const Segment run = find_segment(c.sequences, c.split, id);
    int64_t left = run.tokens.end - run.tokens.begin;
    if (!run.exists || own.count <= 0 || left >= c.shortest_by_time)
        return;
    const int64_t row_in = pool_row(c.state_in, c.sequences.slots_in, run.sequence);
    const int64_t row_out = pool_row(c.state_out, c.sequences.slots_out, run.sequence);

    Four x = own.in_token(c.x, run.tokens.row, run.tokens.begin);
    Loaded<X> upcoming[BATCH];
    UNROLLED (t, BATCH)
        upcoming[t] = x.next(t < left).load<X>();
    Table<1> bias;
    Table<TAPS> filter;
    Table<TAPS - 1> history;
    const auto look_back = [&](int64_t from) {
        history.template load_rows<X>(own.in_token(c.x, run.tokens.row, from - (c.width - 1)),
                                      c.width - 1);
    };
    bias.load(own.in_table(c.bias, 0), 1);
    filter.load(own.in_table(c.weight, 0), c.width);
    if (run.first)
        history.load(own.in_table(c.state_in, 1, row_in), c.width - 1);
    else
        look_back(run.tokens.begin);

    Four out = own.in_token(c.out, run.tokens.row, run.tokens.begin);
#pragma unroll 1
    for (; left > 0; left -= BATCH) {
        const int tokens = int(least(left, 2 * BATCH));
        Loaded<X> batch[BATCH];
        UNROLLED (t, BATCH) {
            batch[t] = upcoming[t];
            upcoming[t] = x.next(BATCH + t < tokens).load<X>();
        }
        UNROLLED (t, BATCH) {
            if (t == tokens)
                break;
            const Quad<float> y = convolve(c, filter, bias.entry[0], history, widened(batch[t]));
            const Four to = out.next(true);
            c.out.dtype == LR_F32 ? to.store<Like<X, float>>(y) : to.store<X>(y);
        }
    }
    if (!run.first || row_out < 0)
        return;
    if (!run.last)
        look_back(sequence_span(c.sequences, run.sequence).end);
    history.store(own.in_table(c.state_out, 1, row_out), c.width - 1);
}

template <class X>
auto kernel_for(const conv_call &c, bool steps) {
    constexpr int BATCH = IS_LOOSE<X> ? RUN_BATCH / 2 : RUN_BATCH;
    if (c.width > USUAL_TAPS)
        return by_channel_kernel<X, MOST_TAPS, BATCH / 2>;
    return steps ? by_channel_kernel<X, USUAL_TAPS, 1> : by_channel_kernel<X, USUAL_TAPS, BATCH>;
}

} // namespace

cudaError_t launch_conv_by_channel(const conv_call *c, bool steps, cudaStream_t stream) {
    const bool quads = c->channels % 4 == 0 && has_quads(c->x, 2, c->x.dtype) &&
                       has_quads(c->out, 2, c->out.dtype);
    const int slabs = int(divide_up(c->channels, BLOCK_CHANNELS));
    return with_float_type(c->x.dtype, [&](auto type) {
        using T = decltype(type);
        return launch(quads ? kernel_for<T>(*c, steps) : kernel_for<Loose<T>>(*c, steps),
                      grid_of(c->split.ids * slabs), THREADS, 0, stream, *c, slabs);
    });
}
