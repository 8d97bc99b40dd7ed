// Where the forward pass loads a work tile's state from, and where it stores it.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_SEGMENT_STATES_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_SEGMENT_STATES_CUH

#include "backend_cuda/linear_attention/call.cuh"

DEVICE StateView in_pool(const attention_call &c, const WorkTile &work_tile, const view &pool,
                         const index_view &slots, int64_t sequence) {
    return state_view(pool, pool_row(pool, slots, sequence), work_tile.head, c.key_dim,
                      work_tile.first_column, c.value_dim);
}

// Returns the work tile's columns of a summary's N, or of the start state that is kept after N.
DEVICE StateView in_summary(const attention_call &c, const WorkTile &work_tile, int summary,
                            bool start) {
    const int before = start ? c.summary_columns : 0;
    return state_view(c.summaries, summary, work_tile.head, c.keys, before + work_tile.first_column,
                      before + c.summary_columns);
}

template <bool CHAINS = true>
DEVICE StateView start_state(const attention_call &c, const WorkTile &work_tile,
                             const scheduled_segment &segment) {
    return segment.first && segment.last
               ? pool_before<CHAINS>(c, segment, work_tile.head, work_tile.first_column)
               : in_summary(c, work_tile, segment.summary - !segment.first, segment.first);
}

template <bool CHAINS = true>
DEVICE StateView end_state(const attention_call &c, const WorkTile &work_tile,
                           const scheduled_segment &segment) {
    return segment.last ? pool_after<CHAINS>(c, segment, work_tile.head, work_tile.first_column)
                        : StateView{};
}

#endif
