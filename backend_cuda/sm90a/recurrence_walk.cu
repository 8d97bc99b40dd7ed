// The walk backwards on Hopper. ops/recurrence_chunked.cuh has the equations, and
// ops/recurrence_walk.cu says what it summarises.
#include "backend_cuda/ops/recurrence_chunked.cuh"
#include "backend_cuda/sm90a/walk.cuh"

namespace {

enum Mode { SSD, DELTA, DELTA_SUMMARY };

template <class T_, Mode MODE>
struct Backward {
    using T = T_;
    using Call = recurrence_call;
    using Stage = WalkStage<Diagonals, PLAIN, SM90A_KEYS>;
    using Supplier = Fetcher<Backward>;
    static constexpr bool BACKWARD = true;
    static constexpr bool SUMMARISES = MODE == DELTA_SUMMARY;
    static constexpr Way USUAL_WAY = SUMMARISES ? ANY_WAY : DRAINED_AND_KEPT;

    Sums w = {};
    const bool skips;
    RowFactors D = {0, 0};

    DEVICE Backward(const Call &c, int head, int first_column) : skips(c.args.D.data) {
        if (MODE == SSD)
            UNROLLED (r, 2) {
                const int column = first_column + row_of(2 * r);
                D.of[r] = request_if(column < c.value_dim, element_at(c.args.D, head, column, 0),
                                     c.args.D.dtype)
                              .value(c.args.D.dtype);
            }
    }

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

    static __host__ DEVICE Route route(const Call &c) {
        if constexpr (SUMMARISES)
            return {&c.args.q, &c.args.k, &c.grads.out, nullptr, nullptr, nullptr};
        else
            return {&c.args.q, &c.args.k, &c.grads.out, &c.grads.v, c.d_states, c.w};
    }

    static DEVICE RecordParts parts(const Call &c, int64_t chunk, int head) {
        const Record &record = record_of(c, chunk, head);
        return {MODE == SSD ? nullptr : record.x, record.p, &record.diagonals};
    }

    // Everything is transposed. The products of dO and Q are off the serial chain, and each is
    // placed where the chain has to wait for arithmetic.
    template <class Outlet>
    DEVICE void step(Stage &stage, Sums (&state)[Stage::DEPTH], const Outlet &outlet) {
        const Diagonals &diagonals = stage.diagonals;
        const float later_decay = diagonals.later_decay;
        const float first_decay = diagonals.first_decay;
        Packed d_out = outlet.load_values(stage);
        const Factors query(diagonals.query);
        Packed s[Stage::DEPTH];
        UNROLLED (h, Stage::DEPTH) {
            s[h] = pack<T>(state[h]);
            start_product<T, TRANSPOSED>(w, s[h], stage.k.panel[h], h ? FROM_SUMS : FROM_ZERO);
        }
        outlet.keep_state(0, s[0]);
        Packed queried;
        UNROLLED (i, PANEL_BLOCKS)
            queried.block[i] = pack<T>(scaled(unpack<T>(d_out.block[i]), query.block[i]));
        const Factors carry(diagonals.carry);
        scale(state[0], later_decay);
        start_product<T, PLAIN>(state[0], queried, stage.q.panel[0]);

        await_product<1>(w);
        scale(w, carry);
        start_product<T, PLAIN>(w, d_out, stage.p);
        outlet.keep_state(1, s[1]);
        scale(state[1], later_decay);

        if constexpr (MODE == SSD) {
            const Factors beta(diagonals.beta);
            start_product<T, PLAIN>(state[1], queried, stage.q.panel[1]);
            await_product<1>(w);
            scale(w, beta);
            if (skips)
                UNROLLED (i, PANEL_BLOCKS)
                    add(w[i], scaled(unpack<T>(d_out.block[i]), D));
            outlet.write(stage, w);
        } else {
            await_product<0>(w);
            Packed unsolved = pack<T>(w);
            const Factors recall(diagonals.recall);
            start_product<T, PLAIN>(w, unsolved, stage.solve, FROM_ZERO);
            start_product<T, PLAIN>(state[1], queried, stage.q.panel[1]);

            await_product<1>(w);
            Packed recalled = pack_scaled<T>(w, recall);
            UNROLLED (h, Stage::DEPTH)
                start_product<T, PLAIN>(state[h], recalled, stage.k.panel[h]);
        }
        if constexpr (MODE == DELTA) {
            const Factors beta(diagonals.beta);
            outlet.keep_tokens(pack<T>(w));
            scale(w, beta);
            outlet.write(stage, w);
        }
        await_product<1>(state[0]);
        scale(state[0], first_decay);
        await_product<0>(state[1]);
        scale(state[1], first_decay);
    }
};

} // namespace

cudaError_t launch_recurrence_walk_sm90a(const recurrence_call *c, bool summarises,
                                         cudaStream_t stream) {
    return with_narrow_type(c->args.q.dtype, [&](auto type) {
        using T = decltype(type);
        return summarises    ? launch_walk<Backward<T, DELTA_SUMMARY>>(*c, stream)
               : c->corrects ? launch_walk<Backward<T, DELTA>>(*c, stream)
                             : launch_walk<Backward<T, SSD>>(*c, stream);
    });
}
