// The causal convolution, for a filter of TAPS, x of type ACT and out of type OUT. It is bound by
// memory: x is read once, but for the inputs before each run, and out is written once.
//
// One kernel has its items along the channels, and the other along time. Both add the taps to the
// bias oldest first, and so give the same bits. In both, the first run of a sequence reads and
// writes its state, so an update in place needs no order between work-groups.

#define CONV_KERNEL kernel __attribute__((reqd_work_group_size(CONV_ITEMS, 1, 1)))
#define CONV_PARAMETERS                                                                            \
    const conv_call c, global void *x, global void *weight, global void *bias, global void *out,   \
        global void *state_in, global void *state_out, const global void *slots_in,                \
        const global void *slots_out, const global void *workspace, long first_group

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

INLINE float activate(conv_call c, float sum) {
    return c.silu ? silu(sum) : sum;
}

// ---- By channel: an item owns SIDE channels over a run, with their last inputs in registers. Four
// make an aligned quad; one takes any strides. ----

#define BATCH (SUB_GROUPS ? 1 : 8) // tokens in flight; Intel's GPUs have other threads for that

INLINE cell load_cell(global void *x, long at) {
    const row r = {x, at, 1, ACT, 4};
    quad four;
    if (SIDE == 4)
        four = load_quad(r, ACT, 0);
    else
        four.at[0] = load_float(x, ACT, at);
    cell own;
    UNROLLED (i, SIDE)
        own.at[i] = four.at[i];
    return own;
}

// Writes a token's output, and shifts the window, whose last entry is that token.
INLINE void convolve(conv_call c, const cell filter[TAPS], cell offset, cell window[TAPS],
                     global void *out, long at) {
    quad y;
    UNROLLED (i, SIDE) {
        float sum = offset.at[i];
        UNROLLED (j, TAPS)
            sum = fma(filter[j].at[i], window[j].at[i], sum);
        y.at[i] = activate(c, sum);
    }
    UNROLLED (j, HISTORY)
        window[j] = window[j + 1];
    const row r = {out, at, 1, OUT, 4};
    if (SIDE == 4)
        store_quad(r, OUT, 0, y);
    else
        store_float(out, OUT, at, y.at[0]);
}

CONV_KERNEL void conv_by_channel(CONV_PARAMETERS) {
    const sequences_layout s = c.segments.sequences;
    long id = first_group + (long)get_group_id(0);
    const int slab = (int)take_digit(&id, (c.channels - 1) / (CONV_ITEMS * SIDE) + 1);
    const int channel = (slab * CONV_ITEMS + (int)get_local_id(0)) * SIDE;
    const segment run = find_segment(c.segments, workspace, id);
    const long tokens = run.tokens.length;
    if (!run.exists || channel >= c.channels || tokens >= c.shortest_by_time)
        return;

    cell offset;
    cell filter[TAPS];
    cell window[TAPS];
    load_table(&offset, parameter_table(bias, c.bias, channel), 1, SIDE);
    load_table(filter, parameter_table(weight, c.weight, channel), TAPS, SIDE);
    table before = inputs_before(x, c.x, run, 0, channel);
    if (run.first)
        before = state_table(state_in, c.state_in, slots_in, s.slots_in, run, channel);
    load_table(window, before, HISTORY, SIDE);

    long from = position(c.x, run.tokens.row, run.tokens.begin, channel);
    long to = position(c.out, run.tokens.row, run.tokens.begin, channel);
    for (long left = tokens; left > 0;) {
        const int count = left >= BATCH ? BATCH : 1;
        cell batch[BATCH];
        batch[0] = load_cell(x, from);
        if (count == BATCH) {
            UNROLLED (t, BATCH - 1)
                batch[t + 1] = load_cell(x, from + (t + 1) * c.x.strides[1]);
        }
        UNROLLED (t, BATCH)
            if (t < count) {
                window[HISTORY] = batch[t];
                convolve(c, filter, offset, window, out, to + t * c.out.strides[1]);
            }
        from += count * c.x.strides[1];
        to += count * c.out.strides[1];
        left -= count;
    }

    const table after = state_table(state_out, c.state_out, slots_out, s.slots_out, run, channel);
    if (!run.first || !after.dtype)
        return;
    if (!run.last)
        load_table(
            window,
            inputs_before(x, c.x, run, sequence_span(s, workspace, run.sequence).length, channel),
            HISTORY, SIDE);
    UNROLLED (e, HISTORY * SIDE)
        store_float(state_out, after.dtype, entry_at(after, e % SIDE, e / SIDE),
                    window[e / SIDE].at[e % SIDE]);
}

// ---- By time: LANES items own one channel over a run. An item takes an aligned quad of tokens,
// and finds the quads before it in the cache. The few tokens at the ends take an item each. ----

#if SIDE == 1
#define BACK ((HISTORY + 3) / 4)                // quads
#define PASSES (SUB_GROUPS || BACK > 1 ? 1 : 4) // quads in flight

INLINE quad convolve_quad(conv_call c, const cell filter[TAPS], cell offset, row line, int t) {
    quad window[BACK + 1];
    UNROLLED (q, BACK + 1)
        window[q] = load_quad(line, ACT, t + 4 * (q - BACK));
    quad y;
    UNROLLED (i, 4) {
        float sum = offset.at[0];
        UNROLLED (j, TAPS) {
            const int e = 4 * BACK - HISTORY + i + j;
            sum = fma(filter[j].at[0], window[e / 4].at[e % 4], sum);
        }
        y.at[i] = activate(c, sum);
    }
    return y;
}

// `state` holds the tokens before the run, if that is its sequence's first.
INLINE float convolve_token(conv_call c, const cell filter[TAPS], cell offset, row line,
                            table state, bool first, int t) {
    float sum = offset.at[0];
    UNROLLED (j, TAPS) {
        float input = 0;
        if (t + j >= HISTORY || !first)
            input = load_float(line.data, ACT, line.at + t + j - HISTORY);
        else if (state.dtype)
            input = load_float(state.data, state.dtype, entry_at(state, 0, t + j));
        sum = fma(filter[j].at[0], input, sum);
    }
    return activate(c, sum);
}

CONV_KERNEL void conv_by_time(CONV_PARAMETERS) {
    enum { CHANNELS = CONV_ITEMS / LANES };
    const sequences_layout s = c.segments.sequences;
    long id = first_group + (long)get_group_id(0);
    const int wanted = (int)take_digit(&id, (c.channels - 1) / CHANNELS + 1) * CHANNELS +
                       (int)(get_local_id(0) / LANES);
    const int channel = min(wanted, c.channels - 1);
    const int lane = (int)(get_local_id(0) % LANES);
    const segment run = find_segment(c.segments, workspace, id);
    const long length = sequence_span(s, workspace, run.sequence).length;
    if (!run.exists || length < c.shortest_by_time)
        return;

    cell offset;
    cell filter[TAPS];
    load_table(&offset, parameter_table(bias, c.bias, channel), 1, 1);
    load_table(filter, parameter_table(weight, c.weight, channel), TAPS, 1);
    const int tokens = wanted == channel ? (int)run.tokens.length : 0;
    const row line = {x, position(c.x, run.tokens.row, run.tokens.begin, channel), 1, ACT, INT_MAX};
    const row to = {out, position(c.out, run.tokens.row, run.tokens.begin, channel),
                    c.out.strides[1], OUT, tokens};

    // Tokens [first, end) are whole quads, and so are the inputs before them.
    const int first = min((int)(-line.at & 3) + (run.first ? 4 * BACK : 0), tokens);
    const int end = first + ((tokens - first) & ~3);
    const bool aligned = to.step == 1 && !((to.at + first) & 3);
    for (int t = first + 4 * lane; t < end; t += PASSES * 4 * LANES) {
        quad y[PASSES];
        UNROLLED (pass, PASSES)
            y[pass] = convolve_quad(c, filter, offset, line, min(t + pass * 4 * LANES, end - 4));
        UNROLLED (pass, PASSES)
            if (t + pass * 4 * LANES < end && aligned)
                store_quad(to, OUT, t + pass * 4 * LANES, y[pass]);
            else if (t + pass * 4 * LANES < end)
                store_quad(to, 0, t + pass * 4 * LANES, y[pass]);
    }

    const table before = state_table(state_in, c.state_in, slots_in, s.slots_in, run, channel);
    for (int odd = lane; odd < first + tokens - end; odd += LANES) {
        const int t = odd < first ? odd : end + odd - first;
        store_float(out, OUT, to.at + t * to.step,
                    convolve_token(c, filter, offset, line, before, run.first, t));
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
    const table after = state_table(state_out, c.state_out, slots_out, s.slots_out, run, channel);
    if (run.first && tokens && after.dtype && lane < HISTORY) // the sequence is longer than that
        store_float(state_out, after.dtype, entry_at(after, 0, lane),
                    load_float(x, ACT, line.at + length - HISTORY + lane));
    meet();
}
#endif
