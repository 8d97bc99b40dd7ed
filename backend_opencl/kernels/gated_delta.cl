// What the two forms of the gated delta rule share. Built for an activation type ACT and a padded
// key_dim KEYS.
//
// A work-group of KEYS items owns LANES value columns of one head of one sequence. Team t holds
// keys 16 t to 16 t + 15 of them in registers, one column to a lane, and item i loads key i of q
// and k.

#define TEAMS (KEYS / LANES)

#define DELTA_PARAMETERS                                                                           \
    const delta_call c, const global void *q, const global void *k, const global void *v,          \
        const global void *log_decay, const global void *beta, global void *out,                   \
        global void *state_in, global void *state_out, const global void *slots_in,                \
        const global void *slots_out, global float *workspace, long first_group

typedef struct {
    long sequence;
    int head;
    int first_column;
    span tokens;
} task;

INLINE task find_task(delta_call c, const global void *workspace, long first_group) {
    long group = first_group + (long)get_group_id(0);
    task t;
    t.first_column = (int)take_digit(&group, (c.value_dim + LANES - 1) / LANES) * LANES;
    t.head = (int)take_digit(&group, c.heads);
    t.sequence = c.sequences.first + group;
    t.tokens = sequence_span(c.sequences, workspace, t.sequence);
    return t;
}

INLINE sixteen open_state(delta_call c, task t, stint work, global void *pool,
                          const global void *slots, global void *workspace, local float *scratch) {
    state_view from = in_pool(pool, c.state_in, slots, c.sequences.slots_in, t.sequence, t.head);
    if (!work.opens)
        from = in_carry(c.sequences, workspace, c.sequences.window - 1, t.head, c.key_dim,
                        c.value_dim);
    return load_square(from, c.key_dim, t.first_column, c.value_dim, scratch);
}

INLINE void close_state(sixteen state, delta_call c, task t, stint work, global void *pool,
                        const global void *slots, global void *workspace, local float *scratch) {
    state_view to = in_pool(pool, c.state_out, slots, c.sequences.slots_out, t.sequence, t.head);
    if (!work.closes)
        to = in_carry(c.sequences, workspace, c.sequences.window, t.head, c.key_dim, c.value_dim);
    store_square(state, to, c.key_dim, t.first_column, c.value_dim, scratch);
}

// Where token i of a sequence has one head.
INLINE long token_at(layout l, span tokens, long i, int head) {
    return position(l, tokens.row, tokens.begin + i, head);
}

// The bits of log_decay or beta; 0 if there is no such token or tensor.
INLINE uint gate_bits(const global void *gate, layout l, span tokens, long i, int head) {
    return l.dtype && i < tokens.length
               ? load_bits(gate, (int)l.dtype, token_at(l, tokens, i, head))
               : 0;
}

INLINE float norm_factor(delta_call c, float squares) {
    return c.l2norm ? rsqrt(squares + 1e-6f) : 1.0f;
}

// An item past key_dim loads the last key again, so that loads need no branch, and drops it here.
INLINE float key_value(delta_call c, uint bits) {
    return bits_to_float(ITEM < c.key_dim ? bits : 0, ACT);
}
