// The tile primitives under every mma.sync kernel. Everything is made of 16x16 blocks:
//
//   Accumulator  a block of f32 in a warp's registers
//   Fragment     a block of f16 or bf16 in a warp's registers, in the same places
//   LaneOrdered  a fragment in memory, in the order of its lanes
//   Tile         rows of f16 or bf16 in shared memory
//
// There is one GEMM, c += a b^T. Because the two register layouts match, `pack` alone turns a
// result into an operand of the next GEMM.
#ifndef BACKEND_CUDA_PRIMITIVES_TILE_CUH
#define BACKEND_CUDA_PRIMITIVES_TILE_CUH

#include "backend_cuda/primitives/cp_async.cuh"

#include <type_traits>

constexpr int BLOCK = 16;

// Register i holds two neighbouring elements of a row, from the 8x8 quarter (i % 2, i / 2).
struct Fragment {
    uint32_t pair[4];
};

struct Accumulator {
    float x[8];
};

// These give the distance of a lane's element x[e] from its x[0].
DEVICE int row_step(int e) {
    return (e & 2) * 4;
}

DEVICE int column_step(int e) {
    return (e & 1) + (e & 4) * 2;
}

// These give the place of this lane's element x[e] in its block.
DEVICE int row_of(int e) {
    return lane_index() / 4 + row_step(e);
}

DEVICE int column_of(int e) {
    return lane_index() % 4 * 2 + column_step(e);
}

// Returns the index of block (i, j) among the blocks on and below the diagonal.
__host__ __device__ constexpr int lower(int i, int j) {
    return i * (i + 1) / 2 + j;
}

template <class T>
DEVICE uint32_t pack_pair(float low, float high) {
    uint32_t pair;
    if constexpr (std::is_same_v<T, f16>)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <class T>
DEVICE Fragment pack(const Accumulator &a, float factor = 1) {
    Fragment f;
    UNROLLED (i, 4)
        f.pair[i] = pack_pair<T>(a.x[2 * i] * factor, a.x[2 * i + 1] * factor);
    return f;
}

template <class T>
DEVICE Accumulator unpack(const Fragment &f) {
    Accumulator a;
    UNROLLED (i, 4) {
        if constexpr (std::is_same_v<T, f16>) {
            a.x[2 * i] = __half2float(__ushort_as_half(uint16_t(f.pair[i])));
            a.x[2 * i + 1] = __half2float(__ushort_as_half(uint16_t(f.pair[i] >> 16)));
        } else {
            a.x[2 * i] = __uint_as_float(f.pair[i] << 16);
            a.x[2 * i + 1] = __uint_as_float(f.pair[i] & 0xffff0000);
        }
    }
    return a;
}

#define MMA_16X8X16(types)                                                                         \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, " \
        "{%8, %9}, {%0, %1, %2, %3};"                                                              \
        : "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3])                                           \
        : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "r"(b.pair[half]),       \
          "r"(b.pair[half + 2]))

// c += a b^T
template <class T>
DEVICE void multiply(Accumulator &c, const Fragment &a, const Fragment &b) {
    UNROLLED (half, 2) {
        float *x = c.x + 4 * half;
        if constexpr (std::is_same_v<T, f16>)
            MMA_16X8X16("f16.f16");
        else
            MMA_16X8X16("bf16.bf16");
    }
}

DEVICE Fragment transpose(const Fragment &f) {
    Fragment t;
    UNROLLED (i, 4)
        asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
            : "=r"(t.pair[i])
            : "r"(f.pair[i % 2 * 2 + i / 2]));
    return t;
}

// One factor for each row, or each column, of a block. A lane holds the ones that it needs.
struct RowFactors {
    float of[2];

    DEVICE RowFactors(float upper, float below) : of{upper, below} {}
    DEVICE explicit RowFactors(const float *factors) : of{factors[row_of(0)], factors[row_of(2)]} {}

    DEVICE float operator[](int e) const {
        return of[e / 2 % 2];
    }
};

struct ColumnFactors {
    float2 of[2];

    ColumnFactors() = default;
    DEVICE explicit ColumnFactors(const float *factors)
        : of{*reinterpret_cast<const float2 *>(factors + column_of(0)),
             *reinterpret_cast<const float2 *>(factors + column_of(4))} {}

    DEVICE float operator[](int e) const {
        return e % 2 ? of[e / 4].y : of[e / 4].x;
    }
};

template <class Factors>
DEVICE Accumulator scaled(Accumulator a, const Factors &factors) {
    UNROLLED (e, 8)
        a.x[e] *= factors[e];
    return a;
}

// The side of a GEMM that a fragment is meant for. The hardware wants the right operand's two
// middle registers swapped, and loading them in that order saves the moves.
enum Side { LEFT, RIGHT };

template <Side SIDE>
DEVICE Fragment from_words(const uint4 &w) {
    return SIDE == LEFT ? Fragment{{w.x, w.y, w.z, w.w}} : Fragment{{w.x, w.z, w.y, w.w}};
}

template <Side SIDE>
struct LaneOrdered {
    uint4 of_lane[WARP];

    DEVICE void store(const Fragment &f) {
        const uint32_t *p = f.pair;
        of_lane[lane_index()] =
            SIDE == LEFT ? make_uint4(p[0], p[1], p[2], p[3]) : make_uint4(p[0], p[2], p[1], p[3]);
    }

    DEVICE Fragment load() const {
        return from_words<SIDE>(of_lane[lane_index()]);
    }
};

template <int ROWS, int COLUMNS>
struct alignas(128) Tile {
    static constexpr int PIECES = COLUMNS * 2 / PIECE;
    char bytes[ROWS * COLUMNS * 2];

    // Pieces are swizzled, so that the same piece of eight neighbouring rows covers every bank.
    static DEVICE int offset(int row, int piece) {
        const int twist = PIECES >= 8 ? row % 8 : row / (8 / PIECES) % PIECES;
        return (row * PIECES + (piece ^ twist)) * PIECE;
    }

    DEVICE uint32_t place(int row, int piece) const {
        return shared_address(bytes) + offset(row, piece);
    }

    // Returns the address of an element. This serves a tile in global memory too.
    DEVICE char *at(int row, int column) {
        return bytes + offset(row, column / 8) + column % 8 * 2;
    }

    template <int THREADS>
    using Stream = RowStream<ROWS, PIECES, THREADS>;

    // Has THREADS threads start copying rows in, with zeros where `rows` has nothing.
    template <int THREADS>
    DEVICE void fill(const Rows &rows, int thread) {
        if (rows.has_whole_pieces() && rows.count == ROWS)
            Stream<THREADS>(rows, thread).copy_next(*this, thread);
        else
            fill_slowly<THREADS>(rows, thread);
    }

    template <int THREADS>
    DEVICE void fill_slowly(const Rows &rows, int thread) {
        copy_rows<ROWS, PIECES, THREADS>(rows, thread,
                                         [this](int row, int piece) { return place(row, piece); });
    }

    // Loads block (i, j).
    template <Side SIDE>
    DEVICE Fragment load(int i, int j) const {
        uint4 w;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
                     : "r"(quarter_row(i, j, SIDE == LEFT)));
        return from_words<SIDE>(w);
    }

    // Loads the transpose of block (i, j).
    template <Side SIDE>
    DEVICE Fragment load_transposed(int i, int j) const {
        uint4 w;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
                     : "r"(quarter_row(i, j, SIDE == RIGHT)));
        return from_words<SIDE>(w);
    }

    // Lanes 8 q to 8 q + 7 address the rows of quarter q, counted down or across the block. Written
    // this way, a lane keeps one address for the whole tile.
    DEVICE uint32_t quarter_row(int i, int j, bool down) const {
        const int quarter = lane_index() / 8;
        const int row = lane_index() % 8 + 8 * (down ? quarter % 2 : quarter / 2);
        const uint32_t corner = place(row, down ? quarter / 2 : quarter % 2);
        return (corner ^ j % 4 * 2 * PIECE) + (i * BLOCK * PIECES + j / 4 * 8) * PIECE;
    }
};

#endif
