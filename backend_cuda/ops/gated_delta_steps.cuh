// The steps that carry a state through chunks (see gated_delta_chunked.cuh), which the walk and the
// summary share: loading a chunk into a stage of shared memory, and the serial chain on it.
#ifndef BACKEND_CUDA_OPS_GATED_DELTA_STEPS_CUH
#define BACKEND_CUDA_OPS_GATED_DELTA_STEPS_CUH

#include "backend_cuda/ops/gated_delta_chunked.cuh"
#include "backend_cuda/state_blocks.cuh"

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

// One of THREADS threads that fill stages with a leg's chunks.
template <class T, int KEYS, int COLUMNS, int THREADS, bool OUTPUTS>
class Loader {
    using Stage =
        std::conditional_t<OUTPUTS, OutputStage<KEYS, COLUMNS>, StateStage<KEYS, COLUMNS>>;

    const delta_call &c;
    const Leg &leg;
    const int thread;
    const int chunks;
    const int streamed; // chunks that are whole and aligned
    typename Tile<CHUNK, KEYS>::template Stream<THREADS> q, k;
    typename Tile<CHUNK, COLUMNS>::template Stream<THREADS> v;
    const Record *record;

    DEVICE Rows key_rows(const view &tensor, const span &tokens) const {
        return token_rows<T>(tensor, tokens, leg.head / c.group, 0, c.key_dim);
    }

    DEVICE Rows value_rows(const span &tokens) const {
        return token_rows<T>(c.v, tokens, leg.head, leg.first_column, c.value_dim);
    }

    DEVICE bool is_aligned() const {
        return key_rows(c.q, leg.tokens).has_whole_pieces() &&
               key_rows(c.k, leg.tokens).has_whole_pieces() &&
               value_rows(leg.tokens).has_whole_pieces();
    }

    DEVICE void start_tiles(int chunk, Stage &to) {
        if (chunk < streamed) {
            k.copy_next(to.k, thread);
            v.copy_next(to.v, thread);
            if constexpr (OUTPUTS)
                q.copy_next(to.q, thread);
            return;
        }
        const span tokens = cut(leg.tokens, chunk, CHUNK);
        to.k.template fill_slowly<THREADS>(key_rows(c.k, tokens), thread);
        to.v.template fill_slowly<THREADS>(value_rows(tokens), thread);
        if constexpr (OUTPUTS)
            to.q.template fill_slowly<THREADS>(key_rows(c.q, tokens), thread);
    }

  public:
    DEVICE Loader(const delta_call &call, const Leg &walked, int index)
        : c(call), leg(walked), thread(index), chunks(leg.chunks),
          streamed(is_aligned() ? int((leg.tokens.end - leg.tokens.begin) / CHUNK) : 0),
          q(key_rows(c.q, leg.tokens), thread), k(key_rows(c.k, leg.tokens), thread),
          v(value_rows(leg.tokens), thread), record(&record_of(c, leg.first_chunk, leg.head)) {}

    // Called with 0, 1, 2, ..., and on past the last chunk. Each call is one group of copies.
    DEVICE void start(int chunk, Stage &to) {
        constexpr int P_BYTES = sizeof record->p;
        if (chunk < chunks) {
            start_tiles(chunk, to);
            copy_bytes<sizeof(Coefficients), THREADS>(&to.coefficients, &record->coefficients,
                                                      thread);
            if (OUTPUTS && thread * 64 < P_BYTES)
                prefetch_to_l2(reinterpret_cast<const char *>(record->p) + thread * 64);
        }
        record += c.heads;
        commit_copies();
    }
};

// STRIPS strips of 16 columns of a state, in one warp's registers. Its blocks are transposed, with
// value columns as rows, so that each result is the next product's left side as it stands.
template <class T, int KEYS, int STRIPS>
struct StateWarp {
    static constexpr int KEY_BLOCKS = KEYS / BLOCK;
    using ByToken = Accumulator[STRIPS][CHUNK_BLOCKS];
    using PackedByToken = Fragment[STRIPS][CHUNK_BLOCKS];

    Accumulator state[STRIPS][KEY_BLOCKS];

    // recalled = (K S)^T, with `share(m, d, fragment)` for each block of S^T. The state also decays
    // here, where the products leave issue slots free, unless its low terms are still needed.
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

    // The rest of the chunk, with `share(m, i, u)` for each block of U^T.
    template <class Stage, class Share>
    DEVICE void advance(const Stage &stage, int first_strip, ByToken &recalled, Share share) {
        if (RARELY(stage.coefficients.diagonals.t_low)) {
            UNROLLED (m, STRIPS)
                advance_in_two_terms((&stage)[uniform(0)], first_strip, m, recalled, share);
            return;
        }
        PackedByToken residual;
        PackedByToken carried;
        UNROLLED (i, CHUNK_BLOCKS)
            UNROLLED (m, STRIPS)
                residual[m][i] = pack<T>(residual_of(stage, first_strip + m, i, recalled[m][i]));
        solve(stage.coefficients, residual, carried, share);
        UNROLLED (i, CHUNK_BLOCKS)
            UNROLLED (d, KEY_BLOCKS) {
                const Fragment k = stage.k.template load_transposed<RIGHT>(i, d);
                UNROLLED (m, STRIPS)
                    multiply<T>(state[m][d], carried[m][i], k);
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

    // Strip m of an ill-conditioned chunk. One strip at a time leaves registers for the low terms,
    // provided that each loads T again: its stage is a new value to the compiler.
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
        const Parked<RIGHT> *t_low = coefficients.diagonals.t_low;
        TwoTerms residual[CHUNK_BLOCKS];
        UNROLLED (i, CHUNK_BLOCKS) {
            residual[i] = pack_two_terms<T>(residual_of(stage, first_strip + m, i, recalled[m][i]));
            Accumulator u = {};
            UNROLLED (j, i + 1)
                multiply<T>(
                    u, residual[j],
                    TwoTerms{coefficients.t[lower(i, j)].load(), t_low[lower(i, j)].load()});
            share(m, i, u);
            const TwoTerms carried = pack_two_terms<T>(
                scaled(u, ColumnFactors(coefficients.diagonals.carry + i * BLOCK)));
            UNROLLED (d, KEY_BLOCKS)
                multiply<T>(state[m][d], carried, stage.k.template load_transposed<RIGHT>(i, d));
        }
    }

    // U = T residual, and carried = (diag(exp(G_last - G)) U)^T
    template <class Share>
    static DEVICE void solve(const Coefficients &coefficients, const PackedByToken &residual,
                             PackedByToken &carried, Share share) {
        UNROLLED (i, CHUNK_BLOCKS) {
            Accumulator u[STRIPS] = {};
            UNROLLED (j, i + 1) {
                const Fragment t = coefficients.t[lower(i, j)].load();
                UNROLLED (m, STRIPS)
                    multiply<T>(u[m], residual[m][j], t);
            }
            const ColumnFactors factor(coefficients.diagonals.carry + i * BLOCK);
            UNROLLED (m, STRIPS) {
                carried[m][i] = pack<T>(scaled(u[m], factor));
                share(m, i, u[m]);
            }
        }
    }
};

#endif
