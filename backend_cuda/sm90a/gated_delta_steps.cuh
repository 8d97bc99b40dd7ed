// The gated delta rule's walk and summary on Hopper. ops/gated_delta_chunked.cuh has the equations,
// and ops/gated_delta_summarise.cu says what a summary is.
#ifndef BACKEND_CUDA_SM90A_GATED_DELTA_STEPS_CUH
#define BACKEND_CUDA_SM90A_GATED_DELTA_STEPS_CUH

#include "backend_cuda/ops/gated_delta_chunked.cuh"
#include "backend_cuda/sm90a/walk.cuh"

// A Walker, as walk.cuh has them.
template <class T_, bool SUMMARISES_, class Stage_, template <class> class Supplying = Fetcher>
struct Forward {
    using T = T_;
    using Call = delta_call;
    using Stage = Stage_;
    using Supplier = Supplying<Forward>;
    static constexpr int DEPTH = Stage::DEPTH;
    static constexpr bool BACKWARD = false;
    static constexpr bool SUMMARISES = SUMMARISES_;
    // A supplier with a warpgroup of its own leaves too few registers for two loops.
    static constexpr Way USUAL_WAY = SUMMARISES || Supplier::OWN_REGISTERS ? ANY_WAY : DRAINED;
    static constexpr int OUTPUTS = !SUMMARISES; // products that each wait leaves running

    Sums u = {}; // K S, and then U
    Sums out = {};

    DEVICE Forward(const Call &, int, int) {}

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

    static __host__ DEVICE Route route(const Call &c) {
        if constexpr (SUMMARISES)
            return {nullptr, &c.k, &c.v, nullptr, nullptr, nullptr};
        else
            return {&c.q, &c.k, &c.v, &c.out, c.history.states, c.history.u};
    }

    static DEVICE RecordParts parts(const Call &c, int64_t chunk, int head) {
        const Record &record = record_of(c, chunk, head);
        return {record.coefficients.t, record.p, &record.coefficients.diagonals};
    }

    DEVICE void subtract_recalled(Packed &values, const Factors &recall) const {
        UNROLLED (i, PANEL_BLOCKS)
            values.block[i] = subtract<T>(values.block[i], recall.block[i], u[i]);
    }

    // Everything is transposed. The products for the output are off the serial chain, and each is
    // placed where the chain has to wait for arithmetic.
    template <class Outlet>
    DEVICE void step(Stage &stage, Sums (&state)[DEPTH], const Outlet &outlet) {
        static_assert(DEPTH <= 2);
        constexpr int SECOND = DEPTH - 1; // whether there is such a panel
        const Diagonals &diagonals = stage.diagonals;
        const float decay = diagonals.decay[0];
        Packed residual = outlet.load_values(stage);
        const Factors recall(diagonals.recall);
        Packed s[DEPTH];
        UNROLLED (h, DEPTH) {
            s[h] = pack<T>(state[h]);
            start_product<T, TRANSPOSED>(u, s[h], stage.k.panel[h], h ? FROM_SUMS : FROM_ZERO);
        }
        outlet.keep_state(0, s[0]);
        scale(state[0], decay);
        if (OUTPUTS)
            start_product<T, TRANSPOSED>(out, s[0], stage.q.panel[0], FROM_ZERO);

        await_product<OUTPUTS>(u);
        subtract_recalled(residual, recall);
        const Factors carry(diagonals.carry);
        start_product<T, TRANSPOSED>(u, residual, stage.solve, FROM_ZERO);
        if constexpr (SECOND) {
            if (OUTPUTS)
                start_product<T, TRANSPOSED>(out, s[1], stage.q.panel[1]);
            outlet.keep_state(1, s[1]);
            scale(state[1], decay);
        }

        await_product<OUTPUTS * SECOND>(u);
        Packed carried = pack_scaled<T>(u, carry);
        const Factors query(diagonals.query);
        start_product<T, PLAIN>(state[0], carried, stage.k.panel[0]);
        Packed solved = pack<T>(u);
        if (OUTPUTS) {
            await_product<1>(out);
            scale(out, query);
            start_product<T, TRANSPOSED>(out, solved, stage.p);
        }
        if constexpr (SECOND)
            start_product<T, PLAIN>(state[1], carried, stage.k.panel[1]);
        if constexpr (OUTPUTS) {
            outlet.keep_tokens(solved);
            await_product<SECOND>(out);
            outlet.write(stage, out);
        }
        await_product<0>(state[SECOND]);
        pin(state[0]);
    }
};

#endif
