// The gated delta rule's walk and summary on Hopper, for the most keys. Their products take turns,
// and the other warpgroup's fill the waits.
#define FRESH_LANES // the state leaves no registers for addresses

#include "backend_cuda/sm90a/gated_delta_steps.cuh"

cudaError_t launch_delta_deep_sm90a(const delta_call *call, bool summarises, cudaStream_t stream) {
    return with_narrow_type(call->q.dtype, [&](auto type) {
        using T = decltype(type);
        using Stage = WalkStage<Diagonals, TRANSPOSED, MAX_TILE_KEYS>;
        return summarises ? launch_walk<Forward<T, true, Stage>>(*call, stream)
                          : launch_walk<Forward<T, false, Stage>>(*call, stream);
    });
}
