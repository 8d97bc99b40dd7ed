// 3xTF32: products of 16x16 blocks at f32 accuracy on tensor cores. Each operand is split into a
// TF32 value and its remainder, and three TF32 products give all but the last few bits of the f32
// product (Ootomo and Yokota, arXiv:2203.03341).
#ifndef BACKEND_CUDA_PRIMITIVES_TF32X3_CUH
#define BACKEND_CUDA_PRIMITIVES_TF32X3_CUH

#include "backend_cuda/primitives/tile.cuh"

// The two terms of an operand, with its elements in the places of an Accumulator's.
struct Split {
    uint32_t high[8];
    uint32_t low[8];
};

DEVICE Split split(const Accumulator &a) {
    constexpr uint32_t TF32_BITS = 0xffffe000;
    Split s;
    UNROLLED (e, 8) {
        s.high[e] = __float_as_uint(a.x[e]) & TF32_BITS;
        s.low[e] = __float_as_uint(a.x[e] - __uint_as_float(s.high[e]));
    }
    return s;
}

// The instruction numbers the summed axis in a different order from an Accumulator. That does not
// matter, because both operands use the same order.
DEVICE void multiply_tf32(Accumulator &c, const uint32_t (&a)[8], const uint32_t (&b)[8]) {
    UNROLLED (depth, 2)
        UNROLLED (half, 2) {
            float *x = c.x + 4 * half;
            const uint32_t *left = a + 4 * depth;
            const uint32_t *right = b + 4 * depth + 2 * half;
            asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, "
                "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3])
                : "r"(left[0]), "r"(left[2]), "r"(left[1]), "r"(left[3]), "r"(right[0]),
                  "r"(right[1]));
        }
}

// Returns a b^T. Tensor cores truncate as they accumulate, so callers add up long sums with
// ordinary additions.
DEVICE Accumulator product(const Split &a, const Split &b) {
    Accumulator c = {};
    multiply_tf32(c, a.low, b.high);
    multiply_tf32(c, a.high, b.low);
    multiply_tf32(c, a.high, b.high);
    return c;
}

DEVICE void add(Accumulator &to, const Accumulator &a) {
    UNROLLED (e, 8)
        to.x[e] += a.x[e];
}

// Loads a block of a row-major matrix whose rows are aligned to pairs of elements.
template <class T>
DEVICE Accumulator load_block(const T *corner, int pitch) {
    struct alignas(2 * sizeof(T)) Pair {
        T x[2];
    };
    Accumulator a;
    UNROLLED (i, 4) {
        const Pair pair =
            *reinterpret_cast<const Pair *>(corner + row_of(2 * i) * pitch + column_of(2 * i));
        a.x[2 * i] = float(pair.x[0]);
        a.x[2 * i + 1] = float(pair.x[1]);
    }
    return a;
}

template <class T>
DEVICE Accumulator load_block_transposed(const T *corner, int pitch) {
    Accumulator a;
    UNROLLED (e, 8)
        a.x[e] = float(corner[column_of(e) * pitch + row_of(e)]);
    return a;
}

constexpr int PADDING =
    8; // elements after each row in shared memory, to spread them over the banks

// Has THREADS threads start copying rows into shared memory, with zeros where `rows` has nothing.
template <int THREADS, class T, int ROWS, int PITCH>
DEVICE void fill_rows(T (&to)[ROWS][PITCH], const Rows &rows, int thread = int(threadIdx.x)) {
    constexpr int PIECES = (PITCH - PADDING) * sizeof(T) / PIECE;
    constexpr int COPYING = ROWS * PIECES < THREADS ? ROWS * PIECES : THREADS;
    if (thread < COPYING)
        copy_rows<ROWS, PIECES, COPYING>(rows, thread, [&](int row, int piece) {
            return shared_address(to[row]) + piece * PIECE;
        });
}

// Does the same for one head of an activation. Rows of f32 can also be filled from f16, more
// slowly.
template <int THREADS, class T, int ROWS, int PITCH>
DEVICE void fill_rows(T (&to)[ROWS][PITCH], const view &from, const span &tokens, int head,
                      int column, int columns, int thread = int(threadIdx.x)) {
    if (sizeof(T) == 2 || from.dtype == LR_F32) {
        fill_rows<THREADS>(to, token_rows<T>(from, tokens, head, column, columns), thread);
        return;
    }
    constexpr int VEC4S = (PITCH - PADDING) / 4;
#pragma unroll 1
    for (int i = thread; i < ROWS * VEC4S; i += THREADS) {
        const int64_t t = tokens.begin + i / VEC4S;
        const int first = column + i % VEC4S * 4;
        const Vec4<f16> vec4 = load_vec4(element_at<f16>(from, tokens.row, t, head) + first,
                                         t < tokens.end ? columns - first : 0, from.alignment);
        UNROLLED (e, 4)
            to[i / VEC4S][i % VEC4S * 4 + e] = T(float(vec4.x[e]));
    }
}

// An accumulator in shared memory, in the order of its lanes.
struct LaneOrderedSum {
    float4 of_lane[2][WARP];

    DEVICE void store(const Accumulator &a) {
        UNROLLED (i, 2)
            of_lane[i][lane_index()] = {a.x[4 * i], a.x[4 * i + 1], a.x[4 * i + 2], a.x[4 * i + 3]};
    }

    DEVICE Accumulator load() const {
        const float4 a = of_lane[0][lane_index()];
        const float4 b = of_lane[1][lane_index()];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
};

#endif
