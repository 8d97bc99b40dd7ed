// How a work-group holds a state, in every decode kernel and state pass. A program is built for an
// activation type ACT, and for KEYS padded keys.
//
// A work-group of KEYS items owns STRIPS strips of one head of one sequence, each of LANES columns.
// Sub-group t holds keys 16 t to 16 t + 15 of them in registers, with one column of each strip to a
// lane. Item i loads key i of q and k.
#include "backend_opencl/linear_attention/gates.cl"
#include "backend_opencl/linear_attention/state_tiles.cl"

#define SUB_GROUP_COUNT (KEYS / LANES)
#define COLUMNS (STRIPS * LANES)

// The parameters of the decode kernel, and of every intra-chunk pass and state pass.
#define ATTENTION_PARAMETERS                                                                       \
    const attention_call c, const global void *q, const global void *k, const global void *v,      \
        global void *out, global void *state_in, global void *state_out, SLOT_PARAMETERS,          \
        global float *workspace, const global void *log_decay, const global void *beta,            \
        const global void *A, const global void *dt_bias, const global void *D,                    \
        const global void *z, long first_group

typedef struct {
    long sequence;
    int head;
    int first_column;
    span tokens;
} task;

// Returns a work-group's task, except for its tokens.
INLINE task task_of(pass_layout c, long group, int slices) {
    task t;
    t.first_column = (int)take_digit(&group, slices) * COLUMNS;
    t.head = (int)take_digit(&group, c.heads);
    t.sequence = c.sequences.first + group;
    return t;
}

INLINE task find_task(pass_layout c, const global void *workspace, long first_group) {
    task t = task_of(c, first_group + (long)get_group_id(0), (c.value_dim + COLUMNS - 1) / COLUMNS);
    t.tokens = sequence_span(c.sequences, workspace, t.sequence);
    return t;
}

INLINE state_view range_start(pass_layout c, task t, window_range work, global void *pool,
                              slot_list slots, global void *workspace) {
    state_view from = in_pool(pool, c.state_in, slots, c.sequences.slots_in, t.sequence, t.head);
    if (!work.opens)
        from = in_window_state(c.sequences, workspace, c.sequences.window - 1, t.head, c.key_dim,
                               c.value_dim);
    return from;
}

INLINE state_view range_end(pass_layout c, task t, window_range work, global void *pool,
                            slot_list slots, global void *workspace) {
    state_view to = in_pool(pool, c.state_out, slots, c.sequences.slots_out, t.sequence, t.head);
    if (!work.closes)
        to = in_window_state(c.sequences, workspace, c.sequences.window, t.head, c.key_dim,
                             c.value_dim);
    return to;
}

INLINE vec16 open_state(pass_layout c, task t, int strip, window_range work, global void *pool,
                        slot_list slots, global void *workspace, local float *scratch) {
    return load_state_tile(range_start(c, t, work, pool, slots, workspace), c.key_dim,
                           t.first_column + strip * LANES, c.value_dim, scratch);
}

INLINE void close_state(vec16 state, pass_layout c, task t, int strip, window_range work,
                        global void *pool, slot_list slots, global void *workspace,
                        local float *scratch) {
    store_state_tile(state, range_end(c, t, work, pool, slots, workspace), c.key_dim,
                     t.first_column + strip * LANES, c.value_dim, scratch);
}

// Returns the position of one head of token i of a sequence.
INLINE long token_at(layout l, span tokens, long i, int head) {
    return position(l, tokens.row, tokens.begin + i, head);
}

// Loads the bits of a gate [batch, time, heads], or 0 if there is no such token or tensor.
INLINE uint gate_bits(const global void *gate, layout l, span tokens, long i, int head) {
    return l.dtype && i < tokens.length
               ? load_bits(gate, (int)l.dtype, token_at(l, tokens, i, head))
               : 0;
}

// An item past key_dim loads the last key again, so that loads need no branch. This function drops
// that value.
INLINE float key_value(pass_layout c, uint bits) {
    return bits_to_float(ITEM < c.key_dim ? bits : 0, ACT);
}

INLINE float sum_over_sub_groups(const local float *parts, int pitch) {
    float sum = 0;
    STEPPED (part, SUB_GROUP_COUNT)
        sum += parts[part * pitch];
    return sum;
}

INLINE void store_output(global void *out, pass_layout c, task t, long i, int column, float value) {
    if (i < t.tokens.length && column < c.value_dim)
        store_float(out, c.out.dtype == F32 ? F32 : ACT,
                    token_at(c.out, t.tokens, i, t.head) + column, value);
}

// Returns silu(z), or 1 without that gate. Past the ends it repeats the last token or column.
INLINE float gate_factor(const global void *z, attention_call c, task t, long i, int column) {
    const long at = token_at(c.z, t.tokens, min(i, t.tokens.length - 1), t.head) +
                    min(column, c.pass.value_dim - 1);
    return c.z.dtype ? silu(load_float(z, ACT, at)) : 1.0f;
}
