// The gated delta rule's walk and summary on Hopper, from the records that `prepare` has left.
#include "backend_cuda/sm90a/gated_delta_steps.cuh"

cudaError_t launch_delta_walk_sm90a(const delta_call *call, bool summarises, cudaStream_t stream) {
    return with_instance(*call, [&](auto type, auto keys) {
        using T = decltype(type);
        using Stage = WalkStage<Diagonals, TRANSPOSED, keys>;
        if constexpr (keys == MAX_TILE_KEYS)
            return launch_delta_deep_sm90a(call, summarises, stream);
        else
            return summarises ? launch_walk<Forward<T, true, Stage>>(*call, stream)
                              : launch_walk<Forward<T, false, Stage>>(*call, stream);
    });
}
