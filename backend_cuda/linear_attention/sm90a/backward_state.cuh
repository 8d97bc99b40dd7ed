// The consumer of the backward state pass on Hopper. ../backward_intra.cuh has the equations, and
// ../backward_state.cu explains its split reduction.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_SM90A_BACKWARD_STATE_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_SM90A_BACKWARD_STATE_CUH

#include "backend_cuda/linear_attention/backward_intra.cuh"
#include "backend_cuda/linear_attention/sm90a/state_pass.cuh"

enum BackwardMode { SSD, DELTA, DELTA_REDUCTION };

template <class T_, BackwardMode MODE>
struct Backward {
    using T = T_;
    using Stage = PassStage<Diagonals, PLAIN, SM90A_BACKWARD_KEYS>;
    using IntraProducer = IntraLoader<Backward>;
    static constexpr bool BACKWARD = true;
    static constexpr bool CHAINS = false;
    static constexpr bool REDUCES = MODE == DELTA_REDUCTION;
    static constexpr EpiloguePath USUAL_PATH = REDUCES ? ANY_PATH : DRAINED_AND_KEPT;

    Sums w = {};
    const bool skips;
    RowFactors D = {0, 0};

    DEVICE Backward(const attention_call &c, int head, int first_column) : skips(c.args.D.data) {
        if (MODE == SSD)
            UNROLLED (r, 2) {
                const int column = first_column + row_of(2 * r);
                D.of[r] = request_skip(c, head, column).value(c.args.D.dtype);
            }
    }

    static DEVICE bool find(const attention_call &c, int shape, unsigned item,
                            TileWithStates &current) {
        const int columns = groups_of(shape) * PANEL;
        const int width = c.summary_columns + (REDUCES ? c.keys : 0);
        const unsigned slices = (width - 1) / columns + 1;
        const unsigned index = item / slices / c.heads;
        if (index >= counts_of(c.sequences, c.work).segments)
            return false;
        const scheduled_segment segment = segment_at(c.sequences, c.work, false, index);
        const WorkTile work_tile = WorkTile::of<CHUNK>(segment, int(item / slices % c.heads),
                                                       int(item % slices) * columns);
        const int summary = backward_summary(c, segment);
        if (REDUCES &&
            (summary < 0 || (segment.last && work_tile.first_column >= c.summary_columns)))
            return true;
        current.work_tile = work_tile;
        current.from_identity = REDUCES && !segment.last;
        current.from = segment.last
                           ? in_pool(c, work_tile, c.grads.state_out, segment.sequence)
                           : in_summary(c, work_tile, segment.mirror - 1, c.summary_columns);
        if (REDUCES)
            current.to = in_summary(c, work_tile, summary, width);
        else if (segment.first)
            current.to = in_pool(c, work_tile, c.grads.state_in, segment.sequence);
        return true;
    }

    static __host__ DEVICE PassTensors tensors(const attention_call &c) {
        if constexpr (REDUCES)
            return {&c.args.q, &c.args.k, &c.grads.out, nullptr, nullptr, nullptr};
        else
            return {&c.args.q, &c.args.k, &c.grads.out, &c.grads.v, c.d_states, c.w};
    }

    static DEVICE IntraParts parts(const attention_call &c, int64_t chunk, int head) {
        const Intra &intra = intra_of(c, chunk, head);
        return {MODE == SSD ? nullptr : intra.x, intra.p, &intra.diagonals};
    }

    // Takes dS back through one chunk. Every matrix is transposed, with value columns as rows.
    template <class Loaded, class Epilogue>
    DEVICE void step(Loaded &stage, Sums (&state)[Stage::DEPTH], const Epilogue &epilogue) {
        if (MODE != SSD && RARELY(stage.diagonals.x_low))
            take_step<true>(stage, state, epilogue);
        else
            take_step<false>(stage, state, epilogue);
    }

    // Computes w = K (the low terms of dS).
    template <class Loaded>
    DEVICE void recall_low_terms(Loaded &stage, Sums (&state)[Stage::DEPTH]) {
        Packed low[Stage::DEPTH];
        UNROLLED (h, Stage::DEPTH) {
            low[h] = pack_low_terms<T>(state[h]);
            issue_gemm<T, TRANSPOSED>(w, low[h], stage.k.panel[h], h ? FROM_SUMS : FROM_ZERO);
        }
        wait_gemm<0>(w);
    }

    // Issues w <- X^T w. X's low terms are not in a layout that wgmma reads, so each warp
    // multiplies by them with mma.sync.
    template <bool TWO_TERMS, class Loaded>
    DEVICE void start_solving(Loaded &stage, Packed &high, Packed &low) {
        pack_two_terms<T>(high, low, [&](int i) { return w[i]; });
        if constexpr (TWO_TERMS) {
            const LaneOrdered<RIGHT> *x_low = stage.diagonals.x_low;
            UNROLLED (i, CHUNK_BLOCKS) {
                w[i] = {};
                UNROLLED (j, i + 1)
                    multiply<T>(w[j], high.block[i], x_low[lower(i, j)].load());
            }
            issue_gemm<T, PLAIN>(w, low, stage.solve);
        }
        issue_gemm<T, PLAIN>(w, high, stage.solve, TWO_TERMS ? FROM_SUMS : FROM_ZERO);
    }

    // The GEMMs with dO and Q are off the serial chain, so each is issued where the chain has to
    // wait for arithmetic.
    template <bool TWO_TERMS, class Loaded, class Epilogue>
    DEVICE void take_step(Loaded &stage, Sums (&state)[Stage::DEPTH], const Epilogue &epilogue) {
        if (TWO_TERMS)
            recall_low_terms(stage, state);
        const Diagonals &diagonals = stage.diagonals;
        const float later_decay = diagonals.later_decay;
        const float first_decay = diagonals.first_decay;
        Packed d_out = epilogue.load_values(stage);
        const Factors query(diagonals.query);
        Packed s[Stage::DEPTH];
        UNROLLED (h, Stage::DEPTH) {
            s[h] = pack<T>(state[h]);
            issue_gemm<T, TRANSPOSED>(w, s[h], stage.k.panel[h],
                                      h || TWO_TERMS ? FROM_SUMS : FROM_ZERO);
        }
        epilogue.keep_state(0, s[0]);
        Packed queried;
        UNROLLED (i, PANEL_BLOCKS)
            queried.block[i] = pack<T>(scaled(unpack<T>(d_out.block[i]), query.block[i]));
        const Factors key_write(diagonals.key_write);
        scale(state[0], later_decay);
        issue_gemm<T, PLAIN>(state[0], queried, stage.q.panel[0]);

        wait_gemm<1>(w);
        scale(w, key_write);
        issue_gemm<T, PLAIN>(w, d_out, stage.p);
        epilogue.keep_state(1, s[1]);
        scale(state[1], later_decay);

        if constexpr (MODE == SSD) {
            const Factors beta(diagonals.beta);
            issue_gemm<T, PLAIN>(state[1], queried, stage.q.panel[1]);
            wait_gemm<1>(w);
            scale(w, beta);
            if (skips)
                UNROLLED (i, PANEL_BLOCKS)
                    add(w[i], scaled(unpack<T>(d_out.block[i]), D));
            epilogue.write(stage, w);
        } else {
            wait_gemm<0>(w);
            const Factors recall(diagonals.recall);
            Packed high;
            Packed low;
            start_solving<TWO_TERMS>(stage, high, low);
            issue_gemm<T, PLAIN>(state[1], queried, stage.q.panel[1]);

            wait_gemm<1>(w);
            pack_two_terms<T>(high, low, [&](int i) { return scaled(w[i], recall.block[i]); });
            if (TWO_TERMS)
                UNROLLED (h, Stage::DEPTH)
                    issue_gemm<T, PLAIN>(state[h], low, stage.k.panel[h]);
            UNROLLED (h, Stage::DEPTH)
                issue_gemm<T, PLAIN>(state[h], high, stage.k.panel[h]);
        }
        if constexpr (MODE == DELTA) {
            const Factors beta(diagonals.beta);
            epilogue.keep_tokens(pack<T>(w));
            scale(w, beta);
            epilogue.write(stage, w);
        }
        wait_gemm<1>(state[0]);
        scale(state[0], first_decay);
        wait_gemm<0>(state[1]);
        scale(state[1], first_decay);
    }
};

#endif
