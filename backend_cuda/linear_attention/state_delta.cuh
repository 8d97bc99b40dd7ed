// What the delta rule's state pass and split reduction share on sm_80: loading a chunk into a
// pipeline stage, and the serial chain of GEMMs that takes the state through it. intra_delta.cuh
// has the equations.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_STATE_DELTA_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_STATE_DELTA_CUH

#include "backend_cuda/linear_attention/intra_delta.cuh"
#include "backend_cuda/linear_attention/state_blocks.cuh"

template <int KEYS, int COLUMNS>
struct StateStage {
    Tile<CHUNK, KEYS> k;
    Tile<CHUNK, COLUMNS> v;
    Coefficients coefficients;
};

template <int KEYS, int COLUMNS>
struct OutputStage : StateStage<KEYS, COLUMNS> {
    Tile<CHUNK, KEYS> q;
};

// One of the THREADS producer threads that fill pipeline stages with a work tile's chunks.
template <class T, int KEYS, int COLUMNS, int THREADS, bool OUTPUTS>
class Loader {
    using Stage =
        std::conditional_t<OUTPUTS, OutputStage<KEYS, COLUMNS>, StateStage<KEYS, COLUMNS>>;

    const attention_call &c;
    const WorkTile &work_tile;
    const int thread;
    const int chunks;
    const int streamed; // chunks that are whole and aligned
    typename Tile<CHUNK, KEYS>::template Stream<THREADS> q, k;
    typename Tile<CHUNK, COLUMNS>::template Stream<THREADS> v;
    const Intra *intra;

    DEVICE Rows key_rows(const view &tensor, const span &tokens) const {
        return token_rows<T>(tensor, tokens, work_tile.head / c.group, 0, c.key_dim);
    }

    DEVICE Rows value_rows(const span &tokens) const {
        return token_rows<T>(c.args.v, tokens, work_tile.head, work_tile.first_column, c.value_dim);
    }

    DEVICE bool is_aligned() const {
        return key_rows(c.args.q, work_tile.tokens).has_whole_pieces() &&
               key_rows(c.args.k, work_tile.tokens).has_whole_pieces() &&
               value_rows(work_tile.tokens).has_whole_pieces();
    }

    DEVICE void start_tiles(int chunk, Stage &to) {
        if (chunk < streamed) {
            k.copy_next(to.k, thread);
            v.copy_next(to.v, thread);
            if constexpr (OUTPUTS)
                q.copy_next(to.q, thread);
            return;
        }
        const span tokens = cut(work_tile.tokens, chunk, CHUNK);
        to.k.template fill_slowly<THREADS>(key_rows(c.args.k, tokens), thread);
        to.v.template fill_slowly<THREADS>(value_rows(tokens), thread);
        if constexpr (OUTPUTS)
            to.q.template fill_slowly<THREADS>(key_rows(c.args.q, tokens), thread);
    }

  public:
    DEVICE Loader(const attention_call &call, const WorkTile &assigned, int index)
        : c(call), work_tile(assigned), thread(index), chunks(work_tile.chunks),
          streamed(is_aligned() ? int((work_tile.tokens.end - work_tile.tokens.begin) / CHUNK) : 0),
          q(key_rows(c.args.q, work_tile.tokens), thread),
          k(key_rows(c.args.k, work_tile.tokens), thread), v(value_rows(work_tile.tokens), thread),
          intra(&intra_of(c, work_tile.first_chunk, work_tile.head)) {}

    // Call this with chunks 0, 1, 2 and so on, also past the last one. Each call commits one group
    // of copies.
    DEVICE void start(int chunk, Stage &to) {
        constexpr int P_BYTES = sizeof intra->p;
        if (chunk < chunks) {
            start_tiles(chunk, to);
            copy_bytes<sizeof(Coefficients), THREADS>(&to.coefficients, &intra->coefficients,
                                                      thread);
            if (OUTPUTS && thread * 64 < P_BYTES)
                prefetch_to_l2(reinterpret_cast<const char *>(intra->p) + thread * 64);
        }
        intra += c.heads;
        commit_copies();
    }
};

// STRIPS strips of a state, each of 16 columns, in one warp's registers. The blocks are transposed,
// with value columns as rows, so that each GEMM's result is already the left operand of the next.
template <class T, int KEYS, int STRIPS>
struct StateWarp {
    static constexpr int KEY_BLOCKS = KEYS / BLOCK;
    using ByToken = Accumulator[STRIPS][CHUNK_BLOCKS];
    using PackedByToken = Fragment[STRIPS][CHUNK_BLOCKS];

    Accumulator state[STRIPS][KEY_BLOCKS];

    // Computes recalled = (K S)^T, and calls `share(m, d, fragment)` for each block of S^T. The
    // state also decays here, where the GEMMs leave issue slots free, unless its low terms are
    // still needed.
    template <class Stage, class Share>
    DEVICE void recall(const Stage &stage, ByToken &recalled, Share share) {
        const Diagonals &diagonals = stage.coefficients.diagonals;
        const float decay = diagonals.t_low ? 1 : diagonals.decay;
        UNROLLED (d, KEY_BLOCKS) {
            Fragment packed[STRIPS];
            UNROLLED (m, STRIPS) {
                packed[m] = pack<T>(state[m][d]);
                share(m, d, packed[m]);
                UNROLLED (e, 8)
                    state[m][d].x[e] *= decay;
            }
            UNROLLED (i, CHUNK_BLOCKS) {
                const Fragment k = stage.k.template load<RIGHT>(i, d);
                UNROLLED (m, STRIPS)
                    multiply<T>(recalled[m][i], packed[m], k);
            }
        }
    }

    // Takes the state through the rest of the chunk, and calls `share(m, i, u)` for each block of
    // U^T.
    template <class Stage, class Share>
    DEVICE void advance(const Stage &stage, int first_strip, ByToken &recalled, Share share) {
        if (RARELY(stage.coefficients.diagonals.t_low)) {
            UNROLLED (m, STRIPS)
                advance_in_two_terms((&stage)[uniform(0)], first_strip, m, recalled, share);
            return;
        }
        PackedByToken residual;
        PackedByToken written;
        UNROLLED (i, CHUNK_BLOCKS)
            UNROLLED (m, STRIPS)
                residual[m][i] = pack<T>(residual_of(stage, first_strip + m, i, recalled[m][i]));
        solve(stage.coefficients, residual, written, share);
        UNROLLED (i, CHUNK_BLOCKS)
            UNROLLED (d, KEY_BLOCKS) {
                const Fragment k = stage.k.template load_transposed<RIGHT>(i, d);
                UNROLLED (m, STRIPS)
                    multiply<T>(state[m][d], written[m][i], k);
            }
    }

  private:
    template <class Stage>
    static DEVICE Accumulator residual_of(const Stage &stage, int strip, int i,
                                          const Accumulator &recalled) {
        return subtract<T>(stage.v.template load_transposed<LEFT>(i, strip),
                           ColumnFactors(stage.coefficients.diagonals.recall + i * BLOCK),
                           recalled);
    }

    // Takes strip m through an ill-conditioned chunk. Working on one strip at a time leaves
    // registers for the low terms, but only if each strip loads T again. The caller ensures that by
    // hiding the stage's address from the compiler.
    template <class Stage, class Share>
    DEVICE void advance_in_two_terms(const Stage &stage, int first_strip, int m, ByToken &recalled,
                                     Share share) {
        const Coefficients &coefficients = stage.coefficients;
        UNROLLED (d, KEY_BLOCKS) {
            const Fragment low = pack_two_terms<T>(state[m][d]).low;
            UNROLLED (e, 8)
                state[m][d].x[e] *= coefficients.diagonals.decay;
            UNROLLED (i, CHUNK_BLOCKS)
                multiply<T>(recalled[m][i], low, stage.k.template load<RIGHT>(i, d));
        }
        const LaneOrdered<RIGHT> *t_low = coefficients.diagonals.t_low;
        TwoTerms residual[CHUNK_BLOCKS];
        UNROLLED (i, CHUNK_BLOCKS) {
            residual[i] = pack_two_terms<T>(residual_of(stage, first_strip + m, i, recalled[m][i]));
            Accumulator u = {};
            UNROLLED (j, i + 1)
                multiply<T>(
                    u, residual[j],
                    TwoTerms{coefficients.t[lower(i, j)].load(), t_low[lower(i, j)].load()});
            share(m, i, u);
            const TwoTerms written = pack_two_terms<T>(
                scaled(u, ColumnFactors(coefficients.diagonals.key_write + i * BLOCK)));
            UNROLLED (d, KEY_BLOCKS)
                multiply<T>(state[m][d], written, stage.k.template load_transposed<RIGHT>(i, d));
        }
    }

    // Computes U = T residual, and written = (diag(exp(G_last - G)) U)^T.
    template <class Share>
    static DEVICE void solve(const Coefficients &coefficients, const PackedByToken &residual,
                             PackedByToken &written, Share share) {
        UNROLLED (i, CHUNK_BLOCKS) {
            Accumulator u[STRIPS] = {};
            UNROLLED (j, i + 1) {
                const Fragment t = coefficients.t[lower(i, j)].load();
                UNROLLED (m, STRIPS)
                    multiply<T>(u[m], residual[m][j], t);
            }
            const ColumnFactors factor(coefficients.diagonals.key_write + i * BLOCK);
            UNROLLED (m, STRIPS) {
                written[m][i] = pack<T>(scaled(u[m], factor));
                share(m, i, u[m]);
            }
        }
    }
};

#endif
