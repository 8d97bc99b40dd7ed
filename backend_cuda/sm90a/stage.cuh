// One chunk of one head in shared memory, as a walk on Hopper needs it.
#ifndef BACKEND_CUDA_SM90A_STAGE_CUH
#define BACKEND_CUDA_SM90A_STAGE_CUH

#include "backend_cuda/sm90a/engine.cuh"
#include "backend_cuda/triangles.cuh"

constexpr int MOST_GROUPS = 2; // that walk in one block, each with a panel of columns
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

    // Calls move(shared address, global address, exists) for this thread's part of rows that are
    // made of aligned halves of pieces. A warp takes every fourth row, so that little changes
    // between them.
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

    // A warp fills the rows that it drains, so a stage's values need no barrier between the two.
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

// The right side of products of one form. Its blocks above the diagonal are cleared once.
template <Form FORM>
struct Triangle {
    using Runs = TriangleRuns<FORM == TRANSPOSED>;
    Stored<f16> blocks[CHUNK_BLOCKS][CHUNK_BLOCKS]; // by run; of either type

    DEVICE void clear() {
        for (unsigned at = threadIdx.x; at < sizeof blocks / PIECE; at += blockDim.x)
            reinterpret_cast<uint4 *>(blocks)[at] = {};
    }

    // By one thread.
    DEVICE void load(const void *record, Signal &arrived) {
        constexpr int BYTES = sizeof(Stored<f16>);
        arrived.expect_bytes(TRIANGLE * BYTES);
        UNROLLED (run, CHUNK_BLOCKS)
            load_bytes(&blocks[run][Runs::first(run)],
                       static_cast<const char *>(record) + Runs::before(run) * BYTES,
                       Runs::length(run) * BYTES, arrived);
    }

    DEVICE void store(int i, int j, const Fragment &block) {
        (FORM == TRANSPOSED ? blocks[j][i] : blocks[i][j]).store(Runs::in_order(block));
    }
};

template <Form FORM>
DEVICE uint64_t describe(const Triangle<FORM> &triangle, int k) {
    return describe(triangle.blocks[0][0]) + k * sizeof triangle.blocks[0] / PIECE;
}

template <class Diagonals, Form FORM, int KEYS>
struct WalkStage {
    static constexpr int DEPTH = KEYS / PANEL;
    Panels<DEPTH> q;
    Panels<DEPTH> k;
    Panels<MOST_GROUPS> values;
    Triangle<FORM> solve;
    Triangle<FORM> p;
    Diagonals diagonals;
    Signal filled; // all of the chunk is there
    Signal spent;  // its results have replaced its values

    DEVICE void open(int filling_threads, int helping_threads, int walking_threads) {
        filled.expect(filling_threads + helping_threads);
        spent.expect(walking_threads);
    }
};

#endif
