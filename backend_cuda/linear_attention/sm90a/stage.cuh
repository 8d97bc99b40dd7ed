// A pipeline stage of a state pass on Hopper: one chunk of one head in shared memory.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_SM90A_STAGE_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_SM90A_STAGE_CUH

#include "backend_cuda/linear_attention/intra_triangles.cuh"
#include "backend_cuda/primitives/tma.cuh"

// The consumer warpgroups of a block, each of which has one panel of columns.
constexpr int MOST_GROUPS = 2;
static_assert(CHUNK == PANEL);

// A chunk's rows of one tensor.
template <int COUNT>
struct Panels {
    static constexpr int PIECES = COUNT * Panel::PIECES;
    Panel panel[COUNT];

    DEVICE uint32_t place(int row, int piece) const {
        return panel[piece / Panel::PIECES].place(row, piece % Panel::PIECES);
    }

    template <Side SIDE>
    DEVICE Fragment load(int i, int j) const {
        return panel[j / PANEL_BLOCKS].template load<SIDE>(i, j % PANEL_BLOCKS);
    }

    // Calls move(shared address, global address, exists) for this thread's share of rows that are
    // aligned to 8 bytes. A warp takes every fourth row, so that few address bits change between
    // rows.
    template <class Move>
    DEVICE void for_each_half(const Rows &rows, Move move) const {
        constexpr int PERIOD = 8;                           // of the rows' swizzle
        constexpr int LANES = COUNT == 1 ? WARP / 2 : WARP; // along a row
        constexpr int AT_ONCE = GROUP_THREADS / LANES;      // rows
        const int top =
            int(threadIdx.x / WARP % GROUP_WARPS + threadIdx.x % WARP / LANES * GROUP_WARPS);
        UNROLLED (across, 2 * PIECES / LANES) {
            const unsigned own = across * LANES + threadIdx.x % LANES;
            const int count = int(own) * HALF_PIECE < rows.bytes ? rows.count - top : 0;
            char *address = const_cast<char *>(rows.first) + top * rows.pitch + own * HALF_PIECE;
            uint32_t first[PERIOD / AT_ONCE];
            UNROLLED (i, PERIOD / AT_ONCE)
                first[i] = place(top + i * AT_ONCE, int(own / 2)) + own % 2 * HALF_PIECE;
            UNROLLED (i, CHUNK / AT_ONCE) {
                const int row = i * AT_ONCE;
                move(first[row % PERIOD / AT_ONCE] + row / PERIOD * PERIOD * Panel::PIECES * PIECE,
                     address, row < count);
                address += AT_ONCE * rows.pitch;
            }
        }
    }

    // Copies rows in without TMA. A warp fills the same rows that it drains, so a stage's values
    // need no barrier between the two.
    DEVICE void fill(const Rows &rows) {
        if (rows.has_whole_halves())
            return for_each_half(rows, [](uint32_t to, const char *from, bool exists) {
                copy_async_if<HALF_PIECE>(exists, to, from);
            });
        const int warp = warp_index() % GROUP_WARPS;
        const Rows own = {rows.first + warp * rows.pitch, GROUP_WARPS * rows.pitch,
                          (rows.count - warp + GROUP_WARPS - 1) / GROUP_WARPS, rows.bytes,
                          rows.alignment};
        __syncwarp();
        copy_pieces<CHUNK / GROUP_WARPS, PIECES, WARP>(own, lane_index(), [&](int row, int piece) {
            return place(warp + row * GROUP_WARPS, piece);
        });
    }

    DEVICE void drain(const Rows &rows) const {
        for_each_half(rows, [](uint32_t from, char *to, bool exists) {
            store_pair_if(exists, to, *static_cast<const uint2 *>(__cvta_shared_to_generic(from)));
        });
    }
};

// Describes block k of the columns.
template <Form FORM, int COUNT>
DEVICE uint64_t describe(const Panels<COUNT> &panels, int k) {
    static_assert(FORM == TRANSPOSED);
    return describe<FORM>(panels.panel[0], k % PANEL_BLOCKS) +
           k / PANEL_BLOCKS * sizeof(Panel) / PIECE;
}

// A triangular matrix as the right operand of a wgmma. Its blocks above the diagonal are cleared
// once.
template <Form FORM>
struct Triangle {
    using Lines = TriangleLines<FORM == TRANSPOSED>;
    Stored<f16> blocks[CHUNK_BLOCKS][CHUNK_BLOCKS]; // by line, and of either 16-bit type

    DEVICE void clear() {
        for (unsigned at = threadIdx.x; at < sizeof blocks / PIECE; at += blockDim.x)
            reinterpret_cast<uint4 *>(blocks)[at] = {};
    }

    // Starts loading the triangle. One thread calls this.
    DEVICE void load(const void *intra, Mbarrier &arrived) {
        constexpr int BYTES = sizeof(Stored<f16>);
        arrived.expect_bytes(TRIANGLE * BYTES);
        UNROLLED (line, CHUNK_BLOCKS)
            tma_load_bytes(&blocks[line][Lines::first(line)],
                           static_cast<const char *>(intra) + Lines::before(line) * BYTES,
                           Lines::length(line) * BYTES, arrived);
    }

    DEVICE void store(int i, int j, const Fragment &block) {
        (FORM == TRANSPOSED ? blocks[j][i] : blocks[i][j]).store(Lines::in_order(block));
    }
};

template <Form FORM>
DEVICE uint64_t describe(const Triangle<FORM> &triangle, int k) {
    return describe(triangle.blocks[0][0]) + k * sizeof triangle.blocks[0] / PIECE;
}

template <class Diagonals, Form FORM, int KEYS>
struct PassStage {
    static constexpr int DEPTH = KEYS / PANEL;
    static constexpr int MOST_STAGES = 3;
    Panels<DEPTH> q;
    Panels<DEPTH> k;
    Panels<MOST_GROUPS> values;
    Triangle<FORM> solve;
    Triangle<FORM> p;
    Diagonals diagonals;
    Mbarrier full;  // the whole chunk has arrived
    Mbarrier empty; // the results have replaced the values

    DEVICE void clear() {
        solve.clear();
        p.clear();
    }

    DEVICE void open(int producer_threads, int helping_threads, int consumer_threads) {
        full.init(producer_threads + helping_threads);
        empty.init(consumer_threads);
    }
};

#endif
