// The gated delta rule's walk and summary on Hopper, from the records that `prepare` has left.
#include "backend_cuda/sm90a/gated_delta_steps.cuh"

cudaError_t launch_delta_walk_sm90a(const delta_call *call, bool summarises, cudaStream_t stream) {
    return with_narrow_type(call->q.dtype, [&](auto type) {
        using T = decltype(type);
        return summarises ? launch_walk<Forward<T, true>>(*call, stream)
                          : launch_walk<Forward<T, false>>(*call, stream);
    });
}
