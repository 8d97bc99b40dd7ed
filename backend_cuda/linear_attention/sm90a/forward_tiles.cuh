// The work tiles of a forward state pass on Hopper.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_SM90A_FORWARD_TILES_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_SM90A_FORWARD_TILES_CUH

#include "backend_cuda/linear_attention/segment_states.cuh"
#include "backend_cuda/linear_attention/sm90a/state_pass.cuh"

// The `find` of a Consumer.
template <bool CHAINS>
DEVICE bool find_forward_tile(const attention_call &c, int shape, unsigned item,
                              TileWithStates &current) {
    const unsigned slices = c.work.costs.state_pass[shape].slices;
    const unsigned index = item / slices / c.heads;
    if (!has_segment<CHAINS>(c.sequences, c.work, index))
        return false;
    const scheduled_segment segment = segment_at(c.sequences, c.work, false, index);
    const WorkTile work_tile = WorkTile::of<CHUNK>(segment, int(item / slices % c.heads),
                                                   int(item % slices) * groups_of(shape) * PANEL);
    current.work_tile = work_tile;
    current.from = start_state<CHAINS>(c, work_tile, segment);
    current.to = end_state<CHAINS>(c, work_tile, segment);
    return true;
}

#endif
