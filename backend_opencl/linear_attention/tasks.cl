// The task of a work-group in a decode kernel or a state pass: COLUMNS columns of one head of one
// sequence. COLUMNS is a build option.
#include "backend_opencl/common/sequences.cl"
#include "backend_opencl/linear_attention/gates.cl"
#include "core/families/invariance.h"

// The parameters of the decode kernel, and of every intra-chunk pass and state pass.
#define ATTENTION_PARAMETERS ATTENTION_OPERANDS, long first_group
#define ATTENTION_OPERANDS                                                                         \
    const attention_call c, const global void *q, const global void *k, const global void *v,      \
        global void *out, global void *state_in, global void *state_out, SLOT_PARAMETERS,          \
        global float *workspace, const global void *log_decay, const global void *beta,            \
        const global void *A, const global void *dt_bias, const global void *D,                    \
        const global void *z

typedef struct {
    long sequence;
    int head;
    int first_column;
    span tokens;
} task;

INLINE span span_in_pass(pass_layout c, const global void *workspace, long sequence) {
    span tokens = sequence_span(c.sequences, workspace, sequence);
    if (c.range == BEFORE_REMAINDER)
        tokens.length = invariant_chunked_tokens(tokens.length);
    return tokens;
}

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
    t.tokens = span_in_pass(c, workspace, t.sequence);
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

// Returns the position of one head of token i of a sequence.
INLINE long token_at(layout l, span tokens, long i, int head) {
    return position(l, tokens.row, tokens.begin + i, head);
}

// Loads the bits of a gate [batch, time, heads], or 0 if there is no such token or tensor.
INLINE uint gate_bits(const global void *gate, layout l, span tokens, long i, int head) {
    return l.dtype && i < tokens.length ? load_bits(gate, l.dtype, token_at(l, tokens, i, head))
                                        : 0;
}
