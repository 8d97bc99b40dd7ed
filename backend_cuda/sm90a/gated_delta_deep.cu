// The gated delta rule's walk and summary on Hopper, for the most keys. Their state leaves
// registers for only one more set of sums, so the products take turns: the state is packed twice,
// and U waits where the values were. The other warpgroup's products fill the waits.
#define FRESH_LANES // nor are there registers for addresses

#include "backend_cuda/sm90a/gated_delta_steps.cuh"

namespace {

using Stage = WalkStage<Diagonals, TRANSPOSED, MAX_TILE_KEYS>;
constexpr int DEPTH = Stage::DEPTH;

template <class T, bool SUMMARISES>
struct InTurn : Forward<T, SUMMARISES, Stage> {
    using Base = Forward<T, SUMMARISES, Stage>;
    using Base::Base;
    using Base::OUTPUTS;
    using Base::subtract_recalled;
    using Base::u;

    template <class Outlet>
    DEVICE void step(Stage &stage, Sums (&state)[DEPTH], const Outlet &outlet) {
        const Diagonals &diagonals = stage.diagonals;
        UNROLLED (h, DEPTH) {
            Packed s = pack<T>(state[h]);
            start_product<T, TRANSPOSED>(u, s, stage.k.panel[h], h ? FROM_SUMS : FROM_ZERO);
            outlet.keep_state(h, s);
            await_product<0>(u);
        }
        Packed residual = outlet.load_values(stage);
        subtract_recalled(residual, Factors(diagonals.recall));
        start_product<T, TRANSPOSED>(u, residual, stage.solve, FROM_ZERO);
        await_product<0>(u);
        if (OUTPUTS) {
            outlet.keep_tokens(pack<T>(u));
            outlet.replace_values(stage, pack<T>(u));
            __syncwarp();
        }

        Packed carried = pack_scaled<T>(u, Factors(diagonals.carry));
        UNROLLED (h, DEPTH) {
            Packed s = pack<T>(state[h], -1); // or ptxas would keep the first packing
            if (OUTPUTS)
                start_product<T, TRANSPOSED>(u, s, stage.q.panel[h], h ? FROM_SUMS : FROM_ZERO);
            scale(state[h], diagonals.decay[0]);
            start_product<T, PLAIN>(state[h], carried, stage.k.panel[h]);
            if (OUTPUTS)
                await_product<1>(u);
        }
        if constexpr (OUTPUTS) {
            Packed solved = outlet.load_values(stage);
            scale(u, Factors(diagonals.query));
            scale(u, -1);
            start_product<T, TRANSPOSED>(u, solved, stage.p);
            await_product<0>(u);
            outlet.write(stage, u);
        }
        UNROLLED (h, DEPTH)
            await_product<0>(state[h]);
    }
};

} // namespace

cudaError_t launch_delta_deep_sm90a(const delta_call *call, bool summarises, cudaStream_t stream) {
    return with_narrow_type(call->q.dtype, [&](auto type) {
        using T = decltype(type);
        return summarises ? launch_walk<InTurn<T, true>>(*call, stream)
                          : launch_walk<InTurn<T, false>>(*call, stream);
    });
}
