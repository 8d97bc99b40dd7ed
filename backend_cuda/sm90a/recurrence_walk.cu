// The gated delta rule's walk backwards on Hopper. ops/recurrence_chunked.cuh has the equations,
// and ops/recurrence_walk.cu says what it summarises.
#include "backend_cuda/ops/recurrence_chunked.cuh"
#include "backend_cuda/sm90a/walk.cuh"

namespace {

template <class T_, bool SUMMARISES_>
struct Backward {
    using T = T_;
    using Call = recurrence_call;
    using Diagonals = ::Diagonals;
    static constexpr bool BACKWARD = true;
    static constexpr bool SUMMARISES = SUMMARISES_;

    Sums w;

    static DEVICE bool find(const Call &c, int shape, unsigned item, Errand &errand) {
        const int columns = groups_of(shape) * PANEL;
        const int width = c.summary_columns + (SUMMARISES ? c.keys : 0);
        const unsigned slices = (width - 1) / columns + 1;
        const unsigned index = item / slices / c.heads;
        if (index >= counts_of(c.sequences, c.work).segments)
            return false;
        const segment piece = segment_at(c.sequences, c.work, false, index);
        const Leg leg =
            Leg::of<CHUNK>(piece, int(item / slices % c.heads), int(item % slices) * columns);
        if (SUMMARISES && (piece.first || (piece.last && leg.first_column >= c.summary_columns)))
            return true;
        errand.leg = leg;
        errand.from_identity = SUMMARISES && !piece.last;
        errand.from = piece.last ? in_pool(c, leg, c.grads.state_out, piece.sequence)
                                 : in_summary(c, leg, piece.mirror - 1, c.summary_columns);
        if (SUMMARISES)
            errand.to = in_summary(c, leg, piece.mirror, width);
        else if (piece.first)
            errand.to = in_pool(c, leg, c.grads.state_in, piece.sequence);
        return true;
    }

    static DEVICE Route route(const Call &c) {
        return {&c.args.q, &c.args.k, &c.grads.out, SUMMARISES ? nullptr : &c.grads.v};
    }

    static DEVICE RecordParts parts(const Call &c, int64_t chunk, int head) {
        const Record &record = record_of(c, chunk, head);
        return {record.x, record.p, &record.diagonals};
    }

    // Everything is transposed. The products of dO and Q are off the serial chain, and each is
    // placed where the chain has to wait for arithmetic.
    template <class Outlet>
    DEVICE void step(WalkStage<Diagonals> &stage, Sums (&state)[HALVES], const Outlet &outlet) {
        const Diagonals &diagonals = stage.diagonals;
        const Call &c = outlet.c;
        Panel &values = stage.values.half[outlet.strip / GROUP_WARPS];
        Packed s[HALVES];
        UNROLLED (h, HALVES) {
            s[h] = pack<T>(state[h]);
            outlet.keep(c.d_states, HALVES * PANEL_BLOCKS, h * PANEL_BLOCKS, s[h]);
            start_product<T, TRANSPOSED>(w, s[h], stage.k.half[h], h ? FROM_SUMS : FROM_ZERO);
        }
        Packed d_out = values.load_strip(outlet.strip % GROUP_WARPS);
        Packed queried;
        UNROLLED (i, PANEL_BLOCKS)
            queried.block[i] = pack<T>(
                scaled(unpack<T>(d_out.block[i]), ColumnFactors(diagonals.query + i * BLOCK)));
        scale(state[0], diagonals.later_decay);
        start_product<T, PLAIN>(state[0], queried, stage.q.half[0]);

        await_product<1>(w);
        scale(w, diagonals.carry);
        start_product<T, PLAIN>(w, d_out, stage.p);
        scale(state[1], diagonals.later_decay);

        await_product<0>(w);
        Packed unsolved = pack<T>(w);
        start_product<T, PLAIN>(w, unsolved, stage.solve, FROM_ZERO);
        start_product<T, PLAIN>(state[1], queried, stage.q.half[1]);

        await_product<1>(w);
        Packed recalled = pack_scaled<T>(w, diagonals.recall);
        UNROLLED (h, HALVES)
            start_product<T, PLAIN>(state[h], recalled, stage.k.half[h]);
        if constexpr (!SUMMARISES) {
            outlet.keep(c.d_states ? c.w : nullptr, PANEL_BLOCKS, 0, pack<T>(w));
            scale(w, diagonals.beta);
            outlet.write(values, w);
        }
        await_product<1>(state[0]);
        scale(state[0], diagonals.first_decay);
        await_product<0>(state[1]);
        scale(state[1], diagonals.first_decay);
    }
};

template <bool SUMMARISES>
cudaError_t launch_backward(const recurrence_call &c, cudaStream_t stream) {
    return c.args.q.dtype == LR_F16 ? launch_walk<Backward<f16, SUMMARISES>>(c, stream)
                                    : launch_walk<Backward<bf16, SUMMARISES>>(c, stream);
}

} // namespace

cudaError_t launch_recurrence_walk_sm90a(const recurrence_call *c, bool summarises,
                                         cudaStream_t stream) {
    return summarises ? launch_backward<true>(*c, stream) : launch_backward<false>(*c, stream);
}
