// Blocks that one kernel stores for another, and operand types that let one source serve both the
// 16-bit products and 3xTF32.
#ifndef BACKEND_CUDA_PRIMITIVES_STORED_CUH
#define BACKEND_CUDA_PRIMITIVES_STORED_CUH

#include "backend_cuda/primitives/tf32x3.cuh"

template <class T>
constexpr bool IS_F32 = std::is_same_v<T, float>;

// An operand of a product, for inputs of type T.
template <class T>
using Operand = std::conditional_t<IS_F32<T>, Split, Fragment>;

template <class T>
DEVICE Operand<T> to_operand(const Accumulator &a) {
    if constexpr (IS_F32<T>)
        return split(a);
    else
        return pack<T>(a);
}

template <class T>
DEVICE Accumulator from_operand(const Operand<T> &operand) {
    if constexpr (IS_F32<T>) {
        Accumulator a;
        UNROLLED (e, 8)
            a.x[e] = __uint_as_float(operand.high[e]) + __uint_as_float(operand.low[e]);
        return a;
    } else {
        return unpack<T>(operand);
    }
}

// c += a b^T
template <class T>
DEVICE void multiply(Accumulator &c, const Split &a, const Split &b) {
    add(c, product(a, b));
}

DEVICE float dot(const Accumulator &a, const Accumulator &b) {
    float sums[2] = {};
    UNROLLED (e, 8)
        sums[e % 2] = fmaf(a.x[e], b.x[e], sums[e % 2]);
    return sums[0] + sums[1];
}

// A block in memory, as four row-major 8x8 quarters. A warp writes whole cache lines of it, and can
// read it from shared memory with or without a transpose.
template <class T>
struct alignas(PIECE) Stored {
    uint32_t quarter[4][WARP];

    DEVICE void store(const Fragment &f) {
        UNROLLED (i, 4)
            quarter[i][lane_index()] = f.pair[i];
    }

    DEVICE void store(const Accumulator &a) {
        store(pack<T>(a));
    }

    DEVICE Fragment load() const {
        const int lane = lane_index();
        return {{quarter[0][lane], quarter[1][lane], quarter[2][lane], quarter[3][lane]}};
    }

    DEVICE Accumulator values() const {
        return unpack<T>(load());
    }

    // Loads the block in one instruction, with its elements in the wrong places. Those are the same
    // for every block, so a sum of two blocks' elementwise products is still right.
    DEVICE Fragment load_permuted() const {
        return from_words<LEFT>(reinterpret_cast<const uint4 *>(this)[lane_index()]);
    }

    // Returns this lane's share of such a sum.
    DEVICE float lane_dot(const Stored &other) const {
        return dot(unpack<T>(load_permuted()), unpack<T>(other.load_permuted()));
    }

    template <Side SIDE>
    DEVICE Fragment load_transposed() const {
        const int own = lane_index() / 8;
        const int source = SIDE == RIGHT ? own : own % 2 * 2 + own / 2;
        uint4 w;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
                     : "r"(shared_address(&quarter[source][lane_index() % 8 * 4])));
        return from_words<SIDE>(w);
    }
};

template <>
struct alignas(PIECE) Stored<float> {
    float2 quarter[4][WARP];

    DEVICE void store(const Accumulator &a) {
        UNROLLED (i, 4)
            quarter[i][lane_index()] = {a.x[2 * i], a.x[2 * i + 1]};
    }

    DEVICE Accumulator values() const {
        Accumulator a;
        UNROLLED (i, 4) {
            const float2 pair = quarter[i][lane_index()];
            a.x[2 * i] = pair.x;
            a.x[2 * i + 1] = pair.y;
        }
        return a;
    }

    DEVICE float lane_dot(const Stored &other) const {
        return dot(values(), other.values());
    }

    DEVICE Accumulator transposed_values() const {
        Accumulator a;
        UNROLLED (e, 8)
            a.x[e] = reinterpret_cast<const float *>(
                quarter[e / 2 % 2 * 2 + e / 4])[column_of(e % 2) * 8 + row_of(0)];
        return a;
    }

    DEVICE Split load() const {
        return split(values());
    }

    template <Side>
    DEVICE Split load_transposed() const {
        return split(transposed_values());
    }
};

// A tile of f32 in shared memory, with the same loads as a Tile.
template <int ROWS, int COLUMNS>
struct alignas(PIECE) WideTile {
    float x[ROWS][COLUMNS + PADDING];

    DEVICE char *at(int row, int column) {
        return reinterpret_cast<char *>(&x[row][column]);
    }

    template <Side>
    DEVICE Split load(int i, int j) const {
        return split(load_block(&x[i * BLOCK][j * BLOCK], COLUMNS + PADDING));
    }

    template <Side>
    DEVICE Split load_transposed(int i, int j) const {
        return split(load_block_transposed(&x[i * BLOCK][j * BLOCK], COLUMNS + PADDING));
    }
};

template <class T, int ROWS, int COLUMNS>
using TileOf = std::conditional_t<IS_F32<T>, WideTile<ROWS, COLUMNS>, Tile<ROWS, COLUMNS>>;

// Has THREADS threads start filling either kind of tile with one head of an activation, from
// `column` on.
template <class T, int THREADS, class Filled>
DEVICE void fill_tile(Filled &to, const view &from, const span &tokens, int head, int column,
                      int columns, int thread) {
    if constexpr (IS_F32<T>)
        fill_rows<THREADS>(to.x, from, tokens, head, column, columns, thread);
    else
        to.template fill<THREADS>(token_rows<T>(from, tokens, head, column, columns), thread);
}

#endif
