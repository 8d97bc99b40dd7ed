// The causal convolution's forward pass. It is bound by memory: x is read once, except for the
// inputs before each run, and out is written once.
//
// One kernel has its items along the channels, and the other along time. Both add the taps to the
// bias oldest first, and so give the same bits. In both, the first run of a sequence reads and
// writes its state, so an update in place needs no order between work-groups.
#include "backend_opencl/ops/causal_conv.cl"

#define CONV_PARAMETERS                                                                            \
    const conv_call c, global void *x, global void *weight, global void *bias, global void *out,   \
        global void *state_in, global void *state_out, SLOT_PARAMETERS,                            \
        const global void *workspace, long first_group

#define IS_WIDE (TAPS > 4)

// An unused tap is skipped and not multiplied by zero, which would spread a NaN further than the
// filter reaches.
INLINE cell convolve(conv_call c, const cell filter[TAPS], cell offset, const cell window[TAPS]) {
    cell y;
    UNROLLED (i, SIDE) {
        float sum = offset.at[i];
        UNROLLED (j, TAPS)
            sum = j < UNUSED_TAPS(c) ? sum : fma(filter[j].at[i], window[j].at[i], sum);
        y.at[i] = c.silu ? silu(sum) : sum;
    }
    return y;
}

// ---- By channel: an item owns SIDE channels over a run, and keeps their last inputs in registers.
// A wide filter has enough arithmetic to hide the next batch's loads behind. ----

// The tokens in flight. Intel's GPUs hide latency behind other threads instead.
#define BATCH (SUB_GROUPS ? 1 : 16)

INLINE void request_batch(cell_bits bits[BATCH], conv_call c, global void *x, long from) {
    UNROLLED (t, BATCH)
        bits[t] = request_cell(x, ACT, from + t * c.x.strides[1]);
}

// Xe2's compiler would choose 32 lanes, and spill.
SUB_GROUP_KERNEL(CONV_ITEMS) void conv_by_channel(CONV_PARAMETERS) {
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
    cell window[LAG + BATCH];
    load_table(&offset, parameter_table(bias, c.bias, channel), 1, SIDE);
    load_filter(filter, padded(parameter_table(weight, c.weight, channel), UNUSED_TAPS(c)));
    table before = inputs_before(x, c.x, run, 0, channel);
    if (run.first)
        before = padded(state_table(state_in, c.state_in, SLOTS_IN, s.slots_in, run, channel),
                        UNUSED_TAPS(c));
    load_table(window, before, LAG, SIDE);

    long from = position(c.x, run.tokens.row, run.tokens.begin, channel);
    long to = position(c.out, run.tokens.row, run.tokens.begin, channel);
    long left = tokens;
    cell_bits next[BATCH];
    if (IS_WIDE && BATCH > 1 && left >= BATCH)
        request_batch(next, c, x, from);
    for (; BATCH > 1 && left >= BATCH; left -= BATCH) {
        if (!IS_WIDE)
            request_batch(next, c, x, from);
        from += BATCH * c.x.strides[1];
        UNROLLED (t, BATCH)
            window[LAG + t] = to_cell(next[t], ACT);
        if (IS_WIDE && left >= 2 * BATCH)
            request_batch(next, c, x, from);
        UNROLLED (t, BATCH) {
            store_cell(out, OUT, to, convolve(c, filter, offset, window + t));
            to += c.out.strides[1];
        }
        UNROLLED (j, LAG)
            window[j] = window[j + BATCH];
    }
    for (; left > 0; left--) {
        window[LAG] = load_cell(x, ACT, from);
        store_cell(out, OUT, to, convolve(c, filter, offset, window));
        from += c.x.strides[1];
        to += c.out.strides[1];
        UNROLLED (j, LAG)
            window[j] = window[j + 1];
    }

    const table after = padded(
        state_table(state_out, c.state_out, SLOTS_OUT, s.slots_out, run, channel), UNUSED_TAPS(c));
    if (!run.first || !after.dtype)
        return;
    if (!run.last)
        load_table(
            window,
            inputs_before(x, c.x, run, sequence_span(s, workspace, run.sequence).length, channel),
            LAG, SIDE);
    UNROLLED (e, LAG * SIDE)
        if (e / SIDE >= after.first)
            store_float(state_out, after.dtype, entry_at(after, e % SIDE, e / SIDE),
                        window[e / SIDE].at[e % SIDE]);
}

// ---- By time: LANES items own one channel over a run. An item takes an aligned piece of 16 bytes,
// and finds the pieces before it in the cache. The few tokens at the ends take one item each. ----

#if SIDE == 1
#define PIECE (ACT == F32 ? 4 : 8)                // tokens
#define BACK ((LAG + PIECE - 1) / PIECE)          // the earlier pieces that the filter reaches
#define PASSES (SUB_GROUPS ? 1 : IS_WIDE ? 2 : 4) // pieces in flight
#define STRIDE (LANES * PIECE)                    // the tokens between an item's pieces

// Starts loading the BACK pieces of x before `at`, and then the piece at `at`.
INLINE void request_pieces(uint words[4 * (BACK + 1)], const global void *x, long at) {
    const global uint4 *first = (const global uint4 *)x + (ulong)at / PIECE - BACK;
    UNROLLED (p, BACK + 1) {
        const uint4 four = first[p];
        words[4 * p] = four.x, words[4 * p + 1] = four.y;
        words[4 * p + 2] = four.z, words[4 * p + 3] = four.w;
    }
}

INLINE void store_piece(row to, bool aligned, int t, const cell y[PIECE]) {
    if (!aligned) {
        UNROLLED (i, PIECE)
            store_float(to.data, OUT, to.at + (t + i) * to.step, y[i].at[0]);
        return;
    }
    enum { EACH = OUT == F32 ? 1 : 2 }; // elements in a word
    uint words[PIECE / EACH] = {0};
    UNROLLED (i, PIECE)
        words[i / EACH] |= float_to_bits(y[i].at[0], OUT) << i % EACH * 16;
    UNROLLED (p, PIECE / EACH / 4)
        ((global uint4 *)to.data)[(ulong)(to.at + t) / (4 * EACH) + p] = vload4(p, words);
}

INLINE float entry_or_zero(table from, int entry) {
    return from.dtype && entry >= from.first
               ? load_float(from.data, from.dtype, entry_at(from, 0, entry))
               : 0.0f;
}

ROOMY_KERNEL(CONV_ITEMS) void conv_by_time(CONV_PARAMETERS) {
    enum { CHANNELS = CONV_ITEMS / LANES };
    local float shared[CHANNELS][5 * LANES] ROWS; // the taps, and up to 60 inputs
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

    const int tokens = wanted == channel ? (int)run.tokens.length : 0;
    const row line = line_of(x, c.x, run, channel);
    const row to = line_of(out, c.out, run, channel);

    // Tokens [first, end) are whole pieces, and so are the inputs before them.
    const int first = min((int)(-line.at & (PIECE - 1)) + (run.first ? PIECE * BACK : 0), tokens);
    const int end = first + (tokens - first) / PIECE * PIECE;
    const bool aligned = to.step == 1 && (to.at + first) % PIECE == 0;
    const int odd_tokens = tokens - (end - first);
    uint next[PASSES][4 * (BACK + 1)];
    if (first < end)
        UNROLLED (pass, PASSES)
            request_pieces(next[pass], x,
                           line.at + min(first + PIECE * (lane + pass * LANES), end - PIECE));

    // The lanes share out the loads of the filter, and of the inputs at both ends.
    local float *taps = shared[get_local_id(0) / LANES];
    local float *ends = taps + LANES;
    const table before = padded(
        state_table(state_in, c.state_in, SLOTS_IN, s.slots_in, run, channel), UNUSED_TAPS(c));
    cell offset;
    load_table(&offset, parameter_table(bias, c.bias, channel), 1, 1);
    taps[lane] = entry_or_zero(padded(parameter_table(weight, c.weight, channel), UNUSED_TAPS(c)),
                               min(lane, LAG));
    for (int e = lane; e < 2 * LAG + odd_tokens; e += LANES) {
        const int t = e < LAG + first ? e - LAG : e - 2 * LAG + end - first;
        ends[e] =
            run.first && t < 0 ? entry_or_zero(before, LAG + t) : load_float(x, ACT, line.at + t);
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    cell filter[TAPS];
    UNROLLED (j, TAPS)
        filter[j].at[0] = taps[j];

    for (int t = first + PIECE * lane; t < end; t += PASSES * STRIDE) {
        cell window[PASSES][LAG + PIECE];
        cell y[PASSES][PIECE];
        UNROLLED (pass, PASSES)
            UNROLLED (j, LAG + PIECE)
                window[pass][j].at[0] = element_of(next[pass], ACT, BACK * PIECE - LAG + j);
        if (t + PASSES * STRIDE < end)
            UNROLLED (pass, PASSES)
                request_pieces(next[pass], x,
                               line.at + min(t + (PASSES + pass) * STRIDE, end - PIECE));
        UNROLLED (pass, PASSES)
            UNROLLED (i, PIECE)
                y[pass][i] = convolve(c, filter, offset, window[pass] + i);
        UNROLLED (pass, PASSES)
            if (t + pass * STRIDE < end)
                store_piece(to, aligned, t + pass * STRIDE, y[pass]);
    }

    for (int odd = lane; odd < odd_tokens; odd += LANES) {
        cell window[TAPS];
        UNROLLED (j, TAPS)
            window[j].at[0] = ends[(odd < first ? odd : odd + LAG) + j];
        store_cell(out, OUT, to.at + (odd < first ? odd : odd + end - first) * to.step,
                   convolve(c, filter, offset, window));
    }
    const table after = padded(
        state_table(state_out, c.state_out, SLOTS_OUT, s.slots_out, run, channel), UNUSED_TAPS(c));
    // The sequence is longer than the state.
    if (run.first && tokens && after.dtype && lane >= after.first && lane < LAG)
        store_float(state_out, after.dtype, entry_at(after, 0, lane),
                    load_float(x, ACT, line.at + length - LAG + lane));
    local_barrier();
}
#endif
