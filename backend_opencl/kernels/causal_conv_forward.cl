// The causal convolution, forwards. It is bound by memory: x is read once, but for the inputs
// before each run, and out is written once.
//
// One kernel has its items along the channels, and the other along time. Both add the taps to the
// bias oldest first, and so give the same bits. In both, the first run of a sequence reads and
// writes its state, so an update in place needs no order between work-groups.

#define CONV_PARAMETERS                                                                            \
    const conv_call c, global void *x, global void *weight, global void *bias, global void *out,   \
        global void *state_in, global void *state_out, const global void *slots_in,                \
        const global void *slots_out, const global void *workspace, long first_group

INLINE float activate(conv_call c, float sum) {
    return c.silu ? silu(sum) : sum;
}

// ---- By channel: an item owns SIDE channels over a run, with their last inputs in registers. ----

#define BATCH (SUB_GROUPS ? 1 : 8) // tokens in flight; Intel's GPUs have other threads for that

// Takes `count` tokens, after the last inputs that `window` begins with.
INLINE void convolve(conv_call c, const cell filter[TAPS], cell offset,
                     cell window[HISTORY + BATCH], global void *x, long from, global void *out,
                     long to, int count) {
    UNROLLED (t, BATCH)
        if (t < count)
            window[HISTORY + t] = load_cell(x, ACT, from + t * c.x.strides[1]);
    UNROLLED (t, BATCH)
        if (t < count) {
            cell y;
            UNROLLED (i, SIDE) {
                float sum = offset.at[i];
                UNROLLED (j, TAPS)
                    sum = fma(filter[j].at[i], window[t + j].at[i], sum);
                y.at[i] = activate(c, sum);
            }
            store_cell(out, OUT, to + t * c.out.strides[1], y);
        }
    UNROLLED (j, HISTORY)
        window[j] = window[j + count];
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
    cell window[HISTORY + BATCH];
    load_table(&offset, parameter_table(bias, c.bias, channel), 1, SIDE);
    load_table(filter, parameter_table(weight, c.weight, channel), TAPS, SIDE);
    table before = inputs_before(x, c.x, run, 0, channel);
    if (run.first)
        before = state_table(state_in, c.state_in, slots_in, s.slots_in, run, channel);
    load_table(window, before, HISTORY, SIDE);

    long from = position(c.x, run.tokens.row, run.tokens.begin, channel);
    long to = position(c.out, run.tokens.row, run.tokens.begin, channel);
    long left = tokens;
    for (; BATCH > 1 && left >= BATCH; left -= BATCH) {
        convolve(c, filter, offset, window, x, from, out, to, BATCH);
        from += BATCH * c.x.strides[1];
        to += BATCH * c.out.strides[1];
    }
    for (; left > 0; left--) {
        convolve(c, filter, offset, window, x, from, out, to, 1);
        from += c.x.strides[1];
        to += c.out.strides[1];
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
#define BACK ((HISTORY + 3) / 4)                   // quads
#define PASSES (SUB_GROUPS ? 1 : BACK > 1 ? 2 : 4) // quads in flight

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
