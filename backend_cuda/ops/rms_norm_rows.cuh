// How the gated norm's kernels share out rows, each of which is one group of one token.
//
// A team of lanes owns a row: part of a warp, or a whole block. A row too wide for its registers is
// taken in pieces.
#ifndef BACKEND_CUDA_OPS_RMS_NORM_ROWS_CUH
#define BACKEND_CUDA_OPS_RMS_NORM_ROWS_CUH

#include "backend_cuda/four.cuh"
#include "backend_cuda/ops/rms_norm.h"

constexpr int MOST_THREADS = 512;
constexpr int NARROW_THREADS = 128; // of a block whose teams are within warps

// For lanes that hold so many quads of a piece, and teams that take `run` tokens.
struct Teams {
    int pieces;
    int lanes;
    int threads;
    dim3 grid;

    Teams(const norm_call &c, int64_t quads, int run) {
        const int64_t wanted = divide_up(c.width, 4 * quads);
        pieces = int(divide_up(wanted, MOST_THREADS));
        lanes =
            int(wanted <= WARP ? double_up(wanted, 1) : round_up(divide_up(wanted, pieces), WARP));
        threads = lanes > WARP ? lanes : NARROW_THREADS;
        grid = grid_of(divide_up(divide_up(c.tokens, run) * c.groups, threads / lanes));
    }
};

// A lane's part of one row. Which elements it has depends on the width alone, and so do the bits.
template <int QUADS>
struct RowPart {
    int64_t index; // of its team
    int64_t row;
    int64_t token;
    int group;
    int left; // elements from its first to the row's end; none past the last row
    int first;
    int team;
    bool interleaved; // where rows cannot be aligned, adjacent lanes take adjacent elements, not
                      // quads

    // The team takes `run` tokens in turn.
    DEVICE RowPart(const norm_call &c, int lanes, bool quads, int run)
        : team(lanes), interleaved(!quads && c.width % 4) {
        const int shift = team > WARP ? 31 : __ffs(team) - 1;
        index = block_index() * (team > WARP ? 1 : blockDim.x >> shift) + (threadIdx.x >> shift);
        const int64_t number = index / c.groups * run;
        row = number < c.time ? 0 : number / c.time;
        token = number - row * c.time;
        group = int(index % c.groups);
        first = int(threadIdx.x & ((1U << shift) - 1)) * (interleaved ? 1 : 4);
        left = number < c.tokens ? c.width - first : 0;
    }

    DEVICE void next_token(const norm_call &c) {
        if (++token == c.time) {
            token = 0;
            left = ++row * c.time < c.tokens ? left : 0;
        }
    }

    // Calls `move(q, four)` for each quad of a piece, in a row of type T whose first element is
    // `start`. This kernel is so short that arithmetic on addresses could bound it.
    template <class T, class Move>
    DEVICE void for_each_quad(const view &v, int64_t start, int64_t stride, int piece,
                              Move move) const {
        constexpr bool STRIDED = IS_LOOSE<T> || std::is_same_v<T, Any>;
        const int size = STRIDED ? float_bytes(v.dtype) : int(sizeof(T));
        const int64_t step = STRIDED ? stride * size : size;
        const int apart = interleaved ? team : 1;
        int column = 4 * team * QUADS * piece;
        char *at = v.data + start * size + (first + column) * step;
        UNROLLED (q, QUADS) {
            const int count = v.data ? left - column : 0;
            move(q, Four{at, apart * step, 0, v.dtype, (count + apart - 1) / apart});
            at += 4 * team * step;
            column += 4 * team;
        }
    }

    DEVICE int64_t in_token(const view &v) const {
        return row * v.strides[0] + token * v.strides[1] + group * v.strides[2];
    }

    template <class T>
    DEVICE void load(Loaded<T> (&to)[QUADS], const view &v, int64_t start, int64_t stride,
                     int piece) const {
        for_each_quad<T>(v, start, stride, piece,
                         [&](int q, const Four &from) { to[q] = from.load<T>(); });
    }

    template <class T>
    DEVICE void store(const Quad<float> (&from)[QUADS], const view &v, int piece) const {
        for_each_quad<T>(v, in_token(v), v.strides[3], piece,
                         [&](int q, const Four &to) { to.store<T>(from[q]); });
    }
};

// Calls that follow each other take turns, 0 and 1, and so need only one barrier each.
template <int COUNT>
DEVICE void sum_over_team(float (&x)[COUNT], int team, int turn) {
    __shared__ float of_warp[2][MOST_THREADS / WARP][COUNT];
    for (int distance = min(team, WARP) / 2; distance; distance /= 2)
        UNROLLED (i, COUNT)
            x[i] += __shfl_xor_sync(ALL_LANES, x[i], distance);
    if (team <= WARP)
        return;
    UNROLLED (i, COUNT) {
        if (lane_index() == 0)
            of_warp[turn][threadIdx.x / WARP][i] = x[i];
        x[i] = 0;
    }
    __syncthreads();
#pragma unroll 1
    for (int warp = 0; warp < team / WARP; warp++)
        UNROLLED (i, COUNT)
            x[i] += of_warp[turn][warp][i];
}

#endif
