// What the ops whose state is a matrix share. Built for an activation type ACT and padded keys
// KEYS.
//
// A work-group of KEYS items owns STRIPS strips of LANES columns of one head of one sequence. Team
// t holds keys 16 t to 16 t + 15 of them in registers, one column of each strip to a lane, and item
// i loads key i of q and k.

#define TEAMS (KEYS / LANES)
#define COLUMNS (STRIPS * LANES)

// The buffers that every kernel of these ops has, before its op's own.
#define WALK_BUFFERS                                                                               \
    const global void *q, const global void *k, const global void *v, global void *out,            \
        global void *state_in, global void *state_out, SLOT_PARAMETERS, global float *workspace

typedef struct {
    long sequence;
    int head;
    int first_column;
    span tokens;
} task;

// All but its tokens.
INLINE task task_of(walk_layout c, long group, int slices) {
    task t;
    t.first_column = (int)take_digit(&group, slices) * COLUMNS;
    t.head = (int)take_digit(&group, c.heads);
    t.sequence = c.sequences.first + group;
    return t;
}

INLINE task find_task(walk_layout c, const global void *workspace, long first_group) {
    task t = task_of(c, first_group + (long)get_group_id(0), (c.value_dim + COLUMNS - 1) / COLUMNS);
    t.tokens = sequence_span(c.sequences, workspace, t.sequence);
    return t;
}

INLINE state_view stint_start(walk_layout c, task t, stint work, global void *pool, slot_list slots,
                              global void *workspace) {
    state_view from = in_pool(pool, c.state_in, slots, c.sequences.slots_in, t.sequence, t.head);
    if (!work.opens)
        from = in_carry(c.sequences, workspace, c.sequences.window - 1, t.head, c.key_dim,
                        c.value_dim);
    return from;
}

INLINE state_view stint_end(walk_layout c, task t, stint work, global void *pool, slot_list slots,
                            global void *workspace) {
    state_view to = in_pool(pool, c.state_out, slots, c.sequences.slots_out, t.sequence, t.head);
    if (!work.closes)
        to = in_carry(c.sequences, workspace, c.sequences.window, t.head, c.key_dim, c.value_dim);
    return to;
}

INLINE sixteen open_state(walk_layout c, task t, int strip, stint work, global void *pool,
                          slot_list slots, global void *workspace, local float *scratch) {
    return load_square(stint_start(c, t, work, pool, slots, workspace), c.key_dim,
                       t.first_column + strip * LANES, c.value_dim, scratch);
}

INLINE void close_state(sixteen state, walk_layout c, task t, int strip, stint work,
                        global void *pool, slot_list slots, global void *workspace,
                        local float *scratch) {
    store_square(state, stint_end(c, t, work, pool, slots, workspace), c.key_dim,
                 t.first_column + strip * LANES, c.value_dim, scratch);
}

// Where token i of a sequence has one head.
INLINE long token_at(layout l, span tokens, long i, int head) {
    return position(l, tokens.row, tokens.begin + i, head);
}

// The bits of a gate [batch, time, heads]; 0 if there is no such token or tensor.
INLINE uint gate_bits(const global void *gate, layout l, span tokens, long i, int head) {
    return l.dtype && i < tokens.length
               ? load_bits(gate, (int)l.dtype, token_at(l, tokens, i, head))
               : 0;
}

// An item past key_dim loads the last key again, so that loads need no branch, and drops it here.
INLINE float key_value(walk_layout c, uint bits) {
    return bits_to_float(ITEM < c.key_dim ? bits : 0, ACT);
}

INLINE float sum_over_teams(const local float *parts, int pitch) {
    float sum = 0;
    STEPPED (team, TEAMS)
        sum += parts[team * pitch];
    return sum;
}

INLINE void store_output(global void *out, walk_layout c, task t, long i, int column, float value) {
    if (i < t.tokens.length && column < c.value_dim)
        store_float(out, c.out.dtype == F32 ? F32 : ACT,
                    token_at(c.out, t.tokens, i, t.head) + column, value);
}
