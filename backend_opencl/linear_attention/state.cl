// How a work-group holds a state, in every decode kernel and state pass. A program is built for an
// activation type ACT, and for KEYS padded keys.
//
// A work-group of KEYS items owns STRIPS strips of one head of one sequence, each of LANES columns.
// Sub-group t holds keys 16 t to 16 t + 15 of them in registers, with one column of each strip to a
// lane. Item i loads key i of q and k.
#include "backend_opencl/linear_attention/state_tiles.cl"
#include "backend_opencl/linear_attention/tasks.cl"

#define SUB_GROUP_COUNT (KEYS / LANES)
#define STRIPS (COLUMNS / LANES)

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
    if (c.out.dtype && i < t.tokens.length && column < c.value_dim)
        store_float(out, c.out.dtype == F32 ? F32 : ACT,
                    token_at(c.out, t.tokens, i, t.head) + column, value);
}

// Returns silu(z), or 1 without that gate. Past the ends it repeats the last token or column.
INLINE float gate_factor(const global void *z, attention_call c, task t, long i, int column) {
    const long at = token_at(c.z, t.tokens, min(i, t.tokens.length - 1), t.head) +
                    min(column, c.pass.value_dim - 1);
    return c.z.dtype ? silu(load_float(z, ACT, at)) : 1.0f;
}
