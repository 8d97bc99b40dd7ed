// The causal convolution's backward pass. It is bound by memory: x and dO are read once, except at
// the ends of each run, and dx is written once.
//
// Each sum is recomputed, and from it that sum's gradient g. An input's gradient is complete once
// the last sum that contains it is known, so a run continues LAG tokens into the next. Each run
// leaves a partial gradient of the filter.
#include "backend_opencl/ops/causal_conv.cl"

#define BACKWARD_PARAMETERS                                                                        \
    const conv_backward_call given, global void *x, global void *weight, global void *bias,        \
        global void *state_in, global void *d_out, global void *d_state_out, global void *d_x,     \
        global void *d_state_in, global float *workspace, long first_group

INLINE table own_state(global void *data, layout pool, segment run, int channel) {
    const table t = {data, position(pool, run.sequence, channel, 0), pool.strides[1],
                     pool.strides[2], pool.dtype};
    return t;
}

// Returns the tokens from the run's first to the sequence's end, capped at as many as can matter.
INLINE int tokens_left(conv_call c, const global void *workspace, segment run) {
    const span all = sequence_span(c.segments.sequences, workspace, run.sequence);
    return (int)min(all.begin + all.length - run.tokens.begin, run.tokens.length + LAG);
}

// Stores the gradient of the input that lies LAG tokens before token t of the run. That input may
// belong to the incoming state, and may also be part of the outgoing one.
INLINE void store_behind(conv_backward_call b, segment run, int left, int channel, int t,
                         float value, global void *d_state_out, global void *d_x,
                         global void *d_state_in) {
    const table after =
        padded(own_state(d_state_out, b.conv.state_out, run, channel), UNUSED_TAPS(b.conv));
    if (t - left >= after.first && after.dtype)
        value += load_float(d_state_out, after.dtype, entry_at(after, 0, t - left));
    table to = inputs_before(d_x, b.d_x, run, 0, channel);
    to.dtype = b.d_x.dtype;
    if (t < LAG)
        to = padded(own_state(d_state_in, b.d_state_in, run, channel), UNUSED_TAPS(b.conv));
    if (to.dtype && t >= to.first && (t >= LAG || run.first))
        store_float(to.data, to.dtype, entry_at(to, 0, t), value);
}

INLINE long part_at(conv_backward_call b, long id, int tap, int channel) {
    return b.filter_parts +
           (id * (TAPS + 1 - UNUSED_TAPS(b.conv)) + tap - UNUSED_TAPS(b.conv)) * b.conv.channels +
           channel;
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

// Takes one token, and returns the gradient of the input that lies LAG tokens back.
INLINE cell take_token(channels *own, bool silu, cell input, cell gradient, bool counts) {
    cell behind;
    UNROLLED (i, SIDE) {
        float sum = own->offset.at[i];
        own->x[LAG].at[i] = input.at[i];
        UNROLLED (j, TAPS)
            sum = fma(own->filter[j].at[i], own->x[j].at[i], sum);
        const float g = silu ? gradient.at[i] * silu_slope(sum) : gradient.at[i];
        own->g[LAG].at[i] = g;
        behind.at[i] = 0;
        UNROLLED (j, TAPS) {
            behind.at[i] = fma(own->filter[LAG - j].at[i], own->g[j].at[i], behind.at[i]);
            own->sums[j].at[i] = fma(counts ? g : 0.0f, own->x[j].at[i], own->sums[j].at[i]);
        }
        own->sums[TAPS].at[i] = fma(g, counts ? 1.0f : 0.0f, own->sums[TAPS].at[i]);
    }
    UNROLLED (j, LAG) {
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
    load_filter(own.filter,
                padded(parameter_table(weight, b.conv.weight, channel), UNUSED_TAPS(b.conv)));
    table before = inputs_before(x, b.conv.x, run, 0, channel);
    if (run.first)
        before = padded(own_state(state_in, b.conv.state_in, run, channel), UNUSED_TAPS(b.conv));
    before.dtype = run.exists ? before.dtype : 0;
    load_table(own.x, before, LAG, SIDE);

    const long from = position(b.conv.x, run.tokens.row, run.tokens.begin, channel);
    const long from_out = position(b.conv.out, run.tokens.row, run.tokens.begin, channel);
    const long to = position(b.d_x, run.tokens.row, run.tokens.begin - LAG, channel);
    for (int t = 0; run.exists && t < tokens + LAG;) {
        cell inputs[BATCH] = {{{0}}};
        cell gradients[BATCH] = {{{0}}};
        if (BATCH > 1 && t >= LAG && t + BATCH <= tokens) {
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
            if (e / SIDE >= UNUSED_TAPS(b.conv))
                workspace[part_at(b, id, e / SIDE, channel + e % SIDE)] =
                    own.sums[e / SIDE].at[e % SIDE];
}

// ---- By time: a work-group has one channel's run in local memory ----

#if SIDE == 1
#define IN_FLIGHT (SUB_GROUPS ? 1 : 4) // the tokens or vec4s that an item loads at once
// The cells before the run's first token, rounded up to keep that token aligned.
#define LEAD ((LAG + 3) / 4 * 4)
#define LINE_FLOATS (CONV_RUN_BY_TIME + 2 * LEAD + IN_FLIGHT * CONV_ITEMS)

INLINE bool is_aligned(row r) {
    return r.dtype && r.step == 1 && r.at % 4 == 0;
}

// Loads `tokens` of x and of dO into their lines, and then zeros up to `reach`.
INLINE void load_lines(local float *inputs, local float *g, row x, row d_out, int tokens,
                       int reach) {
    const int item = (int)get_local_id(0);
    const int in_vec4s = OUT && is_aligned(x) && is_aligned(d_out) ? tokens & ~3 : 0;
    for (int first = 4 * item; first < in_vec4s; first += 4 * IN_FLIGHT * CONV_ITEMS) {
        vec4 fours[IN_FLIGHT][2];
        UNROLLED (n, IN_FLIGHT) {
            const int t = min(first + 4 * n * CONV_ITEMS, in_vec4s - 4);
            fours[n][0] = load_vec4(x, ACT, t);
            fours[n][1] = load_vec4(d_out, OUT, t);
        }
        UNROLLED (n, IN_FLIGHT) {
            const int t = first + 4 * n * CONV_ITEMS;
            if (t < in_vec4s) {
                write_vec4(inputs + t, fours[n][0]);
                write_vec4(g + t, fours[n][1]);
            }
        }
    }
    for (int first = in_vec4s + item; first < reach; first += IN_FLIGHT * CONV_ITEMS) {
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

// Turns dO into g for the four tokens from t on. The first `counted` of them add to the filter's
// gradient.
INLINE void take_vec4(const local float *inputs, local float *g, int t, int counted,
                      const cell *filter, float offset, bool silu, float *sums) {
    float window[LEAD + 4];
    read_vec4s(window, LEAD + 4, inputs + t);
    vec4 own = read_vec4(g + LEAD + t);
    UNROLLED (k, 4) {
        const float *x = window + LEAD - LAG + k;
        float sum = offset;
        UNROLLED (j, TAPS)
            sum = fma(filter[j].at[0], x[j], sum);
        own.at[k] *= silu ? silu_slope(sum) : 1.0f;
        UNROLLED (j, TAPS + 1)
            sums[j] = fma(k < counted ? own.at[k] : 0.0f, j < TAPS ? x[j] : 1.0f, sums[j]);
    }
    write_vec4(g + LEAD + t, own);
}

// Stores the gradients of as many of the run's first inputs as fill whole vec4s, and returns their
// number.
INLINE int store_vec4s(row d_x, int tokens, const local float *g, const cell *filter) {
    const int in_vec4s = d_x.dtype == ACT && is_aligned(d_x) ? tokens & ~3 : 0;
    for (int t = 4 * (int)get_local_id(0); t < in_vec4s; t += 4 * CONV_ITEMS) {
        float window[LEAD + 4];
        read_vec4s(window, LEAD + 4, g + t);
        vec4 four = {{0}};
        UNROLLED (k, 4)
            UNROLLED (j, TAPS)
                four.at[k] = fma(filter[LAG - j].at[0], window[k + j], four.at[k]);
        store_vec4(d_x, ACT, t, four);
    }
    return in_vec4s;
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
    const int reach = run.exists ? tokens + LAG : 0;
    const int left = min(tokens_left(b.conv, workspace, run), reach);

    load_lines(inputs + LEAD, g + LEAD, line_of(x, b.conv.x, run, channel),
               line_of(d_out, b.conv.out, run, channel), left, reach + 3 & ~3);
    table before = inputs_before(x, b.conv.x, run, 0, channel);
    if (run.first)
        before = padded(own_state(state_in, b.conv.state_in, run, channel), UNUSED_TAPS(b.conv));
    if (item < LEAD) {
        const int entry = item - (LEAD - LAG);
        inputs[item] = before.dtype && run.exists && entry >= before.first
                           ? load_float(before.data, before.dtype, entry_at(before, 0, entry))
                           : 0.0f;
        g[item] = 0;
    }
    cell offset;
    cell filter[TAPS];
    load_table(&offset, parameter_table(bias, b.conv.bias, channel), 1, 1);
    load_table(filter, padded(parameter_table(weight, b.conv.weight, channel), UNUSED_TAPS(b.conv)),
               TAPS, 1);
    local_barrier();

    float sums[TAPS + 1] = {0};
    for (int t = 4 * item; t < reach; t += 4 * CONV_ITEMS)
        take_vec4(inputs, g, t, tokens - t, filter, offset.at[0], b.conv.silu, sums);
    local_barrier();

    UNROLLED (j, TAPS + 1)
        inputs[j * CONV_ITEMS + item] = sums[j];
    const row to = line_of(d_x, b.d_x, run, channel);
    const int stored = store_vec4s(to, max(left - LAG, 0), g + LEAD, filter);
    for (int other = item; other < reach - stored; other += CONV_ITEMS) {
        const int t = other < LAG ? other : other + stored;
        float behind = 0;
        UNROLLED (j, TAPS)
            behind = fma(filter[LAG - j].at[0], g[LEAD - LAG + t + j], behind);
        if (to.dtype == ACT && t >= LAG && t < left)
            store_float(d_x, ACT, to.at + (t - LAG) * to.step, behind);
        else
            store_behind(b, run, left, channel, t, behind, d_state_out, d_x, d_state_in);
    }
    local_barrier();

    // Add up the filter's gradient in two levels: first four items for each sum, and then one.
    float sum = 0;
    for (int i = item % 4; i < CONV_ITEMS && item / 4 <= TAPS; i += 4)
        sum += inputs[item / 4 * CONV_ITEMS + i];
    g[item] = sum;
    local_barrier();
    if (item >= UNUSED_TAPS(b.conv) && item <= TAPS && b.filter_parts >= 0)
        workspace[part_at(b, id, item, channel)] =
            g[4 * item] + g[4 * item + 1] + g[4 * item + 2] + g[4 * item + 3];
    local_barrier();
}
#endif
