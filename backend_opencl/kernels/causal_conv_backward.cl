// The causal convolution, backwards. It is bound by memory: x and dO are read once but for the ends
// of each run, and dx is written once.
//
// Each sum is found again, and from it that sum's gradient g. The gradient of an input is complete
// once the last sum that has it is found, so a run goes HISTORY tokens into the next. It leaves a
// partial gradient of the filter.

#define BACKWARD_PARAMETERS                                                                        \
    const conv_backward_call given, global void *x, global void *weight, global void *bias,        \
        global void *state_in, global void *d_out, global void *d_state_out, global void *d_x,     \
        global void *d_state_in, global float *workspace, long first_group

INLINE table own_state(global void *data, layout pool, segment run, int channel) {
    const table t = {data, position(pool, run.sequence, channel, 0), pool.strides[1],
                     pool.strides[2], (int)pool.dtype};
    return t;
}

// The sequence's tokens from the run's first, as far as that matters.
INLINE int tokens_left(conv_call c, const global void *workspace, segment run) {
    const span all = sequence_span(c.segments.sequences, workspace, run.sequence);
    return (int)min(all.begin + all.length - run.tokens.begin, run.tokens.length + HISTORY);
}

// Stores the gradient of the input HISTORY tokens before token t of the run. Either state may have
// it.
INLINE void store_behind(conv_backward_call b, segment run, int left, int channel, int t,
                         float value, global void *d_state_out, global void *d_x,
                         global void *d_state_in) {
    const table after = own_state(d_state_out, b.conv.state_out, run, channel);
    if (t >= left && after.dtype)
        value += load_float(d_state_out, after.dtype, entry_at(after, 0, t - left));
    table to = inputs_before(d_x, b.d_x, run, 0, channel);
    to.dtype = (int)b.d_x.dtype;
    if (t < HISTORY)
        to = own_state(d_state_in, b.d_state_in, run, channel);
    if (to.dtype && (t >= HISTORY || run.first))
        store_float(to.data, to.dtype, entry_at(to, 0, t), value);
}

INLINE long part_at(conv_backward_call b, long id, int tap, int channel) {
    return b.filter_parts + (id * (TAPS + 1) + tap) * b.conv.channels + channel;
}

// ---- By channel: an item owns SIDE channels over a run ----

#define BATCH (SIDE == 1 ? 1 : 4) // tokens in flight

typedef struct {
    cell filter[TAPS];
    cell offset;
    cell x[TAPS]; // the last inputs, oldest first
    cell g[TAPS];
    cell sums[TAPS + 1]; // the gradients of the taps, then that of the bias
} channels;

// Returns the gradient of the input HISTORY tokens back.
INLINE cell take_token(channels *own, bool silu, cell input, cell gradient, bool counts) {
    cell behind;
    UNROLLED (i, SIDE) {
        float sum = own->offset.at[i];
        own->x[HISTORY].at[i] = input.at[i];
        UNROLLED (j, TAPS)
            sum = fma(own->filter[j].at[i], own->x[j].at[i], sum);
        const float g = silu ? gradient.at[i] * silu_slope(sum) : gradient.at[i];
        own->g[HISTORY].at[i] = g;
        behind.at[i] = 0;
        UNROLLED (j, TAPS) {
            behind.at[i] = fma(own->filter[HISTORY - j].at[i], own->g[j].at[i], behind.at[i]);
            own->sums[j].at[i] = fma(counts ? g : 0.0f, own->x[j].at[i], own->sums[j].at[i]);
        }
        own->sums[TAPS].at[i] = fma(g, counts ? 1.0f : 0.0f, own->sums[TAPS].at[i]);
    }
    UNROLLED (j, HISTORY) {
        own->x[j] = own->x[j + 1];
        own->g[j] = own->g[j + 1];
    }
    return behind;
}

ROOMY_KERNEL(CONV_ITEMS) void conv_backward_by_channel(BACKWARD_PARAMETERS) {
    UNIFORM(conv_backward_call, b, given);
    long id = first_group + (long)get_group_id(0);
    const int slab = (int)take_digit(&id, (b.conv.channels - 1) / (CONV_ITEMS * SIDE) + 1);
    const int channel = (slab * CONV_ITEMS + (int)get_local_id(0)) * SIDE;
    if (channel >= b.conv.channels)
        return;
    const segment run = find_segment(b.conv.segments, workspace, id);
    const int tokens = (int)run.tokens.length;
    const int left = tokens_left(b.conv, workspace, run);
    channels own = {{{{0}}}};
    load_table(&own.offset, parameter_table(bias, b.conv.bias, channel), 1, SIDE);
    load_filter(own.filter, parameter_table(weight, b.conv.weight, channel));
    table before = inputs_before(x, b.conv.x, run, 0, channel);
    if (run.first)
        before = own_state(state_in, b.conv.state_in, run, channel);
    before.dtype = run.exists ? before.dtype : 0;
    load_table(own.x, before, HISTORY, SIDE);

    const long from = position(b.conv.x, run.tokens.row, run.tokens.begin, channel);
    const long from_out = position(b.conv.out, run.tokens.row, run.tokens.begin, channel);
    const long to = position(b.d_x, run.tokens.row, run.tokens.begin - HISTORY, channel);
    for (int t = 0; run.exists && t < tokens + HISTORY;) {
        cell inputs[BATCH] = {{{0}}};
        cell gradients[BATCH] = {{{0}}};
        if (BATCH > 1 && t >= HISTORY && t + BATCH <= tokens) {
            UNROLLED (n, BATCH) {
                inputs[n] = load_cell(x, ACT, from + (t + n) * b.conv.x.strides[1]);
                gradients[n] = load_cell(d_out, OUT, from_out + (t + n) * b.conv.out.strides[1]);
            }
            UNROLLED (n, BATCH) {
                const cell behind = take_token(&own, b.conv.silu, inputs[n], gradients[n], true);
                if (b.d_x.dtype)
                    store_cell(d_x, ACT, to + (t + n) * b.d_x.strides[1], behind);
            }
            t += BATCH;
            continue;
        }
        if (t < left)
            inputs[0] = load_cell(x, ACT, from + t * b.conv.x.strides[1]);
        if (t < left && OUT)
            gradients[0] = load_cell(d_out, OUT, from_out + t * b.conv.out.strides[1]);
        const cell behind = take_token(&own, b.conv.silu, inputs[0], gradients[0], t < tokens);
        UNROLLED (i, SIDE)
            store_behind(b, run, left, channel + i, t, behind.at[i], d_state_out, d_x, d_state_in);
        t++;
    }
    if (b.filter_parts >= 0)
        UNROLLED (e, (TAPS + 1) * SIDE)
            workspace[part_at(b, id, e / SIDE, channel + e % SIDE)] =
                own.sums[e / SIDE].at[e % SIDE];
}

// ---- By time: a work-group has one channel's run in local memory ----

#if SIDE == 1
#define IN_FLIGHT (SUB_GROUPS ? 1 : 4) // tokens or quads of an item
#define LEAD ((HISTORY + 3) / 4 * 4)   // cells before the run's first token, which keep it aligned
#define LINE_FLOATS (CONV_RUN_BY_TIME + 2 * LEAD + IN_FLIGHT * CONV_ITEMS)

INLINE bool is_aligned(row r) {
    return r.dtype && r.step == 1 && r.at % 4 == 0;
}

// Brings `tokens` of x and of dO to their lines, and then zeros up to `reach`.
INLINE void load_lines(local float *inputs, local float *g, row x, row d_out, int tokens,
                       int reach) {
    const int item = (int)get_local_id(0);
    const int in_quads = OUT && is_aligned(x) && is_aligned(d_out) ? tokens & ~3 : 0;
    for (int first = 4 * item; first < in_quads; first += 4 * IN_FLIGHT * CONV_ITEMS) {
        quad fours[IN_FLIGHT][2];
        UNROLLED (n, IN_FLIGHT) {
            const int t = min(first + 4 * n * CONV_ITEMS, in_quads - 4);
            fours[n][0] = load_quad(x, ACT, t);
            fours[n][1] = load_quad(d_out, OUT, t);
        }
        UNROLLED (n, IN_FLIGHT) {
            const int t = first + 4 * n * CONV_ITEMS;
            if (t < in_quads) {
                write_quad(inputs + t, fours[n][0]);
                write_quad(g + t, fours[n][1]);
            }
        }
    }
    for (int first = in_quads + item; first < reach; first += IN_FLIGHT * CONV_ITEMS) {
        uint bits[IN_FLIGHT][2];
        UNROLLED (n, IN_FLIGHT) {
            const int t = first + n * CONV_ITEMS;
            bits[n][0] = t < tokens ? load_bits(x.data, ACT, x.at + t) : 0;
            bits[n][1] =
                t < tokens && OUT ? load_bits(d_out.data, OUT, d_out.at + t * d_out.step) : 0;
        }
        UNROLLED (n, IN_FLIGHT) {
            inputs[first + n * CONV_ITEMS] = bits_to_float(bits[n][0], ACT);
            g[first + n * CONV_ITEMS] = bits_to_float(bits[n][1], OUT);
        }
    }
}

// Turns dO into g for four tokens, from t on. The first `counted` of them add to the sums.
INLINE void take_quad(const local float *inputs, local float *g, int t, int counted,
                      const cell *filter, float offset, bool silu, float *sums) {
    float window[LEAD + 4];
    read_quads(window, LEAD + 4, inputs + t);
    quad own = read_quad(g + LEAD + t);
    UNROLLED (k, 4) {
        const float *x = window + LEAD - HISTORY + k;
        float sum = offset;
        UNROLLED (j, TAPS)
            sum = fma(filter[j].at[0], x[j], sum);
        own.at[k] *= silu ? silu_slope(sum) : 1.0f;
        UNROLLED (j, TAPS + 1)
            sums[j] = fma(k < counted ? own.at[k] : 0.0f, j < TAPS ? x[j] : 1.0f, sums[j]);
    }
    write_quad(g + LEAD + t, own);
}

// Stores the gradients of the run's first inputs, as many as are whole quads, and counts them.
INLINE int store_quads(row d_x, int tokens, const local float *g, const cell *filter) {
    const int in_quads = d_x.dtype == ACT && is_aligned(d_x) ? tokens & ~3 : 0;
    for (int t = 4 * (int)get_local_id(0); t < in_quads; t += 4 * CONV_ITEMS) {
        float window[LEAD + 4];
        read_quads(window, LEAD + 4, g + t);
        quad four = {{0}};
        UNROLLED (k, 4)
            UNROLLED (j, TAPS)
                four.at[k] = fma(filter[HISTORY - j].at[0], window[k + j], four.at[k]);
        store_quad(d_x, ACT, t, four);
    }
    return in_quads;
}

ROOMY_KERNEL(CONV_ITEMS) void conv_backward_by_time(BACKWARD_PARAMETERS) {
    local float inputs[LINE_FLOATS] ROWS;
    local float g[LINE_FLOATS] ROWS;
    UNIFORM(conv_backward_call, b, given);
    const int item = (int)get_local_id(0);
    long id = first_group + (long)get_group_id(0);
    const int channel = (int)take_digit(&id, b.conv.channels);
    const segment run = find_segment(b.conv.segments, workspace, id);
    const int tokens = (int)run.tokens.length;
    const int reach = run.exists ? tokens + HISTORY : 0;
    const int left = min(tokens_left(b.conv, workspace, run), reach);

    load_lines(inputs + LEAD, g + LEAD, line_of(x, b.conv.x, run, channel),
               line_of(d_out, b.conv.out, run, channel), left, reach + 3 & ~3);
    table before = inputs_before(x, b.conv.x, run, 0, channel);
    if (run.first)
        before = own_state(state_in, b.conv.state_in, run, channel);
    if (item < LEAD) {
        const int entry = item - (LEAD - HISTORY);
        inputs[item] = before.dtype && run.exists && entry >= 0
                           ? load_float(before.data, before.dtype, entry_at(before, 0, entry))
                           : 0.0f;
        g[item] = 0;
    }
    cell offset;
    cell filter[TAPS];
    load_table(&offset, parameter_table(bias, b.conv.bias, channel), 1, 1);
    load_table(filter, parameter_table(weight, b.conv.weight, channel), TAPS, 1);
    meet();

    float sums[TAPS + 1] = {0};
    for (int t = 4 * item; t < reach; t += 4 * CONV_ITEMS)
        take_quad(inputs, g, t, tokens - t, filter, offset.at[0], b.conv.silu, sums);
    meet();

    UNROLLED (j, TAPS + 1)
        inputs[j * CONV_ITEMS + item] = sums[j];
    const row to = line_of(d_x, b.d_x, run, channel);
    const int stored = store_quads(to, max(left - HISTORY, 0), g + LEAD, filter);
    for (int other = item; other < reach - stored; other += CONV_ITEMS) {
        const int t = other < HISTORY ? other : other + stored;
        float behind = 0;
        UNROLLED (j, TAPS)
            behind = fma(filter[HISTORY - j].at[0], g[LEAD - HISTORY + t + j], behind);
        if (to.dtype == ACT && t >= HISTORY && t < left)
            store_float(d_x, ACT, to.at + (t - HISTORY) * to.step, behind);
        else
            store_behind(b, run, left, channel, t, behind, d_state_out, d_x, d_state_in);
    }
    meet();

    // In two levels: four items to each sum, and then one.
    float sum = 0;
    for (int i = item % 4; i < CONV_ITEMS && item / 4 <= TAPS; i += 4)
        sum += inputs[item / 4 * CONV_ITEMS + i];
    g[item] = sum;
    meet();
    if (item <= TAPS && b.filter_parts >= 0)
        workspace[part_at(b, id, item, channel)] =
            g[4 * item] + g[4 * item + 1] + g[4 * item + 2] + g[4 * item + 3];
    meet();
}
#endif
