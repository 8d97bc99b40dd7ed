// The backward state pass on Hopper, and its split reduction.
#include "backend_cuda/linear_attention/sm90a/backward_state.cuh"

cudaError_t launch_backward_reduce_sm90a(const attention_call *c, cudaStream_t stream) {
    return with_narrow_type(c->args.q.dtype, [&](auto type) {
        return launch_state_pass<Backward<decltype(type), DELTA_REDUCTION>>(*c, stream);
    });
}

cudaError_t launch_backward_state_pass_sm90a(const attention_call *c, cudaStream_t stream) {
    return with_narrow_type(c->args.q.dtype, [&](auto type) {
        using T = decltype(type);
        return c->delta_rule ? launch_state_pass<Backward<T, DELTA>>(*c, stream)
                             : launch_state_pass<Backward<T, SSD>>(*c, stream);
    });
}
