// The gated delta rule's walk on Hopper, with one more warpgroup that makes each chunk's T, P and
// diagonals where they are needed. That spares a pass over q and k and the records' way through
// memory, but takes longer than a step of the walk: it pays once memory is the limit.
//
// Warp i makes block row i of both triangles. With L the matrix that T inverts, X (I + L) = I gives
// a row from right to left, out of its own earlier blocks:
//
//     X_ij = -(sum_{j<m<=i} X_im L_mj) X_jj
#define FRESH_LANES // four warpgroups leave no registers to spare

#include "backend_cuda/ops/gated_delta_gates.cuh"
#include "backend_cuda/sm90a/gated_delta_steps.cuh"

namespace {

template <int KEYS>
struct PreparedStage : WalkStage<Diagonals, TRANSPOSED, KEYS> {
    alignas(float2) float log2_decay[CHUNK]; // G, to base 2
    float beta[CHUNK];
    float q_norm[CHUNK]; // with `scale`
    float k_norm[CHUNK];
    Stored<f16> blocks[TRIANGLE]; // of X on the diagonal, and of L below it
    Signal arrived;               // q, k and the gates have
    Signal measured;              // and q's norms are there

    DEVICE void open(int filling_threads, int helping_threads, int walking_threads) {
        PreparedStage::WalkStage::open(filling_threads, 0, walking_threads);
        arrived.expect(GROUP_THREADS + helping_threads);
        measured.expect(GROUP_THREADS);
    }
};

// A Supplier, as walk.cuh has them.
template <class Walker>
class Preparer {
  public:
    static constexpr int LOADING_REGISTERS = 32;
    static constexpr int OWN_REGISTERS = 80;

  private:
    using T = typename Walker::T;
    using Stage = typename Walker::Stage;
    using Keys = Panels<Stage::DEPTH>;

    const int i = warp_index() % GROUP_WARPS;

    static DEVICE void start_overlaps(Sums &row, const Keys &left, const Keys &k) {
        UNROLLED (h, Stage::DEPTH)
            start_product<T>(row, left.panel[h], k.panel[h], h ? FROM_SUMS : FROM_ZERO);
    }

    // Calls `write(j, block)` for the blocks of a row of overlaps, weighed.
    template <class Write>
    DEVICE void weigh_row(const Stage &stage, const Sums &row, const RowFactors &factor,
                          Write write) const {
        UNROLLED (j, CHUNK_BLOCKS)
            if (j <= i) {
                Accumulator block = row[j];
                weigh_block(block, i, j, factor, stage.k_norm, stage.log2_decay);
                write(j, block);
            }
    }

    // Shares the row of L, and returns its block on the diagonal.
    DEVICE Accumulator share_row(Stage &stage, const Sums &row) const {
        const RowFactors beta(stage.beta + i * BLOCK);
        const RowFactors norm(stage.k_norm + i * BLOCK);
        Accumulator diagonal = {};
        weigh_row(stage, row, {beta.of[0] * norm.of[0], beta.of[1] * norm.of[1]},
                  [&](int j, const Accumulator &block) {
                      if (j < i)
                          stage.blocks[lower(i, j)].store(block);
                      diagonal = block;
                  });
        return diagonal;
    }

    // `x` starts as X_ii.
    DEVICE void substitute(Stage &stage, Accumulator x) const {
        Accumulator sums[CHUNK_BLOCKS] = {};
        UNROLLED (back, CHUNK_BLOCKS) {
            const int m = CHUNK_BLOCKS - 1 - back;
            if (m > i)
                continue;
            if (m < i) {
                x = {};
                multiply<f16>(x, pack<f16>(sums[m], -1),
                              stage.blocks[lower(m, m)].template load_transposed<RIGHT>());
            }
            UNROLLED (j, m)
                multiply<f16>(sums[j], pack<f16>(x),
                              stage.blocks[lower(m, j)].template load_transposed<RIGHT>());
            stage.solve.store(i, m, pack<T>(scaled(x, ColumnFactors(stage.beta + m * BLOCK))));
        }
    }

  public:
    static DEVICE Signal &arrival(Stage &stage) {
        return stage.arrived;
    }

    // By the loading warpgroup, whose first warp is busy with the rows.
    static DEVICE void begin(const delta_call &c, const Leg &leg, int chunk, Stage &stage) {
        const span tokens = cut(leg.tokens, chunk, CHUNK);
        if (warp_index() == 1)
            reinterpret_cast<float2 *>(stage.beta)[lane_index()] =
                load_gates(c.beta, tokens, leg.head);
        if (warp_index() == 2)
            reinterpret_cast<float2 *>(stage.log2_decay)[lane_index()] =
                running_log2_decay(load_gates(c.log_decay, tokens, leg.head));
    }

    // By the loading warpgroup too. Finding k's norms as well would make it the slowest.
    static DEVICE void follow(const delta_call &c, Stage &stage, unsigned round, bool helped) {
        helped ? stage.arrived.arrive() : stage.arrived.arrive_with_copies();
        stage.arrived.await(round);
        find_norms<T, Stage::DEPTH * PANEL>(stage.q, warp_index(), c.l2norm, L2_EPSILON, c.scale,
                                            stage.q_norm);
        stage.measured.arrive();
    }

    DEVICE void complete(const delta_call &c, Stage &stage, unsigned round) const {
        stage.arrived.await(round);
        expose_to_products();
        Sums row = {};
        start_overlaps(row, stage.k, stage.k);
        await_product<0>(row);
        float2 squares = {};
        UNROLLED (j, CHUNK_BLOCKS) {
            const float2 own = diagonal_of(row[j]);
            squares = {j == i ? own.x : squares.x, j == i ? own.y : squares.y};
        }
        write_norms(squares, i, c.l2norm, L2_EPSILON, 1, stage.k_norm);
        meet_some<GROUP_THREADS, 2>();

        const Accumulator l = share_row(stage, row);
        start_overlaps(row, stage.q, stage.k);
        const Accumulator x = invert_block(l);
        stage.blocks[lower(i, i)].store(x);
        stage.measured.await(round);
        await_product<0>(row);
        weigh_row(stage, row, RowFactors(stage.q_norm + i * BLOCK),
                  [&](int j, const Accumulator &block) { stage.p.store(i, j, pack<T>(block)); });
        if (i == 0)
            write_diagonals(stage.diagonals, stage.log2_decay, stage.q_norm, stage.k_norm);
        meet_some<GROUP_THREADS, 2>();

        substitute(stage, x);
        stage.filled.arrive();
    }
};

} // namespace

cudaError_t launch_delta_fused_sm90a(const delta_call *call, cudaStream_t stream) {
    return with_instance(*call, [&](auto type, auto keys) {
        if constexpr (keys < MAX_TILE_KEYS)
            return launch_walk<Forward<decltype(type), false, PreparedStage<keys>, Preparer>>(
                *call, stream);
        else
            return cudaErrorInvalidValue;
    });
}
