// The instances of the decode kernel for a decay without a key axis.
#include "backend_cuda/linear_attention/decode.cuh"

// Fewer tiles to a lane shorten a single step of ssd, as long as a warp still has whole sectors of
// each key's row. They set the order of the sums, so the choice may depend only on the state's
// size.
cudaError_t launch_decode(const attention_call *c, const snapshot_call *snapshots,
                          cudaStream_t stream) {
    return with_float_type(c->args.q.dtype, [&](auto type) {
        using T = decltype(type);
        if (c->delta_rule)
            return launch_rule<DeltaRule<T>>(*c, snapshots, stream);
        return c->key_dim <= 128 ? launch_rule<SsdRule<T, MOST_TILES / 2>>(*c, snapshots, stream)
                                 : launch_rule<SsdRule<T, MOST_TILES>>(*c, snapshots, stream);
    });
}
