// Both passes of the token shift. A program is built for rows of aligned vec4s, with type ACT in x
// and its gradient, and OUT in out or its gradient. With both 0 it takes any types and strides.
//
// A work-group takes SHIFT_HEADS heads in turn over SHIFT_TOKENS tokens, with a sub-group for each
// token. A token's neighbours therefore come from the cache, and each tensor is read or written
// once. The first sub-group of a sequence both reads and writes its state, so an update in place
// needs no order between work-groups.
#include "backend_opencl/common/segments.cl"
#include "backend_opencl/ops/calls.h"
#include "backend_opencl/primitives/vec4.cl"

#define SHIFT_PARAMETERS                                                                           \
    const shift_call c, global void *x, const global void *prev_weight,                            \
        const global void *curr_weight, global void *state_in, global void *out,                   \
        global void *state_out, global void *d_x, global void *d_prev_weight,                      \
        global void *d_curr_weight, global void *d_state_in, SLOT_PARAMETERS,                      \
        const global void *workspace, long first_group

#define SHIFT_ARGUMENTS(call)                                                                      \
    call, x, prev_weight, curr_weight, state_in, out, state_out, d_x, d_prev_weight,               \
        d_curr_weight, d_state_in, slots_in, slots_out, faults, workspace, first_group

#define GROUP_ITEMS (SHIFT_TOKENS * LANES)
#define PARTS_PITCH (GROUP_ITEMS + 1) // spreads the rows over the banks
#define VEC4S (ACT ? 2 : 1)           // that a lane has in flight from each row
#define COLUMN(first, i) ((first) + (i) * 4 * LANES)
#define EACH_STEP(first, width)                                                                    \
    for (int first = 4 * LANE; first < (width); first += 4 * LANES * VEC4S)

// Returns a p + b q.
INLINE vec4 mix_vec4s(float a, vec4 p, float b, vec4 q) {
    UNROLLED (i, 4)
        p.at[i] = fma(a, p.at[i], b * q.at[i]);
    return p;
}

INLINE float add_dot(float sum, vec4 p, vec4 q) {
    UNROLLED (i, 4)
        sum = fma(p.at[i], q.at[i], sum);
    return sum;
}

typedef struct {
    segment segment;
    int head;
    long token; // this sub-group's, in the batch row
    bool exists;
    bool opens; // the sub-group is its sequence's first, even if that is empty
    bool closes;
} task;

INLINE task find_task(shift_call c, const global void *workspace, long first_group) {
    long id = first_group + (long)get_group_id(0);
    task t;
    t.head = (int)take_digit(&id, (c.heads + SHIFT_HEADS - 1) / SHIFT_HEADS) * SHIFT_HEADS;
    t.segment = find_segment(c.segments, workspace, id);
    t.token = t.segment.tokens.begin + SUB_GROUP_ID;
    t.exists = t.segment.exists && SUB_GROUP_ID < t.segment.tokens.length;
    t.opens = t.segment.exists && t.segment.first && SUB_GROUP_ID == 0;
    t.closes = t.segment.last && SUB_GROUP_ID + 1 == t.segment.tokens.length;
    return t;
}

INLINE row token_row(global void *data, layout l, shift_call c, task t, long token, bool exists) {
    const row r = {data, position(l, t.segment.tokens.row, token, t.head), l.strides[3], l.dtype,
                   exists && l.dtype ? c.head_dim : 0};
    return r;
}

INLINE row state_row(global void *data, layout pool, slot_list slots, layout slots_layout,
                     shift_call c, task t) {
    const state_view view = in_pool(data, pool, slots, slots_layout, t.segment.sequence, t.head);
    const row r = {data, view.at, view.key_stride, view.dtype, view.dtype ? c.head_dim : 0};
    return r;
}

INLINE float load_weight(const global void *data, layout l, task t, long token, bool exists) {
    return exists ? load_float(data, l.dtype, position(l, t.segment.tokens.row, token, t.head))
                  : 0.0f;
}

INLINE void store_weight(global void *data, layout l, task t, float value) {
    if (l.dtype)
        store_float(data, l.dtype, position(l, t.segment.tokens.row, t.token, t.head), value);
}

// Takes the first token of a sequence, and reads and writes its states.
INLINE void open_sequence(shift_call c, task t, row now, row to, row before, row last, row after,
                          float curr, float prev) {
    for (int column = 4 * LANE; column < c.head_dim; column += 4 * LANES) {
        const vec4 state = load_vec4(before, 0, column);
        store_vec4(to, OUT, column, mix_vec4s(curr, load_vec4(now, ACT, column), prev, state));
        if (t.exists)
            store_vec4(after, 0, column, load_vec4(last, ACT, column));
        else
            store_vec4(after, 0, column, state);
    }
}

INLINE void forward_head(task t, SHIFT_PARAMETERS) {
    const sequences_layout s = c.segments.sequences;
    const row now = token_row(x, c.x, c, t, t.token, t.exists);
    const row before = token_row(x, c.x, c, t, t.token - 1, t.exists);
    const row to = token_row(out, c.out, c, t, t.token, t.exists);
    const float curr = load_weight(curr_weight, c.curr_weight, t, t.token, t.exists);
    const float prev = load_weight(prev_weight, c.prev_weight, t, t.token, t.exists);
    EACH_STEP(first, t.opens ? 0 : now.width) {
        vec4 mixed[VEC4S];
        UNROLLED (i, VEC4S)
            mixed[i] = mix_vec4s(curr, load_vec4(now, ACT, COLUMN(first, i)), prev,
                                 load_vec4(before, ACT, COLUMN(first, i)));
        UNROLLED (i, VEC4S)
            store_vec4(to, OUT, COLUMN(first, i), mixed[i]);
    }
    if (t.opens) {
        const long last = t.token + sequence_span(s, workspace, t.segment.sequence).length - 1;
        open_sequence(c, t, now, to, state_row(state_in, c.state_in, SLOTS_IN, s.slots_in, c, t),
                      token_row(x, c.x, c, t, last, t.exists),
                      state_row(state_out, c.state_out, SLOTS_OUT, s.slots_out, c, t), curr, prev);
    }
}

// Leaves this item's parts of the gradients of the two weights.
INLINE void backward_head(task t, local float (*parts)[PARTS_PITCH], SHIFT_PARAMETERS) {
    const sequences_layout s = c.segments.sequences;
    const row now = token_row(x, c.x, c, t, t.token, t.exists);
    const row before = token_row(x, c.x, c, t, t.token - 1, t.exists && !t.opens);
    const row d_now = token_row(out, c.out, c, t, t.token, t.exists);
    const row d_next = token_row(out, c.out, c, t, t.token + 1, t.exists && !t.closes);
    const row to = token_row(d_x, c.d_x, c, t, t.token, t.exists);
    const float curr = load_weight(curr_weight, c.curr_weight, t, t.token, t.exists);
    const float next =
        load_weight(prev_weight, c.prev_weight, t, t.token + 1, t.exists && !t.closes);

    float d_curr = 0;
    float d_prev = 0;
    EACH_STEP(first, now.width) {
        vec4 mixed[VEC4S];
        UNROLLED (i, VEC4S) {
            const vec4 d_out = load_vec4(d_now, OUT, COLUMN(first, i));
            mixed[i] = mix_vec4s(curr, d_out, next, load_vec4(d_next, OUT, COLUMN(first, i)));
            d_curr = add_dot(d_curr, d_out, load_vec4(now, ACT, COLUMN(first, i)));
            d_prev = add_dot(d_prev, d_out, load_vec4(before, ACT, COLUMN(first, i)));
        }
        UNROLLED (i, VEC4S)
            if (!t.closes)
                store_vec4(to, ACT, COLUMN(first, i), mixed[i]);
    }

    // The ends of a sequence involve its states, which may have any type.
    for (int column = 4 * LANE; (t.opens || (t.exists && t.closes)) && column < c.head_dim;
         column += 4 * LANES) {
        const vec4 zero = {{0, 0, 0, 0}};
        const vec4 d_out = load_vec4(d_now, OUT, column);
        const vec4 d_state =
            load_vec4(state_row(state_out, c.state_out, SLOTS_OUT, s.slots_out, c, t), 0, column);
        if (t.closes)
            store_vec4(to, ACT, column, mix_vec4s(curr, d_out, 1, d_state));
        if (!t.opens)
            continue;
        const float prev = load_weight(prev_weight, c.prev_weight, t, t.token, t.exists);
        vec4 d_before = d_state;
        if (t.exists)
            d_before = mix_vec4s(prev, d_out, 0, zero);
        store_vec4(state_row(d_state_in, c.d_state_in, SLOTS_IN, s.slots_in, c, t), 0, column,
                   d_before);
        d_prev = add_dot(
            d_prev, d_out,
            load_vec4(state_row(state_in, c.state_in, SLOTS_IN, s.slots_in, c, t), 0, column));
    }

    parts[0][ITEM] = d_curr;
    parts[1][ITEM] = d_prev;
}

SUB_GROUP_KERNEL(GROUP_ITEMS) void shift_forward(SHIFT_PARAMETERS) {
    task t = find_task(c, workspace, first_group);
    for (const int end = min(t.head + SHIFT_HEADS, c.heads); t.head < end; t.head++)
        forward_head(t, SHIFT_ARGUMENTS(c));
}

SUB_GROUP_KERNEL(GROUP_ITEMS) void shift_backward(SHIFT_PARAMETERS) {
    local float parts[SHIFT_HEADS * 2][PARTS_PITCH] ROWS;
    UNIFORM(shift_call, call, c);
    task t = find_task(c, workspace, first_group);
    const int first = t.head;
    const int heads = min(c.heads - first, SHIFT_HEADS);
    for (; t.head < first + heads; t.head++) {
        backward_head(t, parts + 2 * (t.head - first), SHIFT_ARGUMENTS(call));
        if (SUB_GROUPS) // or Intel's compiler keeps every row's address in registers, and spills
            local_barrier();
    }
    local_barrier();

    // Each lane adds up its sub-group's parts for one weight of one head.
    t.head = first + (LANE >> 1);
    if (t.exists && LANE < 2 * heads) {
        float sum = 0;
        STEPPED (i, LANES)
            sum += parts[LANE][SUB_GROUP_ID * LANES + i];
        if (LANE & 1)
            store_weight(d_prev_weight, c.d_prev_weight, t, sum);
        else
            store_weight(d_curr_weight, c.d_curr_weight, t, sum);
    }
    local_barrier();
}
