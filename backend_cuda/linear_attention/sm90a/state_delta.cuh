// The consumer of the delta rule's state pass and split reduction on Hopper. ../intra_delta.cuh has
// the equations, and ../split_reduce_delta.cu explains the summaries.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_SM90A_STATE_DELTA_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_SM90A_STATE_DELTA_CUH

#include "backend_cuda/linear_attention/intra_delta.cuh"
#include "backend_cuda/linear_attention/sm90a/forward_tiles.cuh"

// An operand in local memory, which takes no registers from the steps that do without it.
class Spilled {
    uint32_t pairs[4 * PANEL_BLOCKS];

  public:
    DEVICE void store(const Packed &packed) {
        uint32_t *to = pairs + uniform(0); // an index that the compiler cannot know
        UNROLLED (i, 4 * PANEL_BLOCKS)
            to[i] = packed.block[i / 4].pair[i % 4];
    }

    DEVICE Packed load() const {
        Packed packed;
        UNROLLED (i, 4 * PANEL_BLOCKS)
            packed.block[i / 4].pair[i % 4] = pairs[i];
        return packed;
    }
};

// A Consumer, as state_pass.cuh describes it.
template <class T_, bool REDUCES_, class Stage_,
          template <class> class IntraProducerOf = IntraLoader>
struct Forward {
    using T = T_;
    using Stage = Stage_;
    using IntraProducer = IntraProducerOf<Forward>;
    static constexpr int DEPTH = Stage::DEPTH;
    static constexpr bool BACKWARD = false;
    static constexpr bool REDUCES = REDUCES_;
    static constexpr bool CHAINS = !REDUCES && DEPTH <= 2 && !IntraProducer::OWN_REGISTERS;
    // An IntraProducer with its own warpgroup leaves too few registers for two copies of the loop.
    static constexpr EpiloguePath USUAL_PATH =
        REDUCES || IntraProducer::OWN_REGISTERS ? ANY_PATH : DRAINED;
    // Also the number of GEMMs that each wait leaves in flight.
    static constexpr int OUTPUTS = !REDUCES;

    Sums u = {}; // K S, and then U
    Sums out = {};

    const attention_call &call;

    DEVICE Forward(const attention_call &c, int, int) : call(c) {}

    static DEVICE bool find(const attention_call &c, int shape, unsigned item,
                            TileWithStates &current) {
        if constexpr (!REDUCES)
            return find_forward_tile<CHAINS>(c, shape, item, current);
        const unsigned slices = c.work.costs.reduction.slices;
        const unsigned index = item / slices / c.heads;
        if (index >= counts_of(c.sequences, c.work).summaries)
            return false;
        const scheduled_segment segment = segment_at(c.sequences, c.work, true, index);
        const WorkTile work_tile = WorkTile::of<CHUNK>(segment, int(item / slices % c.heads),
                                                       int(item % slices) * MOST_GROUPS * PANEL);
        if (work_tile.first_column < summary_width(c, segment)) {
            current.work_tile = work_tile;
            current.from_identity = !segment.first;
            current.from =
                in_pool(c, work_tile, c.args.state_in, c.sequences.slots_in, segment.sequence);
            current.copy =
                segment.first ? in_summary(c, work_tile, segment.summary, true) : StateView{};
            current.to = summary_end(c, work_tile, segment);
        }
        return true;
    }

    static __host__ DEVICE PassTensors tensors(const attention_call &c) {
        if constexpr (REDUCES)
            return {nullptr, &c.args.k, &c.args.v, nullptr, nullptr, nullptr};
        else
            return {&c.args.q,      &c.args.k, &c.args.v, &c.args.out, c.checkpoints.states,
                    c.checkpoints.u};
    }

    static DEVICE IntraParts parts(const attention_call &c, int64_t chunk, int head) {
        const Intra &intra = intra_of(c, chunk, head);
        return {intra.coefficients.t, intra.p, &intra.coefficients.diagonals};
    }

    DEVICE void subtract_recalled(Packed &values, const Factors &recall) const {
        UNROLLED (i, PANEL_BLOCKS)
            values.block[i] = pack<T>(subtract<T>(values.block[i], recall.block[i], u[i]));
    }

    // Takes the state through one chunk. Every matrix is transposed, with value columns as rows.
    template <class Epilogue>
    DEVICE void step(Stage &stage, Sums (&state)[DEPTH], const Epilogue &epilogue) {
        if constexpr (DEPTH > 2)
            step_in_turn(stage, state, epilogue);
        else
            step_overlapped(stage, state, epilogue);
    }

    // The GEMMs for the output are off the serial chain, so each is issued where the chain has to
    // wait for arithmetic. The branch for an ill-conditioned chunk is placed in such a gap too.
    template <class Epilogue>
    DEVICE void step_overlapped(Stage &stage, Sums (&state)[DEPTH], const Epilogue &epilogue) {
        constexpr int SECOND = DEPTH - 1; // 1 if the state has a second panel
        const Diagonals &diagonals = stage.diagonals;
        const float decay = diagonals.decay;
        const LaneOrdered<RIGHT> *t_low = diagonals.t_low;
        Packed residual = epilogue.load_values(stage);
        const Factors recall(diagonals.recall);
        Packed s[DEPTH];
        UNROLLED (h, DEPTH) {
            s[h] = pack<T>(state[h]);
            issue_gemm<T, TRANSPOSED>(u, s[h], stage.k.panel[h], h ? FROM_SUMS : FROM_ZERO);
        }
        if (RARELY(t_low)) {
            finish_in_two_terms(stage, state, s, epilogue);
            return;
        }
        epilogue.keep_state(0, s[0]);
        scale(state[0], decay);
        if (OUTPUTS)
            issue_gemm<T, TRANSPOSED>(out, s[0], stage.q.panel[0], FROM_ZERO);

        wait_gemm<OUTPUTS>(u);
        subtract_recalled(residual, recall);
        const Factors key_write(diagonals.key_write);
        issue_gemm<T, TRANSPOSED>(u, residual, stage.solve, FROM_ZERO);
        if constexpr (SECOND) {
            if (OUTPUTS)
                issue_gemm<T, TRANSPOSED>(out, s[1], stage.q.panel[1]);
            epilogue.keep_state(1, s[1]);
            scale(state[1], decay);
        }

        wait_gemm<OUTPUTS * SECOND>(u);
        Packed written = pack_scaled<T>(u, key_write);
        const Factors query(diagonals.query);
        issue_gemm<T, PLAIN>(state[0], written, stage.k.panel[0]);
        Packed solved = pack<T>(u);
        if (OUTPUTS) {
            wait_gemm<1>(out);
            scale(out, query);
            issue_gemm<T, TRANSPOSED>(out, solved, stage.p);
        }
        if constexpr (SECOND)
            issue_gemm<T, PLAIN>(state[1], written, stage.k.panel[1]);
        if constexpr (OUTPUTS) {
            epilogue.keep_tokens(solved);
            wait_gemm<SECOND>(out);
            epilogue.write(stage, out);
        }
        wait_gemm<0>(state[SECOND]);
        pin(state[0]);
    }

    // Ill-conditioned chunks tend to follow one another, and loading T's low terms is on the serial
    // chain, so this prefetches the next chunk's. A fused intra-chunk pass leaves them in shared
    // memory instead.
    DEVICE void prefetch_next_low_terms(const LaneOrdered<RIGHT> *t_low) const {
        constexpr int LINE = 128;
        const int at = (warp_index() % GROUP_WARPS * WARP + lane_index()) * LINE;
        if (!IntraProducer::OWN_REGISTERS && at < sizeof(Intra::t_low))
            prefetch_to_l2(reinterpret_cast<const char *>(t_low) + call.heads * sizeof(Intra) + at);
    }

    // Finishes the step of an ill-conditioned chunk. u = K s has been issued, where s is the high
    // term of the state.
    template <class Epilogue>
    DEVICE void finish_in_two_terms(Stage &stage, Sums (&state)[DEPTH], Packed (&s)[DEPTH],
                                    const Epilogue &epilogue) {
        const Diagonals &diagonals = stage.diagonals;
        prefetch_next_low_terms(diagonals.t_low);
        UNROLLED (h, DEPTH) {
            if (OUTPUTS)
                issue_gemm<T, TRANSPOSED>(out, s[h], stage.q.panel[h], h ? FROM_SUMS : FROM_ZERO);
            epilogue.keep_state(h, s[h]);
        }
        wait_gemm<0>(u);
        pin(out);
        UNROLLED (h, DEPTH) {
            s[h] = pack_low_terms<T>(state[h]);
            issue_gemm<T, TRANSPOSED>(u, s[h], stage.k.panel[h]);
            scale(state[h], diagonals.decay);
        }
        wait_gemm<0>(u);
        solve_in_turn(stage, epilogue, true);

        Packed written;
        Packed low;
        pack_two_terms<T>(written, low, [&](int i) {
            return scaled(u[i], ColumnFactors(diagonals.key_write + i * BLOCK));
        });
        Packed solved = pack<T>(u);
        if (OUTPUTS) {
            scale(out, Factors(diagonals.query));
            issue_gemm<T, TRANSPOSED>(out, solved, stage.p);
        }
        UNROLLED (h, DEPTH) {
            issue_gemm<T, PLAIN>(state[h], low, stage.k.panel[h]);
            issue_gemm<T, PLAIN>(state[h], written, stage.k.panel[h]);
        }
        if constexpr (OUTPUTS) {
            epilogue.keep_tokens(solved);
            wait_gemm<2 * DEPTH>(out);
            epilogue.write(stage, out);
        }
        UNROLLED (h, DEPTH)
            wait_gemm<0>(state[h]);
    }

    // Computes u = T (V - diag(exp G) u). T's low terms are not in a layout that wgmma reads, so
    // each warp multiplies by them with mma.sync.
    template <class Epilogue>
    DEVICE void solve_in_turn(Stage &stage, const Epilogue &epilogue, bool two_terms) {
        Packed residual = epilogue.load_values(stage);
        UNROLLED (i, PANEL_BLOCKS)
            u[i] = subtract<T>(residual.block[i], ColumnFactors(stage.diagonals.recall + i * BLOCK),
                               u[i]);
        residual = pack<T>(u);
        Packed low;
        if (RARELY(two_terms)) {
            low = pack_low_terms<T>(u);
            const LaneOrdered<RIGHT> *t_low = stage.diagonals.t_low;
            UNROLLED (i, CHUNK_BLOCKS) {
                u[i] = {};
                UNROLLED (j, i + 1)
                    multiply<T>(u[i], residual.block[j], t_low[lower(i, j)].load());
            }
            issue_gemm<T, TRANSPOSED>(u, low, stage.solve);
            if (DEPTH > 2)
                wait_gemm<0>(u);
        }
        issue_gemm<T, TRANSPOSED>(u, residual, stage.solve, two_terms ? FROM_SUMS : FROM_ZERO);
        wait_gemm<0>(u);
    }

    // ---- With 256 keys the state leaves registers for only one accumulator. The GEMMs therefore
    // take it in turn, and the state is packed twice. ----

    // u = K S
    template <class Epilogue>
    DEVICE void recall_in_turn(Stage &stage, Sums (&state)[DEPTH], const Epilogue &epilogue,
                               bool two_terms) {
        UNROLLED (h, DEPTH) {
            Packed s = pack<T>(state[h]);
            issue_gemm<T, TRANSPOSED>(u, s, stage.k.panel[h], h ? FROM_SUMS : FROM_ZERO);
            epilogue.keep_state(h, s);
            wait_gemm<0>(u);
            if (RARELY(two_terms)) {
                Packed low = pack_low_terms<T>(state[h]);
                issue_gemm<T, TRANSPOSED>(u, low, stage.k.panel[h]);
                wait_gemm<0>(u);
            }
        }
    }

    DEVICE void add_to_state(Stage &stage, Sums (&state)[DEPTH], Packed written) {
        UNROLLED (h, DEPTH)
            issue_gemm<T, PLAIN>(state[h], written, stage.k.panel[h]);
        UNROLLED (h, DEPTH)
            wait_gemm<0>(state[h]);
    }

    // Each panel of the state is updated as soon as it has been packed for the outputs. Meanwhile U
    // waits in the place of the values, and the low terms of the update in local memory.
    template <class Epilogue>
    DEVICE void step_in_turn(Stage &stage, Sums (&state)[DEPTH], const Epilogue &epilogue) {
        const Diagonals &diagonals = stage.diagonals;
        const bool two_terms = diagonals.t_low;
        if (RARELY(two_terms))
            prefetch_next_low_terms(diagonals.t_low);
        recall_in_turn(stage, state, epilogue, two_terms);
        solve_in_turn(stage, epilogue, two_terms);
        if constexpr (OUTPUTS) {
            epilogue.keep_tokens(pack<T>(u));
            epilogue.replace_values(stage, pack<T>(u));
            __syncwarp();
        }
        scale(u, Factors(diagonals.key_write));
        Spilled low;
        if (RARELY(two_terms))
            low.store(pack_low_terms<T>(u));
        Packed written = pack<T>(u);
        UNROLLED (h, DEPTH) {
            // The sign stops ptxas from keeping the first packing alive.
            Packed s = pack<T>(state[h], -1);
            if (OUTPUTS)
                issue_gemm<T, TRANSPOSED>(u, s, stage.q.panel[h], h ? FROM_SUMS : FROM_ZERO);
            scale(state[h], diagonals.decay);
            issue_gemm<T, PLAIN>(state[h], written, stage.k.panel[h]);
            if (OUTPUTS)
                wait_gemm<1>(u);
        }
        if constexpr (OUTPUTS) {
            Packed solved = epilogue.load_values(stage);
            scale(u, Factors(diagonals.query));
            scale(u, -1);
            issue_gemm<T, TRANSPOSED>(u, solved, stage.p);
            wait_gemm<0>(u);
            epilogue.write(stage, u);
        }
        UNROLLED (h, DEPTH)
            wait_gemm<0>(state[h]);
        if (RARELY(two_terms))
            add_to_state(stage, state, low.load());
    }
};

#endif
