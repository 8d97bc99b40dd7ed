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

    // Everything is transposed.
    template <class Outlet>
    DEVICE void step(Stage &stage, Sums (&state)[Stage::DEPTH], const Outlet &outlet) {
        if (MODE != SSD && RARELY(stage.diagonals.x_low))
            take_step<true>(stage, state, outlet);
        else
            take_step<false>(stage, state, outlet);
    }

    // w = K (the low terms of dS)
    DEVICE void recall_low_terms(Stage &stage, Sums (&state)[Stage::DEPTH]) {
        Packed low[Stage::DEPTH];
        UNROLLED (h, Stage::DEPTH) {
            low[h] = pack_low_terms<T>(state[h]);
            start_product<T, TRANSPOSED>(w, low[h], stage.k.panel[h], h ? FROM_SUMS : FROM_ZERO);
        }
        await_product<0>(w);
    }

    // Starts w <- X^T w. The low terms of X are in no form that wgmma reads, so each warp
    // multiplies by them alone.
    template <bool TWO_TERMS>
    DEVICE void start_solving(Stage &stage, Packed &high, Packed &low) {
        pack_two_terms<T>(high, low, [&](int i) { return w[i]; });
        if constexpr (TWO_TERMS) {
            const Parked<RIGHT> *x_low = stage.diagonals.x_low;
            UNROLLED (i, CHUNK_BLOCKS) {
                w[i] = {};
                UNROLLED (j, i + 1)
                    multiply<T>(w[j], high.block[i], x_low[lower(i, j)].load());
            }
            start_product<T, PLAIN>(w, low, stage.solve);
        }
        start_product<T, PLAIN>(w, high, stage.solve, TWO_TERMS ? FROM_SUMS : FROM_ZERO);
    }

    // The products of dO and Q are off the serial chain, and each is placed where the chain has to
    // wait for arithmetic.
    template <bool TWO_TERMS, class Outlet>
    DEVICE void take_step(Stage &stage, Sums (&state)[Stage::DEPTH], const Outlet &outlet) {
        if (TWO_TERMS)
            recall_low_terms(stage, state);
        const Diagonals &diagonals = stage.diagonals;
        const float later_decay = diagonals.later_decay;
        const float first_decay = diagonals.first_decay;
        Packed d_out = outlet.load_values(stage);
        const Factors query(diagonals.query);
        Packed s[Stage::DEPTH];
        UNROLLED (h, Stage::DEPTH) {
            s[h] = pack<T>(state[h]);
            start_product<T, TRANSPOSED>(w, s[h], stage.k.panel[h],
                                         h || TWO_TERMS ? FROM_SUMS : FROM_ZERO);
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
            const Factors recall(diagonals.recall);
            Packed high;
            Packed low;
            start_solving<TWO_TERMS>(stage, high, low);
            start_product<T, PLAIN>(state[1], queried, stage.q.panel[1]);

            await_product<1>(w);
            pack_two_terms<T>(high, low, [&](int i) { return scaled(w[i], recall.block[i]); });
            if (TWO_TERMS)
                UNROLLED (h, Stage::DEPTH)
                    start_product<T, PLAIN>(state[h], low, stage.k.panel[h]);
            UNROLLED (h, Stage::DEPTH)
                start_product<T, PLAIN>(state[h], high, stage.k.panel[h]);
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
