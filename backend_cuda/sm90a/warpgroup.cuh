// Hopper's products, which four warps make together and in the background. All are 64x64x64:
//
//   Sums   a matrix of f32 in registers, of which each warp has a strip of 16 rows
//   Packed the same in f16 or bf16, as the left side of a product
//   Panel  the right side, in shared memory
#ifndef BACKEND_CUDA_SM90A_WARPGROUP_CUH
#define BACKEND_CUDA_SM90A_WARPGROUP_CUH

#include "backend_cuda/tile.cuh"

constexpr int GROUP_WARPS = 4;
constexpr int GROUP_THREADS = GROUP_WARPS * WARP;
constexpr int PANEL = GROUP_WARPS * BLOCK;
constexpr int PANEL_BLOCKS = PANEL / BLOCK;

using Sums = Accumulator[PANEL_BLOCKS];

struct Packed {
    Fragment block[PANEL_BLOCKS];
};

// At this width and alignment, a tile's swizzle is the one that the hardware undoes.
struct alignas(8 * PANEL * 2) Panel : Tile<PANEL, PANEL> {
    // The transpose of this warp's strip of columns.
    DEVICE Packed load_strip(int strip) const {
        Packed rows;
        UNROLLED (i, PANEL_BLOCKS)
            rows.block[i] = load_transposed<LEFT>(i, strip);
        return rows;
    }

    DEVICE void store_strip(int strip, const Packed &rows) {
        UNROLLED (i, PANEL_BLOCKS) {
            const uint32_t *pair = rows.block[i].pair;
            asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                         :
                         : "r"(quarter_row(i, strip, false)), "r"(pair[0]), "r"(pair[1]),
                           "r"(pair[2]), "r"(pair[3])
                         : "memory");
        }
    }
};

// The compiler does not know that a product goes on using its registers. These keep it from moving
// their arithmetic past the start of a product, or back before the wait for one.
DEVICE void pin(Sums &sums) {
    UNROLLED (i, PANEL_BLOCKS)
        UNROLLED (e, 8)
            asm volatile("" : "+f"(sums[i].x[e]));
}

DEVICE void pin(Packed &packed) {
    UNROLLED (i, PANEL_BLOCKS)
        UNROLLED (e, 4)
            asm volatile("" : "+r"(packed.block[i].pair[e]));
}

template <class T>
DEVICE Packed pack(const Sums &sums) {
    Packed packed;
    UNROLLED (i, PANEL_BLOCKS)
        packed.block[i] = pack<T>(sums[i]);
    return packed;
}

// With one factor for each column.
template <class T>
DEVICE Packed pack_scaled(const Sums &sums, const float *factors) {
    Packed packed;
    UNROLLED (i, PANEL_BLOCKS)
        packed.block[i] = pack<T>(scaled(sums[i], ColumnFactors(factors + i * BLOCK)));
    return packed;
}

DEVICE void scale(Sums &sums, const float *factors) {
    UNROLLED (i, PANEL_BLOCKS)
        sums[i] = scaled(sums[i], ColumnFactors(factors + i * BLOCK));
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

#define WGMMA_64X64X16(types)                                                                      \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %37, 0;"                                    \
                 "  wgmma.mma_async.sync.aligned.m64n64k16.f32." types                             \
                 "  {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16,"   \
                 "   %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"  \
                 "  {%32, %33, %34, %35}, %36, adds, 1, 1, %38; }"                                 \
                 : BLOCK_REGISTERS(c[0]), BLOCK_REGISTERS(c[1]), BLOCK_REGISTERS(c[2]),            \
                   BLOCK_REGISTERS(c[3])                                                           \
                 : "r"(pair[0]), "r"(pair[1]), "r"(pair[2]), "r"(pair[3]), "l"(descriptor),        \
                   "r"(int(start == FROM_SUMS || k > 0)), "n"(int(FORM == PLAIN)))

// Starts c += a b, or c += a b^T. Until it has been awaited, c and a are only for other products.
template <class T, Form FORM>
DEVICE void start_product(Sums &c, Packed &a, const Panel &b, Start start = FROM_SUMS) {
    constexpr uint64_t SWIZZLED = uint64_t(1) << 62;
    constexpr uint64_t EIGHT_ROWS = 8 * Panel::PIECES; // addresses are in pieces
    constexpr uint32_t STEP = FORM == PLAIN ? BLOCK * Panel::PIECES : BLOCK * 2 / PIECE;
    const uint32_t corner = shared_address(&b) / PIECE % (1 << 14);
    pin(c);
    pin(a);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLLED (k, PANEL_BLOCKS) {
        const uint64_t descriptor =
            SWIZZLED | EIGHT_ROWS << 32 | EIGHT_ROWS << 16 | (corner + k * STEP);
        const uint32_t *pair = a.block[k].pair;
        if constexpr (std::is_same_v<T, f16>)
            WGMMA_64X64X16("f16.f16");
        else
            WGMMA_64X64X16("bf16.bf16");
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for the product into `c`, after which LATER others were started.
template <int LATER>
DEVICE void await_product(Sums &c) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
    pin(c);
}

// Products read shared memory by a way of their own. This shows them what the thread can see.
DEVICE void expose_to_products() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A barrier in shared memory, at which some threads arrive and others wait.
struct Signal {
    uint64_t bits;

    DEVICE void expect(int threads) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(threads)
                     : "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // The round also waits for the copies that this thread has started.
    DEVICE void arrive_with_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
        arrive();
    }

    // Rounds count from 0, and only their parity matters.
    DEVICE void await(unsigned round) {
        asm volatile("{ .reg .pred done;"
                     "  again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                     "  @!done bra again; }" ::"r"(shared_address(this)),
                     "r"(round % 2)
                     : "memory");
    }
};

// Moves registers between the warpgroups of a block.
template <int REGISTERS>
DEVICE void shrink_to() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_to() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

#endif
