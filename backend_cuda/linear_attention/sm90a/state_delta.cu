// The delta rule's state pass and split reduction on Hopper, after a separate intra-chunk pass.
// With few heads, the limit is the serial chain of one consumer, at about 1 us a chunk.
#include "backend_cuda/linear_attention/sm90a/state_delta.cuh"

namespace {

template <bool REDUCES>
cudaError_t launch_pass(const attention_call *c, attention_launcher *for_most_keys,
                        cudaStream_t stream) {
    return with_instance(*c, [&](auto type, auto keys) {
        using Stage = PassStage<Diagonals, TRANSPOSED, keys>;
        if constexpr (keys == MAX_TILE_KEYS)
            return for_most_keys(c, stream);
        else
            return launch_state_pass<Forward<decltype(type), REDUCES, Stage>>(*c, stream);
    });
}

} // namespace

cudaError_t launch_delta_reduce_sm90a(const attention_call *c, cudaStream_t stream) {
    return launch_pass<true>(c, launch_delta_reduce_256_sm90a, stream);
}

cudaError_t launch_delta_state_pass_sm90a(const attention_call *c, cudaStream_t stream) {
    return launch_pass<false>(c, launch_delta_state_pass_256_sm90a, stream);
}
