// One chunk of one head in shared memory, as a walk on Hopper needs it.
#ifndef BACKEND_CUDA_SM90A_STAGE_CUH
#define BACKEND_CUDA_SM90A_STAGE_CUH

#include "backend_cuda/sm90a/engine.cuh"
#include "backend_cuda/triangles.cuh"

constexpr int HALVES = 2; // panels across the keys, and across the most columns of a block
static_assert(CHUNK == PANEL && SM90A_KEYS == HALVES * PANEL);

// A chunk's rows of one tensor.
struct Panels {
    static constexpr int PIECES = HALVES * Panel::PIECES;
    Panel half[HALVES];

    DEVICE uint32_t place(int row, int piece) const {
        return half[piece / Panel::PIECES].place(row, piece % Panel::PIECES);
    }

    template <Side SIDE>
    DEVICE Fragment load(int i, int j) const {
        return half[j / PANEL_BLOCKS].load<SIDE>(i, j % PANEL_BLOCKS);
    }

    DEVICE void fill(const Rows &rows, int thread) {
        copy_rows<CHUNK, PIECES, GROUP_THREADS>(
            rows, thread, [this](int row, int piece) { return place(row, piece); });
    }

    // The rows are made of aligned halves of pieces. A warp takes a row at a time.
    DEVICE void drain(const Rows &rows) const {
        constexpr int AT_ONCE = 4;
        static_assert(2 * PIECES == WARP);
        const int own = lane_index();
        char *to = const_cast<char *>(rows.first) + warp_index() * rows.pitch + own * HALF_PIECE;
        __builtin_assume(__isGlobal(to));
        const bool exists = own * HALF_PIECE < rows.bytes;
#pragma unroll 1
        for (int first = warp_index(); first < rows.count; first += AT_ONCE * GROUP_WARPS) {
            uint2 halves[AT_ONCE];
            UNROLLED (i, AT_ONCE)
                halves[i] = static_cast<const uint2 *>(
                    __cvta_shared_to_generic(place(first + i * GROUP_WARPS, own / 2)))[own % 2];
            UNROLLED (i, AT_ONCE) {
                if (exists && first + i * GROUP_WARPS < rows.count)
                    *reinterpret_cast<uint2 *>(to) = halves[i];
                to += GROUP_WARPS * rows.pitch;
            }
        }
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

template <class Diagonals, Form FORM>
struct WalkStage {
    Panels q;
    Panels k;
    Panels values;
    Triangle<FORM> solve;
    Triangle<FORM> p;
    Diagonals diagonals;
    Signal filled; // all of the chunk is there
    Signal spent;  // its results have replaced its values

    DEVICE void open(int filling_threads, int walking_threads) {
        filled.expect(filling_threads);
        spent.expect(walking_threads);
    }
};

#endif
