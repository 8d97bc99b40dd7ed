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

    const Call &call;

    DEVICE Forward(const Call &c, int, int) : call(c) {}

    static DEVICE bool find(const Call &c, int shape, unsigned item, Errand &errand) {
        const schedule_counts counts = counts_of(c.sequences, c.work);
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
            values.block[i] = pack<T>(subtract<T>(values.block[i], recall.block[i], u[i]));
    }

    // Everything is transposed.
    template <class Outlet>
    DEVICE void step(Stage &stage, Sums (&state)[DEPTH], const Outlet &outlet) {
        if constexpr (DEPTH > 2)
            step_in_turn(stage, state, outlet);
        else
            step_overlapped(stage, state, outlet);
    }

    // The products for the output are off the serial chain, and each is placed where the chain has
    // to wait for arithmetic. So is the branch for an ill-conditioned chunk.
    template <class Outlet>
    DEVICE void step_overlapped(Stage &stage, Sums (&state)[DEPTH], const Outlet &outlet) {
        constexpr int SECOND = DEPTH - 1; // whether there is such a panel
        const Diagonals &diagonals = stage.diagonals;
        const float decay = diagonals.decay;
        const Parked<RIGHT> *t_low = diagonals.t_low;
        Packed residual = outlet.load_values(stage);
        const Factors recall(diagonals.recall);
        Packed s[DEPTH];
        UNROLLED (h, DEPTH) {
            s[h] = pack<T>(state[h]);
            start_product<T, TRANSPOSED>(u, s[h], stage.k.panel[h], h ? FROM_SUMS : FROM_ZERO);
        }
        if (RARELY(t_low)) {
            finish_in_two_terms(stage, state, s, outlet);
            return;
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

    // Ill-conditioned chunks come in runs, and a record's low terms are on the serial chain. A
    // supplier that makes them itself leaves them in shared memory.
    DEVICE void prefetch_next_low_terms(const Parked<RIGHT> *t_low) const {
        constexpr int LINE = 128;
        const int at = (warp_index() % GROUP_WARPS * WARP + lane_index()) * LINE;
        if (!Supplier::OWN_REGISTERS && at < sizeof(Record::t_low))
            prefetch_to_l2(reinterpret_cast<const char *>(t_low) + call.heads * sizeof(Record) +
                           at);
    }

    // The rest of a step that has started u = K s, where s is the high term of the state.
    template <class Outlet>
    DEVICE void finish_in_two_terms(Stage &stage, Sums (&state)[DEPTH], Packed (&s)[DEPTH],
                                    const Outlet &outlet) {
        const Diagonals &diagonals = stage.diagonals;
        prefetch_next_low_terms(diagonals.t_low);
        UNROLLED (h, DEPTH) {
            if (OUTPUTS)
                start_product<T, TRANSPOSED>(out, s[h], stage.q.panel[h],
                                             h ? FROM_SUMS : FROM_ZERO);
            outlet.keep_state(h, s[h]);
        }
        await_product<0>(u);
        pin(out);
        UNROLLED (h, DEPTH) {
            s[h] = pack_low_terms<T>(state[h]);
            start_product<T, TRANSPOSED>(u, s[h], stage.k.panel[h]);
            scale(state[h], diagonals.decay);
        }
        await_product<0>(u);
        solve_in_turn(stage, outlet, true);

        Packed carried;
        Packed low;
        pack_two_terms<T>(carried, low, [&](int i) {
            return scaled(u[i], ColumnFactors(diagonals.carry + i * BLOCK));
        });
        Packed solved = pack<T>(u);
        if (OUTPUTS) {
            scale(out, Factors(diagonals.query));
            start_product<T, TRANSPOSED>(out, solved, stage.p);
        }
        UNROLLED (h, DEPTH) {
            start_product<T, PLAIN>(state[h], low, stage.k.panel[h]);
            start_product<T, PLAIN>(state[h], carried, stage.k.panel[h]);
        }
        if constexpr (OUTPUTS) {
            outlet.keep_tokens(solved);
            await_product<2 * DEPTH>(out);
            outlet.write(stage, out);
        }
        UNROLLED (h, DEPTH)
            await_product<0>(state[h]);
    }

    // u = T (V - diag(exp G) u). The low terms of T are in no form that wgmma reads, so each warp
    // multiplies by them alone.
    template <class Outlet>
    DEVICE void solve_in_turn(Stage &stage, const Outlet &outlet, bool two_terms) {
        Packed residual = outlet.load_values(stage);
        UNROLLED (i, PANEL_BLOCKS)
            u[i] = subtract<T>(residual.block[i], ColumnFactors(stage.diagonals.recall + i * BLOCK),
                               u[i]);
        residual = pack<T>(u);
        Packed low;
        if (RARELY(two_terms)) {
            low = pack_low_terms<T>(u);
            const Parked<RIGHT> *t_low = stage.diagonals.t_low;
            UNROLLED (i, CHUNK_BLOCKS) {
                u[i] = {};
                UNROLLED (j, i + 1)
                    multiply<T>(u[i], residual.block[j], t_low[lower(i, j)].load());
            }
            start_product<T, TRANSPOSED>(u, low, stage.solve);
            if (DEPTH > 2)
                await_product<0>(u);
        }
        start_product<T, TRANSPOSED>(u, residual, stage.solve, two_terms ? FROM_SUMS : FROM_ZERO);
        await_product<0>(u);
    }

    // ---- The most keys, whose state leaves registers for only one set of sums. So the products
    // take turns, and the state is packed twice. ----

    // u = K S
    template <class Outlet>
    DEVICE void recall_in_turn(Stage &stage, Sums (&state)[DEPTH], const Outlet &outlet,
                               bool two_terms) {
        UNROLLED (h, DEPTH) {
            Packed s = pack<T>(state[h]);
            start_product<T, TRANSPOSED>(u, s, stage.k.panel[h], h ? FROM_SUMS : FROM_ZERO);
            outlet.keep_state(h, s);
            await_product<0>(u);
            if (RARELY(two_terms)) {
                Packed low = pack_low_terms<T>(state[h]);
                start_product<T, TRANSPOSED>(u, low, stage.k.panel[h]);
                await_product<0>(u);
            }
        }
    }

    // Writes the outputs. Meanwhile U waits as two terms, the high one where the values were.
    template <class Outlet>
    DEVICE void output_in_turn(Stage &stage, Sums (&state)[DEPTH], const Outlet &outlet) {
        Packed solved;
        Packed low;
        pack_two_terms<T>(solved, low, [&](int i) { return u[i]; });
        outlet.keep_tokens(solved);
        outlet.replace_values(stage, solved);
        __syncwarp();
        UNROLLED (h, DEPTH) {
            Packed s = pack<T>(state[h], -1); // or ptxas would keep the first packing
            start_product<T, TRANSPOSED>(u, s, stage.q.panel[h], h ? FROM_SUMS : FROM_ZERO);
            await_product<0>(u);
        }
        solved = outlet.load_values(stage);
        scale(u, Factors(stage.diagonals.query));
        scale(u, -1);
        start_product<T, TRANSPOSED>(u, solved, stage.p);
        await_product<0>(u);
        outlet.write(stage, u);
        UNROLLED (i, PANEL_BLOCKS) {
            u[i] = unpack<T>(solved.block[i]);
            add(u[i], unpack<T>(low.block[i]));
        }
    }

    DEVICE void add_to_state(Stage &stage, Sums (&state)[DEPTH], Packed carried, float decay) {
        UNROLLED (h, DEPTH) {
            scale(state[h], decay);
            start_product<T, PLAIN>(state[h], carried, stage.k.panel[h]);
        }
        UNROLLED (h, DEPTH)
            await_product<0>(state[h]);
    }

    template <class Outlet>
    DEVICE void step_in_turn(Stage &stage, Sums (&state)[DEPTH], const Outlet &outlet) {
        const bool two_terms = stage.diagonals.t_low;
        if (RARELY(two_terms))
            prefetch_next_low_terms(stage.diagonals.t_low);
        recall_in_turn(stage, state, outlet, two_terms);
        solve_in_turn(stage, outlet, two_terms);
        if constexpr (OUTPUTS)
            output_in_turn(stage, state, outlet);
        scale(u, Factors(stage.diagonals.carry));
        add_to_state(stage, state, pack<T>(u), stage.diagonals.decay);
        if (RARELY(two_terms))
            add_to_state(stage, state, pack_low_terms<T>(u), 1);
    }
};

#endif
