// What the two passes of the causal convolution share. A program is built for x of type ACT, out of
// type OUT, and filters of TAPS taps. With PADDED it also takes narrower filters, which leave its
// oldest taps unused. In the by-channel kernels an item has SIDE channels: an aligned vec4, or one
// channel with any strides.
#include "backend_opencl/common/segments.cl"
#include "backend_opencl/ops/calls.h"
#include "backend_opencl/primitives/functions.cl"
#include "backend_opencl/primitives/vec4.cl"

#define LAG (TAPS - 1) // the earlier inputs that a sum needs
#define UNUSED_TAPS(c) (PADDED ? TAPS - (c).width : 0)

// A tensor [channels, entries] from some channel on: a filter, a state, or the inputs before a
// token.
typedef struct {
    global void *data;
    long at;
    long channel_step;
    long entry_step;
    int dtype; // if 0, it loads as zeros and is not stored
    int first; // earlier entries are padding, which loads as zeros and is not stored
} table;

// Puts padding before the entries of a filter or a state, so that they end where the built taps do.
INLINE table padded(table t, int unused_taps) {
    t.at -= unused_taps * t.entry_step;
    t.first = unused_taps;
    return t;
}

INLINE table parameter_table(global void *data, layout l, int channel) {
    const table t = {data, position(l, channel, 0, 0), l.strides[0], l.strides[1], l.dtype};
    return t;
}

INLINE table state_table(global void *data, layout pool, slot_list slots, layout slots_layout,
                         segment run, int channel) {
    const state_view s = in_pool(data, pool, slots, slots_layout, run.sequence, channel);
    const table t = {data, s.at, pool.strides[1], s.key_stride, s.dtype};
    return t;
}

// Returns the inputs before `token`, which is counted from the run's first.
INLINE table inputs_before(global void *x, layout l, segment run, long token, int channel) {
    const table t = {x, position(l, run.tokens.row, run.tokens.begin + token - LAG, channel),
                     l.strides[2], l.strides[1], ACT};
    return t;
}

// Returns one channel of a run's tokens.
INLINE row line_of(global void *data, layout l, segment run, int channel) {
    const row line = {data, position(l, run.tokens.row, run.tokens.begin, channel), l.strides[1],
                      l.dtype, INT_MAX};
    return line;
}

INLINE long entry_at(table t, int channel, int entry) {
    return t.at + channel * t.channel_step + entry * t.entry_step;
}

// One value for each of an item's channels.
typedef struct {
    float at[SIDE];
} cell;

// Every load is issued before the first conversion, which would otherwise wait for each load in
// turn.
INLINE void load_table(cell *to, table from, int entries, int channels) {
    uint bits[TAPS * SIDE];
    UNROLLED (e, TAPS * SIDE)
        bits[e] = 0;
    UNROLLED (e, TAPS * SIDE)
        if (from.dtype == F32 && e / SIDE >= from.first && e / SIDE < entries &&
            e % SIDE < channels)
            bits[e] = load_bits(from.data, F32, entry_at(from, e % SIDE, e / SIDE));
    UNROLLED (e, TAPS * SIDE)
        if (from.dtype > F32 && e / SIDE >= from.first && e / SIDE < entries && e % SIDE < channels)
            bits[e] = load_bits(from.data, F16, entry_at(from, e % SIDE, e / SIDE));
    UNROLLED (e, TAPS * SIDE)
        if (e / SIDE < entries)
            to[e / SIDE].at[e % SIDE] = bits_to_float(bits[e], from.dtype);
}

// Returns element i of adjacent elements that were loaded as whole words.
INLINE float element_of(const uint *words, int dtype, int i) {
    return bits_to_float(dtype == F32 ? words[i] : words[i / 2] >> i % 2 * 16 & 0xffff, dtype);
}

// A cell whose load may still be in flight. Nothing waits for it before `to_cell`.
typedef struct {
    uint words[SIDE];
} cell_bits;

INLINE cell_bits request_cell(const global void *data, int dtype, long at) {
    const global void *from = (const global char *)data + at * float_bytes(dtype);
    uint words[4] = {0};
    if (SIDE == 1) {
        words[0] = load_bits(data, dtype, at);
    } else if (dtype != F32) {
        const uint2 two = *(const global uint2 *)from;
        words[0] = two.x, words[1] = two.y;
    } else {
        const uint4 four = *(const global uint4 *)from;
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    }
    cell_bits bits;
    UNROLLED (i, SIDE)
        bits.words[i] = words[i];
    return bits;
}

INLINE cell to_cell(cell_bits bits, int dtype) {
    cell own;
    UNROLLED (i, SIDE)
        own.at[i] = element_of(bits.words, dtype, i);
    return own;
}

INLINE cell load_cell(const global void *data, int dtype, long at) {
    return to_cell(request_cell(data, dtype, at), dtype);
}

// An item's channels of a dense filter lie together, so they are read as vectors. Reading them an
// element at a time would cost a short run as much as its inputs do.
INLINE void load_filter(cell filter[TAPS], table from) {
    if (SIDE == 1 || PADDED || from.entry_step != 1 || from.channel_step != TAPS ||
        from.at % SIDE) {
        load_table(filter, from, TAPS, SIDE);
        return;
    }
    cell_bits bits[TAPS];
    if (from.dtype == F32) {
        UNROLLED (i, TAPS)
            bits[i] = request_cell(from.data, F32, from.at + i * SIDE);
    } else {
        UNROLLED (i, TAPS)
            bits[i] = request_cell(from.data, F16, from.at + i * SIDE);
    }
    UNROLLED (e, TAPS * SIDE)
        filter[e % TAPS].at[e / TAPS] = element_of(bits[e / SIDE].words, from.dtype, e % SIDE);
}

INLINE void store_cell(global void *data, int dtype, long at, cell own) {
    const row r = {data, at, 1, dtype, 4};
    vec4 four;
    UNROLLED (i, SIDE)
        four.at[i] = own.at[i];
    if (SIDE == 4)
        store_vec4(r, dtype, 0, four);
    else
        store_float(data, dtype, at, four.at[0]);
}
