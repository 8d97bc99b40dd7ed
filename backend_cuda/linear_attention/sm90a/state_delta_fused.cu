// The delta rule's state pass on Hopper, fused with its intra-chunk pass. One more warpgroup
// computes each chunk's T, P and diagonals in shared memory. That saves a pass over q and k, and
// the round trip of those results through global memory. It also takes longer than a step of the
// state pass, so it pays only once memory is the limit.
//
// Warp i computes block row i of T and block column i of P, so that each has five blocks. With L
// the matrix that T inverts, X (I + L) = I gives a row from right to left, out of its own earlier
// blocks:
//
//     X_ij = -(sum_{j<m<=i} X_im L_mj) X_jj
//
// Whether the chunk is ill-conditioned is known only once all rows of L exist. If it is, the warps
// compute L again, in two terms.
#define FRESH_LANES // four warpgroups leave no registers to spare

#include "backend_cuda/linear_attention/gates_delta.cuh"
#include "backend_cuda/linear_attention/sm90a/state_delta.cuh"

namespace {

template <int KEYS>
struct FusedStage : PassStage<Diagonals, TRANSPOSED, KEYS> {
    alignas(float2) float log2_decay[CHUNK]; // G, to base 2
    float beta[CHUNK];
    float q_norm[CHUNK]; // with `scale`
    float k_norm[CHUNK];
    alignas(PIECE) LaneOrdered<RIGHT> t_low[TRIANGLE];
    Mbarrier arrived;  // q, k and the gates have arrived
    Mbarrier measured; // q's norms have been written

    DEVICE void open(int producer_threads, int helping_threads, int consumer_threads) {
        FusedStage::PassStage::open(producer_threads, 0, consumer_threads);
        arrived.init(GROUP_THREADS + helping_threads);
        measured.init(GROUP_THREADS);
    }
};

// What the intra-chunk warps share about their current chunk: X on the diagonal, and L below it.
struct Substitution {
    Stored<f16> high[TRIANGLE];
    Stored<f16> low[TRIANGLE];
    Conditioning rows[CHUNK_BLOCKS];

    template <bool TWO_TERMS>
    DEVICE void store(int i, int j, const Accumulator &block) {
        const TwoTerms terms = pack_two_terms<f16>(block);
        high[lower(i, j)].store(terms.high);
        if (TWO_TERMS)
            low[lower(i, j)].store(terms.low);
    }

    template <bool TWO_TERMS>
    DEVICE Terms<TWO_TERMS> load_transposed(int i, int j) const {
        const Fragment first = high[lower(i, j)].load_transposed<RIGHT>();
        if constexpr (TWO_TERMS)
            return {first, low[lower(i, j)].load_transposed<RIGHT>()};
        else
            return first;
    }

    DEVICE bool is_ill_conditioned() const {
        Conditioning sums = rows[0];
        UNROLLED (i, CHUNK_BLOCKS - 1)
            sums.add(rows[i + 1]);
        return sums.is_ill();
    }
};

DEVICE Substitution &substitution() {
    __shared__ Substitution shared;
    return shared;
}

// An IntraProducer (see state_pass.cuh) that computes the results instead of loading them.
template <class Consumer>
class FusedIntra {
  public:
    static constexpr int PRODUCER_REGISTERS = 32;
    static constexpr int OWN_REGISTERS = 80;
    static constexpr bool TAKES_TURNS = false; // there is room for only one Substitution

  private:
    using T = typename Consumer::T;
    using Stage = typename Consumer::Stage;
    using Keys = Panels<Stage::DEPTH>;

    const int i = warp_index() % GROUP_WARPS;

    static DEVICE void find_gram(Sums &row, const Keys &k) {
        UNROLLED (h, Stage::DEPTH)
            issue_shared_gemm<T, PLAIN, TRANSPOSED>(row, k.panel[h], k.panel[h],
                                                    h ? FROM_SUMS : FROM_ZERO);
        wait_gemm<0>(row);
    }

    // Stores this warp's column of P. A wgmma would wait for the warp with the longest row of L.
    DEVICE void write_column(Stage &stage) const {
#pragma unroll 1
        for (int j = i; j < CHUNK_BLOCKS; j++) {
            Accumulator block = {};
            UNROLLED (d, Stage::DEPTH * PANEL_BLOCKS)
                multiply<T>(block, stage.q.template load<LEFT>(j, d),
                            stage.k.template load<RIGHT>(i, d));
            weigh_block(block, j, i, RowFactors(stage.q_norm + j * BLOCK), stage.k_norm,
                        stage.log2_decay);
            stage.p.store(j, i, pack<T>(block));
        }
    }

    // Stores this warp's row of L to shared memory, and returns its diagonal block.
    template <bool TWO_TERMS>
    DEVICE Accumulator share_row(const Stage &stage, const Sums &row, Conditioning &sums) const {
        const RowFactors beta(stage.beta + i * BLOCK);
        const RowFactors norm(stage.k_norm + i * BLOCK);
        const RowFactors factor(beta.of[0] * norm.of[0], beta.of[1] * norm.of[1]);
        Accumulator diagonal = {};
        UNROLLED (j, CHUNK_BLOCKS)
            if (j <= i) {
                diagonal = row[j];
                weigh_block(diagonal, i, j, factor, stage.k_norm, stage.log2_decay);
                if (j < i) {
                    substitution().store<TWO_TERMS>(i, j, diagonal);
                    sums.add(diagonal, false);
                }
            }
        sums.add(diagonal, true);
        return diagonal;
    }

    // Computes this warp's row of T. `x` starts as X_ii.
    template <bool TWO_TERMS>
    DEVICE void substitute(Stage &stage, Accumulator x) const {
        const Substitution &shared = substitution();
        Accumulator sums[CHUNK_BLOCKS] = {};
        UNROLLED (back, CHUNK_BLOCKS) {
            const int m = CHUNK_BLOCKS - 1 - back;
            if (m > i)
                continue;
            if (m < i) {
                x = {};
                multiply<f16>(x, pack_terms<f16, TWO_TERMS>(sums[m], -1),
                              shared.load_transposed<TWO_TERMS>(m, m));
            }
            UNROLLED (j, m)
                multiply<f16>(sums[j], pack_terms<f16, TWO_TERMS>(x),
                              shared.load_transposed<TWO_TERMS>(m, j));
            const TwoTerms t = pack_two_terms<T>(scaled(x, ColumnFactors(stage.beta + m * BLOCK)));
            stage.solve.store(i, m, t.high);
            if (TWO_TERMS)
                stage.t_low[lower(i, m)].store(t.low);
        }
    }

    DEVICE void invert_in_two_terms(Stage &stage) const {
        Sums row = {};
        find_gram(row, stage.k);
        Conditioning known = {};
        const Accumulator x = invert_block<true>(share_row<true>(stage, row, known));
        substitution().store<true>(i, i, x);
        named_barrier<GROUP_THREADS, 2>();
        substitute<true>(stage, x);
    }

  public:
    static DEVICE Mbarrier &arrival(Stage &stage) {
        return stage.arrived;
    }

    // The producer warpgroup calls this. Its first warp is busy issuing TMA, so others load the
    // gates.
    template <class Acquire>
    static DEVICE void begin(const attention_call &c, const WorkTile &work_tile, int chunk,
                             Stage &stage, Acquire acquire) {
        acquire();
        const span tokens = cut(work_tile.tokens, chunk, CHUNK);
        if (warp_index() == 1)
            reinterpret_cast<float2 *>(stage.beta)[lane_index()] =
                load_betas(c, tokens, work_tile.head);
        if (warp_index() == 2)
            reinterpret_cast<float2 *>(stage.log2_decay)[lane_index()] =
                running_log2_decay(load_log_decays(c, tokens, work_tile.head));
    }

    // The producer warpgroup calls this too, and finds q's norms. Finding k's as well would make it
    // the slowest role.
    static DEVICE void follow(const attention_call &c, Stage &stage, unsigned phase, bool helped) {
        helped ? stage.arrived.arrive() : stage.arrived.arrive_with_copies();
        stage.arrived.wait(phase);
        find_norms<T, Stage::DEPTH * PANEL>(stage.q, warp_index(), c.l2norm, L2_EPSILON, c.scale,
                                            stage.q_norm);
        stage.measured.arrive();
    }

    DEVICE void complete(const attention_call &c, Stage &stage, unsigned phase) const {
        stage.arrived.wait(phase);
        fence_async_proxy();
        Sums row = {};
        find_gram(row, stage.k);
        float2 squares = {};
        UNROLLED (j, CHUNK_BLOCKS) {
            const float2 own = diagonal_of(row[j]);
            squares = {j == i ? own.x : squares.x, j == i ? own.y : squares.y};
        }
        write_norms(squares, i, c.l2norm, L2_EPSILON, 1, stage.k_norm);
        named_barrier<GROUP_THREADS, 2>();

        Conditioning sums = {};
        const Accumulator l = share_row<false>(stage, row, sums);
        const Accumulator x = invert_block<false>(l);
        substitution().store<false>(i, i, x);
        sums = sums.over_warp();
        if (lane_index() == 0)
            substitution().rows[i] = sums;
        stage.measured.wait(phase);
        write_column(stage);
        named_barrier<GROUP_THREADS, 2>();

        const bool ill = substitution().is_ill_conditioned();
        if (i == 0) {
            write_diagonals(stage.diagonals, stage.log2_decay, stage.q_norm, stage.k_norm);
            write_decay(stage.diagonals, stage.log2_decay, ill ? stage.t_low : nullptr);
        }
        if (RARELY(ill))
            invert_in_two_terms(stage);
        else
            substitute<false>(stage, x);
        stage.full.arrive();
    }
};

} // namespace

cudaError_t launch_delta_fused_sm90a(const attention_call *call, cudaStream_t stream) {
    return with_instance(*call, [&](auto type, auto keys) {
        if constexpr (keys < MAX_TILE_KEYS)
            return launch_state_pass<Forward<decltype(type), false, FusedStage<keys>, FusedIntra>>(
                *call, stream);
        else
            return cudaErrorInvalidValue;
    });
}
