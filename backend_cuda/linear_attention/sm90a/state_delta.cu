// The delta rule's state pass and split reduction on Hopper, after a separate intra-chunk pass.
// With few heads, the limit is the serial chain of one consumer, at about 1 us a chunk.
#include "backend_cuda/linear_attention/sm90a/state_delta.cuh"

cudaError_t launch_delta_state_pass_sm90a(const delta_call *call, bool reduces,
                                          cudaStream_t stream) {
    return with_instance(*call, [&](auto type, auto keys) {
        using T = decltype(type);
        using Stage = PassStage<Diagonals, TRANSPOSED, keys>;
        if constexpr (keys == MAX_TILE_KEYS)
            return launch_delta_deep_sm90a(call, reduces, stream);
        else
            return reduces ? launch_state_pass<Forward<T, true, Stage>>(*call, stream)
                           : launch_state_pass<Forward<T, false, Stage>>(*call, stream);
    });
}
