// What the two passes of the causal convolution share. Built for a filter of TAPS, x of type ACT
// and out of type OUT. By channel, an item has SIDE channels: an aligned quad or pair, or one with
// any strides.

#define CONV_KERNEL kernel __attribute__((reqd_work_group_size(CONV_ITEMS, 1, 1)))

#define HISTORY (TAPS - 1)

// A tensor [channels, entries] from some channel on: a filter, a state, or the inputs before a
// token.
typedef struct {
    global void *data;
    long at;
    long channel_step;
    long entry_step;
    int dtype; // 0: it loads as zeros, and is not stored
    int unused;
} table;

INLINE table parameter_table(global void *data, layout l, int channel) {
    const table t = {data, position(l, channel, 0, 0), l.strides[0], l.strides[1], (int)l.dtype};
    return t;
}

INLINE table state_table(global void *data, layout pool, const global void *slots,
                         layout slots_layout, segment run, int channel) {
    const state_view s = in_pool(data, pool, slots, slots_layout, run.sequence, channel);
    const table t = {data, s.at, pool.strides[1], s.key_stride, s.dtype};
    return t;
}

// `token` is counted from the run's first.
INLINE table inputs_before(global void *x, layout l, segment run, long token, int channel) {
    const table t = {x, position(l, run.tokens.row, run.tokens.begin + token - HISTORY, channel),
                     l.strides[2], l.strides[1], ACT};
    return t;
}

INLINE long entry_at(table t, int channel, int entry) {
    return t.at + channel * t.channel_step + entry * t.entry_step;
}

// Of SIDE channels, or of the first.
typedef struct {
    float at[SIDE];
} cell;

// Every load comes before the first conversion, which would otherwise wait for each in turn.
INLINE void load_table(cell *to, table from, int entries, int channels) {
    uint bits[TAPS * SIDE];
    UNROLLED (e, TAPS * SIDE)
        bits[e] = 0;
    UNROLLED (e, TAPS * SIDE)
        if (from.dtype == F32 && e / SIDE < entries && e % SIDE < channels)
            bits[e] = load_bits(from.data, F32, entry_at(from, e % SIDE, e / SIDE));
    UNROLLED (e, TAPS * SIDE)
        if (from.dtype > F32 && e / SIDE < entries && e % SIDE < channels)
            bits[e] = load_bits(from.data, F16, entry_at(from, e % SIDE, e / SIDE));
    UNROLLED (e, TAPS * SIDE)
        if (e / SIDE < entries)
            to[e / SIDE].at[e % SIDE] = bits_to_float(bits[e], from.dtype);
}

INLINE cell load_cell(global void *data, int dtype, long at) {
    const row r = {data, at, 1, dtype, 4};
    quad four;
    if (SIDE == 4) {
        four = load_quad(r, dtype, 0);
    } else if (SIDE == 2 && dtype != F32) {
        const uint pair = *(const global uint *)((const global ushort *)data + at);
        four.at[0] = bits_to_float(pair & 0xffff, dtype);
        four.at[1] = bits_to_float(pair >> 16, dtype);
    } else {
        UNROLLED (i, SIDE)
            four.at[i] = load_float(data, dtype, at + i);
    }
    cell own;
    UNROLLED (i, SIDE)
        own.at[i] = four.at[i];
    return own;
}

INLINE void store_cell(global void *data, int dtype, long at, cell own) {
    const row r = {data, at, 1, dtype, 4};
    quad four;
    UNROLLED (i, SIDE)
        four.at[i] = own.at[i];
    if (SIDE == 4)
        store_quad(r, dtype, 0, four);
    else if (SIDE == 2 && dtype != F32)
        *(global uint *)((global ushort *)data + at) =
            float_to_bits(four.at[0], dtype) | float_to_bits(four.at[1], dtype) << 16;
    else
        UNROLLED (i, SIDE)
            store_float(data, dtype, at + i, four.at[i]);
}
