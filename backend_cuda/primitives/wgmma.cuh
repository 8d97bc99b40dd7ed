// Hopper's asynchronous GEMMs (wgmma), which the four warps of a warpgroup issue together. Nearly
// all are 64x64x64, on these types:
//
//   Sums    a matrix of f32 in registers, of which each warp holds 16 rows
//   Packed  the same in f16 or bf16, as the left operand
//   Panel   either operand, in shared memory
#ifndef BACKEND_CUDA_PRIMITIVES_WGMMA_CUH
#define BACKEND_CUDA_PRIMITIVES_WGMMA_CUH

#include "backend_cuda/primitives/pipeline.cuh"
#include "backend_cuda/primitives/stored.cuh"
#include "backend_cuda/primitives/two_terms.cuh"

constexpr int PANEL = GROUP_WARPS * BLOCK;
constexpr int PANEL_BLOCKS = PANEL / BLOCK;

using Sums = Accumulator[PANEL_BLOCKS];

struct Packed {
    Fragment block[PANEL_BLOCKS];
};

// Stores the transpose of a fragment as block (i, j).
template <int ROWS, int COLUMNS>
DEVICE void store_transposed(Tile<ROWS, COLUMNS> &tile, int i, int j, const Fragment &f) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(tile.quarter_row(i, j, false)), "r"(f.pair[0]), "r"(f.pair[1]),
                   "r"(f.pair[2]), "r"(f.pair[3])
                 : "memory");
}

// At this width and alignment, a Tile's swizzle is the 128-byte swizzle of wgmma and TMA.
struct alignas(8 * PANEL * 2) Panel : Tile<PANEL, PANEL> {
    // Loads the transpose of this warp's strip of columns.
    DEVICE Packed load_strip(int strip) const {
        Packed rows;
        UNROLLED (i, PANEL_BLOCKS)
            rows.block[i] = load_transposed<LEFT>(i, strip);
        return rows;
    }

    DEVICE void store_strip(int strip, const Packed &rows) {
        UNROLLED (i, PANEL_BLOCKS)
            store_transposed(*this, i, strip, rows.block[i]);
    }
};

// The compiler does not know that a wgmma goes on using its registers. Pinning them stops it from
// moving their arithmetic past the start of a GEMM, or back before the wait for one.
template <int BLOCKS>
DEVICE void pin(Accumulator (&sums)[BLOCKS]) {
    UNROLLED (i, BLOCKS)
        UNROLLED (e, 8)
            asm volatile("" : "+f"(sums[i].x[e]));
}

DEVICE void pin(Fragment &fragment) {
    UNROLLED (e, 4)
        asm volatile("" : "+r"(fragment.pair[e]));
}

template <class T>
DEVICE Packed pack(const Sums &sums, float factor = 1) {
    Packed packed;
    UNROLLED (i, PANEL_BLOCKS)
        packed.block[i] = pack<T>(sums[i], factor);
    return packed;
}

// Packs each `block(i)` into its two terms.
template <class T, class Block>
DEVICE void pack_two_terms(Packed &high, Packed &low, Block block) {
    UNROLLED (i, PANEL_BLOCKS) {
        const TwoTerms terms = pack_two_terms<T>(block(i));
        high.block[i] = terms.high;
        low.block[i] = terms.low;
    }
}

template <class T>
DEVICE Packed pack_low_terms(const Sums &sums) {
    Packed low;
    UNROLLED (i, PANEL_BLOCKS)
        low.block[i] = pack_two_terms<T>(sums[i]).low;
    return low;
}

// One factor for each column. Shared memory answers slowly while wgmma is reading it, so load these
// early.
struct Factors {
    ColumnFactors block[PANEL_BLOCKS];

    DEVICE explicit Factors(const float *x)
        : block{ColumnFactors(x), ColumnFactors(x + BLOCK), ColumnFactors(x + 2 * BLOCK),
                ColumnFactors(x + 3 * BLOCK)} {}
};

template <class T>
DEVICE Packed pack_scaled(const Sums &sums, const Factors &factors) {
    Packed packed;
    UNROLLED (i, PANEL_BLOCKS)
        packed.block[i] = pack<T>(scaled(sums[i], factors.block[i]));
    return packed;
}

DEVICE void scale(Sums &sums, const Factors &factors) {
    UNROLLED (i, PANEL_BLOCKS)
        sums[i] = scaled(sums[i], factors.block[i]);
}

DEVICE void scale(Sums &sums, float factor) {
    UNROLLED (i, PANEL_BLOCKS)
        UNROLLED (e, 8)
            sums[i].x[e] *= factor;
    pin(sums);
}

enum Form { PLAIN, TRANSPOSED };
enum Start { FROM_ZERO, FROM_SUMS };

#define BLOCK_REGISTERS(a)                                                                         \
    "+f"((a).x[0]), "+f"((a).x[1]), "+f"((a).x[2]), "+f"((a).x[3]), "+f"((a).x[4]),                \
        "+f"((a).x[5]), "+f"((a).x[6]), "+f"((a).x[7])

#define WGMMA_64X64X16(types, sides, ...)                                                          \
    asm volatile(                                                                                  \
        "{ .reg .pred adds; setp.ne.b32 adds, %32, 0;"                                             \
        "  wgmma.mma_async.sync.aligned.m64n64k16.f32." types                                      \
        "  {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16,"            \
        "   %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}," sides     \
        "; }"                                                                                      \
        : BLOCK_REGISTERS(c[0]), BLOCK_REGISTERS(c[1]), BLOCK_REGISTERS(c[2]),                     \
          BLOCK_REGISTERS(c[3])                                                                    \
        : "r"(int(start == FROM_SUMS)), __VA_ARGS__)

#define WGMMA(...)                                                                                 \
    if constexpr (std::is_same_v<T, f16>)                                                          \
        WGMMA_64X64X16("f16.f16", __VA_ARGS__);                                                    \
    else                                                                                           \
        WGMMA_64X64X16("bf16.bf16", __VA_ARGS__)

enum Swizzle : uint64_t { UNSWIZZLED, IN_128_BYTES, IN_64_BYTES };

// Builds the matrix descriptor of an operand in shared memory. `along` and `across` are the bytes
// between its 8x8 quarters, along the summed axis and across it. A swizzle implies one of them.
DEVICE uint64_t describe(const void *corner, Swizzle swizzle, uint64_t along, uint64_t across) {
    return swizzle << 62 | across / PIECE << 32 | along / PIECE << 16 |
           shared_address(corner) / PIECE % (1 << 14);
}

// Describes block k of a panel's rows, or of its columns if it is TRANSPOSED.
template <Form FORM>
DEVICE uint64_t describe(const Panel &panel, int k) {
    constexpr int EIGHT_ROWS = 8 * Panel::PIECES * PIECE;
    return describe(&panel, IN_128_BYTES, EIGHT_ROWS, EIGHT_ROWS) +
           k * (FORM == PLAIN ? 2 * EIGHT_ROWS : 2 * BLOCK) / PIECE;
}

// Describes four Stored blocks in a row, whose quarters are wgmma's core matrices.
template <class T>
DEVICE uint64_t describe(const Stored<T> &first) {
    return describe(&first, UNSWIZZLED, sizeof first.quarter[0], 2 * sizeof first.quarter[0]);
}

// The wgmma instructions between these two calls form one group, and are waited for together. Pin
// their registers first.
DEVICE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Issues one wgmma, which is 16 steps of the summed axis.
template <class T, Form FORM>
DEVICE void issue_wgmma(Sums &c, const Fragment &a, uint64_t b, Start start = FROM_SUMS) {
    WGMMA("{%33, %34, %35, %36}, %37, adds, 1, 1, %38", "r"(a.pair[0]), "r"(a.pair[1]),
          "r"(a.pair[2]), "r"(a.pair[3]), "l"(b), "n"(int(FORM == PLAIN)));
}

template <class T, Form LEFT_FORM, Form FORM>
DEVICE void issue_wgmma(Sums &c, uint64_t a, uint64_t b, Start start) {
    WGMMA("%33, %34, adds, 1, 1, %35, %36", "l"(a), "l"(b), "n"(int(LEFT_FORM == TRANSPOSED)),
          "n"(int(FORM == PLAIN)));
}

#define OPERANDS_AFTER_C                                                                           \
    "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "l"(b),                        \
        "n"(int(FORM == PLAIN)), "r"(int(start == FROM_SUMS))

#define NARROW_WGMMA(types)                                                                        \
    if constexpr (BLOCKS == 1)                                                                     \
        asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %14, 0;"                                \
                     "  wgmma.mma_async.sync.aligned.m64n16k16.f32." types                         \
                     "  {%0, %1, %2, %3, %4, %5, %6, %7},"                                         \
                     "  {%8, %9, %10, %11}, %12, adds, 1, 1, %13; }"                               \
                     : BLOCK_REGISTERS(c[0])                                                       \
                     : OPERANDS_AFTER_C);                                                          \
    else                                                                                           \
        asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %22, 0;"                                \
                     "  wgmma.mma_async.sync.aligned.m64n32k16.f32." types                         \
                     "  {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15},"   \
                     "  {%16, %17, %18, %19}, %20, adds, 1, 1, %21; }"                             \
                     : BLOCK_REGISTERS(c[0]), BLOCK_REGISTERS(c[1])                                \
                     : OPERANDS_AFTER_C)

// Issues one wgmma whose result is only one block wide, or two.
template <class T, int BLOCKS, Form FORM>
DEVICE void issue_narrow_wgmma(Accumulator *c, const Fragment &a, uint64_t b,
                               Start start = FROM_SUMS) {
    if constexpr (std::is_same_v<T, f16>) {
        NARROW_WGMMA("f16.f16");
    } else {
        NARROW_WGMMA("bf16.bf16");
    }
}

// Issues c += a b, or c += a b^T. Until it has been waited for, a may only be read, and c only by
// other GEMMs.
template <class T, Form FORM, class Right>
DEVICE void issue_gemm(Sums &c, Packed &a, const Right &b, Start start = FROM_SUMS) {
    pin(c);
    UNROLLED (k, PANEL_BLOCKS)
        pin(a.block[k]);
    wgmma_fence();
    UNROLLED (k, PANEL_BLOCKS)
        issue_wgmma<T, FORM>(c, a.block[k], describe<FORM>(b, k), k ? FROM_SUMS : start);
    wgmma_commit();
}

// The same with both operands in shared memory, where either may be transposed. The summed axis is
// DEPTH panels long.
template <class T, Form LEFT_FORM, Form FORM, int DEPTH = 1, class Left, class Right>
DEVICE void issue_shared_gemm(Sums &c, const Left &a, const Right &b, Start start = FROM_SUMS) {
    constexpr Form AS_RIGHT = LEFT_FORM == PLAIN ? TRANSPOSED : PLAIN;
    pin(c);
    wgmma_fence();
    UNROLLED (k, DEPTH * PANEL_BLOCKS)
        issue_wgmma<T, LEFT_FORM, FORM>(c, describe<AS_RIGHT>(a, k), describe<FORM>(b, k),
                                        k ? FROM_SUMS : start);
    wgmma_commit();
}

// Waits for the GEMM into `c`, after which LATER others were issued.
template <int LATER, int BLOCKS>
DEVICE void wait_gemm(Accumulator (&c)[BLOCKS]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
    pin(c);
}

#endif
