// The instances of the decode kernel for the keyed form.
#include "backend_cuda/linear_attention/decode_keyed.cuh"

#include "backend_cuda/linear_attention/decode.cuh"

cudaError_t launch_keyed_decode(const attention_call *c, const snapshot_call *snapshots,
                                cudaStream_t stream) {
    return with_float_type(c->args.q.dtype, [&](auto type) {
        using T = decltype(type);
        return c->delta_rule ? launch_rule<KeyedDeltaRule<T>>(*c, snapshots, stream)
                             : launch_rule<KeyedLinearRule<T>>(*c, snapshots, stream);
    });
}
