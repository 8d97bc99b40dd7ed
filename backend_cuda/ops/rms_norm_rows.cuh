// How the gated norm's kernels share out rows. A row is one group of one token.
//
// A row belongs to part of a warp, or to a whole block. A row that is too wide for their registers
// is taken in slices.
#ifndef BACKEND_CUDA_OPS_RMS_NORM_ROWS_CUH
#define BACKEND_CUDA_OPS_RMS_NORM_ROWS_CUH

#include "backend_cuda/ops/rms_norm.h"
#include "backend_cuda/primitives/vec4.cuh"

constexpr int MOST_THREADS = 512;
constexpr int NARROW_THREADS = 128; // of a block whose rows each fit a warp

// The launch for lanes that hold `vec4s` of each slice, and take `run` tokens in turn.
struct RowGrid {
    int slices;
    int lanes;
    int threads;
    dim3 grid;

    RowGrid(const norm_call &c, int64_t vec4s, int run) {
        const int64_t wanted = ceil_div(c.width, 4 * vec4s);
        slices = int(ceil_div(wanted, MOST_THREADS));
        lanes =
            int(wanted <= WARP ? double_up(wanted, 1) : round_up(ceil_div(wanted, slices), WARP));
        threads = lanes > WARP ? lanes : NARROW_THREADS;
        grid = grid_of(ceil_div(ceil_div(c.tokens, run) * c.groups, threads / lanes));
    }
};

// A lane's part of one row. Which elements it has depends on the width alone, and so do the
// result's bits.
template <int VEC4S>
struct RowPart {
    int64_t index; // of the row's lanes, in the grid
    int64_t row;
    int64_t token;
    int group;
    // The elements from this lane's first to the row's end, or 0 past the last row.
    int left;
    int first;
    int row_lanes;
    // Where rows cannot be aligned, adjacent lanes take adjacent elements instead of vec4s.
    bool interleaved;

    // The lanes take `run` tokens in turn.
    DEVICE RowPart(const norm_call &c, int lanes, bool vec4s, int run)
        : row_lanes(lanes), interleaved(!vec4s && c.width % 4) {
        const int shift = row_lanes > WARP ? 31 : __ffs(row_lanes) - 1;
        index =
            block_index() * (row_lanes > WARP ? 1 : blockDim.x >> shift) + (threadIdx.x >> shift);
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

    // Calls `move(q, reference)` for each vec4 of a slice, in a row of type T whose first element
    // is `start`. The kernels are so short that address arithmetic could be their limit.
    template <class T, class Move>
    DEVICE void for_each_vec4(const view &v, int64_t start, int64_t stride, int slice,
                              Move move) const {
        constexpr bool STRIDED = IS_STRIDED<T> || std::is_same_v<T, Any>;
        const int size = STRIDED ? float_bytes(v.dtype) : int(sizeof(T));
        const int64_t step = STRIDED ? stride * size : size;
        const int apart = interleaved ? row_lanes : 1;
        int column = 4 * row_lanes * VEC4S * slice;
        char *at = v.data + start * size + (first + column) * step;
        UNROLLED (q, VEC4S) {
            const int count = v.data ? left - column : 0;
            move(q, Vec4Ref{at, apart * step, 0, v.dtype, (count + apart - 1) / apart});
            at += 4 * row_lanes * step;
            column += 4 * row_lanes;
        }
    }

    DEVICE int64_t in_token(const view &v) const {
        return row * v.strides[0] + token * v.strides[1] + group * v.strides[2];
    }

    template <class T>
    DEVICE void load(Loaded<T> (&to)[VEC4S], const view &v, int64_t start, int64_t stride,
                     int slice) const {
        for_each_vec4<T>(v, start, stride, slice,
                         [&](int q, const Vec4Ref &from) { to[q] = from.load<T>(); });
    }

    template <class T>
    DEVICE void store(const Vec4<float> (&from)[VEC4S], const view &v, int slice) const {
        for_each_vec4<T>(v, in_token(v), v.strides[3], slice,
                         [&](int q, const Vec4Ref &to) { to.store<T>(from[q]); });
    }
};

// Sums over a row's lanes. Consecutive calls alternate between buffers 0 and 1, and so need only
// one barrier each.
template <int COUNT>
DEVICE void sum_over_row(float (&x)[COUNT], int row_lanes, int buffer) {
    __shared__ float of_warp[2][MOST_THREADS / WARP][COUNT];
    for (int distance = min(row_lanes, WARP) / 2; distance; distance /= 2)
        UNROLLED (i, COUNT)
            x[i] += __shfl_xor_sync(ALL_LANES, x[i], distance);
    if (row_lanes <= WARP)
        return;
    UNROLLED (i, COUNT) {
        if (lane_index() == 0)
            of_warp[buffer][threadIdx.x / WARP][i] = x[i];
        x[i] = 0;
    }
    __syncthreads();
#pragma unroll 1
    for (int warp = 0; warp < row_lanes / WARP; warp++)
        UNROLLED (i, COUNT)
            x[i] += of_warp[buffer][warp][i];
}

#endif
