// The delta rule's state pass and split reduction on Hopper, for 129 to 256 keys. A consumer's
// GEMMs cannot overlap at this size, so the other consumer's fill the waits.
#define FRESH_LANES // the state leaves no registers for addresses

#include "backend_cuda/linear_attention/sm90a/state_delta.cuh"

cudaError_t launch_delta_deep_sm90a(const delta_call *call, bool reduces, cudaStream_t stream) {
    return with_narrow_type(call->q.dtype, [&](auto type) {
        using T = decltype(type);
        using Stage = PassStage<Diagonals, TRANSPOSED, MAX_TILE_KEYS>;
        return reduces ? launch_state_pass<Forward<T, true, Stage>>(*call, stream)
                       : launch_state_pass<Forward<T, false, Stage>>(*call, stream);
    });
}
