// The gated delta rule's walk and summary on Hopper. ops/gated_delta_chunked.cuh has the equations,
// and ops/gated_delta_summarise.cu says what a summary is.
#include "backend_cuda/ops/gated_delta_chunked.cuh"
#include "backend_cuda/sm90a/walk.cuh"

namespace {

template <class T_, bool SUMMARISES_>
struct Forward {
    using T = T_;
    using Call = delta_call;
    using Diagonals = ::Diagonals;
    static constexpr bool BACKWARD = false;
    static constexpr bool SUMMARISES = SUMMARISES_;
    static constexpr int OUTPUTS = !SUMMARISES; // products that each wait leaves running

    Sums u; // K S, and then U
    Sums out;

    static DEVICE bool find(const Call &c, int shape, unsigned item, Errand &errand) {
        const schedule_counts &counts = counts_of(c.sequences, c.work);
        const unsigned slices =
            (SUMMARISES ? c.work.pacing.summary : c.work.pacing.walks[shape]).slices;
        const unsigned index = item / slices / c.heads;
        if (index >= (SUMMARISES ? counts.summaries : counts.segments))
            return false;
        const segment piece = segment_at(c.sequences, c.work, SUMMARISES, index);
        const Leg leg = Leg::of<CHUNK>(piece, int(item / slices % c.heads),
                                       int(item % slices) * groups_of(shape) * PANEL);
        if (!SUMMARISES) {
            errand.leg = leg;
            errand.from = walk_start(c, leg, piece);
            errand.to = walk_end(c, leg, piece);
        } else if (leg.first_column < summary_width(c, piece)) {
            errand.leg = leg;
            errand.from_identity = !piece.first;
            errand.from = in_pool(c, leg, c.state_in, c.sequences.slots_in, piece.sequence);
            errand.copy = piece.first ? in_summary(c, leg, piece.summary, true) : StateView{};
            errand.to = summary_end(c, leg, piece);
        }
        return true;
    }

    static DEVICE Route route(const Call &c) {
        return {SUMMARISES ? nullptr : &c.q, &c.k, &c.v, SUMMARISES ? nullptr : &c.out};
    }

    static DEVICE RecordParts parts(const Call &c, int64_t chunk, int head) {
        const Record &record = record_of(c, chunk, head);
        return {record.coefficients.t, record.p, &record.coefficients.diagonals};
    }

    // Everything is transposed. The products for the output are off the serial chain, and each is
    // placed where the chain has to wait for arithmetic.
    template <class Outlet>
    DEVICE void step(WalkStage<Diagonals> &stage, Sums (&state)[HALVES], const Outlet &outlet) {
        const Diagonals &diagonals = stage.diagonals;
        const history &kept = outlet.c.history;
        Panel &values = stage.values.half[outlet.strip / GROUP_WARPS];
        Packed s[HALVES];
        UNROLLED (h, HALVES) {
            s[h] = pack<T>(state[h]);
            outlet.keep(kept.states, HALVES * PANEL_BLOCKS, h * PANEL_BLOCKS, s[h]);
            start_product<T, TRANSPOSED>(u, s[h], stage.k.half[h], h ? FROM_SUMS : FROM_ZERO);
        }
        Packed residual = values.load_strip(outlet.strip % GROUP_WARPS);
        scale(state[0], diagonals.decay[0]);
        if (OUTPUTS)
            start_product<T, TRANSPOSED>(out, s[0], stage.q.half[0], FROM_ZERO);

        await_product<OUTPUTS>(u);
        UNROLLED (i, PANEL_BLOCKS)
            residual.block[i] = subtract<T>(residual.block[i], diagonals, i, u[i]);
        start_product<T, TRANSPOSED>(u, residual, stage.solve, FROM_ZERO);
        if (OUTPUTS)
            start_product<T, TRANSPOSED>(out, s[1], stage.q.half[1]);
        scale(state[1], diagonals.decay[0]);

        await_product<OUTPUTS>(u);
        Packed carried = pack_scaled<T>(u, diagonals.carry);
        start_product<T, PLAIN>(state[0], carried, stage.k.half[0]);
        if (OUTPUTS) {
            Packed solved = pack<T>(u);
            outlet.keep(kept.u, PANEL_BLOCKS, 0, solved);
            await_product<1>(out);
            scale(out, diagonals.query);
            start_product<T, TRANSPOSED>(out, solved, stage.p);
        }
        start_product<T, PLAIN>(state[1], carried, stage.k.half[1]);
        if constexpr (OUTPUTS) {
            await_product<1>(out);
            outlet.write(values, out);
        }
        await_product<0>(state[1]);
        pin(state[0]);
    }
};

template <bool SUMMARISES>
cudaError_t launch_forward(const delta_call &c, cudaStream_t stream) {
    return c.q.dtype == LR_F16 ? launch_walk<Forward<f16, SUMMARISES>>(c, stream)
                               : launch_walk<Forward<bf16, SUMMARISES>>(c, stream);
}

} // namespace

cudaError_t launch_delta_walk_sm90a(const delta_call *call, bool summarises, cudaStream_t stream) {
    return summarises ? launch_forward<true>(*call, stream) : launch_forward<false>(*call, stream);
}
