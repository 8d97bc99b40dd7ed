// The delta rule's state pass and split reduction on Hopper, for 129 to 256 keys. A consumer's
// GEMMs cannot overlap at this size, so the other consumer's fill the waits.
#define FRESH_LANES // the state leaves no registers for addresses

#include "backend_cuda/linear_attention/sm90a/state_delta.cuh"

namespace {

template <bool REDUCES>
cudaError_t launch_pass(const attention_call *c, cudaStream_t stream) {
    return with_narrow_type(c->args.q.dtype, [&](auto type) {
        using Stage = PassStage<Diagonals, TRANSPOSED, MAX_TILE_KEYS>;
        return launch_state_pass<Forward<decltype(type), REDUCES, Stage>>(*c, stream);
    });
}

} // namespace

cudaError_t launch_delta_reduce_256_sm90a(const attention_call *c, cudaStream_t stream) {
    return launch_pass<true>(c, stream);
}

cudaError_t launch_delta_state_pass_256_sm90a(const attention_call *c, cudaStream_t stream) {
    return launch_pass<false>(c, stream);
}
