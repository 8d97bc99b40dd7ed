// Loads and stores the state of a work tile, for the forward state passes in f32 FMAs.
#include "backend_opencl/linear_attention/chunks.cl"
#include "backend_opencl/linear_attention/split.cl"

INLINE vec16 open_work_tile(pass_layout c, work_tile own, int strip, global void *pool,
                            slot_list slots, global void *workspace, local float *scratch) {
    const int column = own.t.first_column + strip * LANES;
    vec16 state = load_state_tile(work_tile_start(c, own, pool, slots, workspace), c.key_dim,
                                  column, c.value_dim, scratch);
    UNROLLED (key, LANES)
        state.at[key] =
            starts_as_one(c, SUB_GROUP_ID * LANES + key, column + LANE) ? 1.0f : state.at[key];
    return state;
}

INLINE void close_work_tile(vec16 state, pass_layout c, work_tile own, int strip, global void *pool,
                            slot_list slots, global void *workspace, local float *scratch) {
    store_state_tile(state, work_tile_end(c, own, pool, slots, workspace), c.key_dim,
                     own.t.first_column + strip * LANES, stored_columns(c, own), scratch);
}
