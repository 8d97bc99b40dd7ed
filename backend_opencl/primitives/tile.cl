// Tiles for matrix units: C [16, TILE_N] in f32 += A [16, 16] B [16, TILE_N] in bf16, held by a
// sub-group of TILE_LANES work-items. Every lane must call these functions together.
//
// One rule shapes the kernels: whatever depends on the state is a B or a C, and whatever does not
// is an A. A C becomes a B without leaving its lanes, so a sub-group can take TILE_N columns of a
// state through a whole sequence with no exchange.
//
// An A always comes from a panel, which is a bf16 matrix in local memory whose sides are multiples
// of 16. The body chooses its order, but keeps each aligned piece of 8 elements of a row adjacent.
//
// A body defines the three tile types, panel_at, the four loads, to_b and multiply_add. It also
// says which elements of a C a lane holds: AT(c, r, w), for r < TALL and w < WIDE, lies in row
// LANE_ROW + ROW_STEP(r) and column LANE_COLUMN + w. TILE_BODY chooses the body:
//
//     TILE_DPAS    Intel's XMX units, at 8 or 16 lanes
//     TILE_PTX     NVIDIA's mma.sync, on which the same kernels can be timed
//     TILE_PLAIN   loops in which nothing crosses lanes, for checkers such as Oclgrind
//     TILE_FMA     FMAs in f32, for a kernel that also serves without matrix units; the default
#include "backend_opencl/primitives/tile_dpas.cl"
#include "backend_opencl/primitives/tile_fma.cl"
#include "backend_opencl/primitives/tile_plain.cl"
#include "backend_opencl/primitives/tile_ptx.cl"

#define EACH_ELEMENT(r, w)                                                                         \
    TILE_UNROLLED (r, TALL)                                                                        \
        TILE_UNROLLED (w, WIDE)

// The members of `at` may be vectors. Once a tile is taken apart into elements, Intel's compiler
// tends to keep both forms, for which a state's tiles leave no room.
#define EACH_MEMBER(i, c) TILE_UNROLLED (i, (int)(sizeof c.at / sizeof c.at[0]))

INLINE tile_c zero_tile(void) {
    tile_c c;
    EACH_MEMBER (i, c)
        c.at[i] = 0;
    return c;
}

// Returns the tile whose element (i, j) is the panel's (row + j, column + i).
INLINE tile_c load_c_transposed(const PANEL_SPACE panel_element *panel, int columns, int row,
                                int column) {
    return from_b(load_b_transposed(panel, columns, row, column));
}

// Returns x + factor y.
INLINE tile_c add_tiles(tile_c x, float factor, tile_c y) {
    EACH_MEMBER (i, x)
        x.at[i] += factor * y.at[i];
    return x;
}

// Returns what rounding c to a B loses. That rounded in turn is the low one of c's two terms.
INLINE tile_c remainder_of(tile_c c) {
    const tile_c rounded = from_b(to_b(c));
    EACH_MEMBER (i, c)
        c.at[i] -= rounded.at[i];
    return c;
}

// Makes a call that uses `two_terms`. NVIDIA's warps need straight code to overlap their products,
// so there it is a constant. Intel's compiler spills if one branch has all of the state's tiles.
#define WITH_TERMS(ill, call)                                                                      \
    do {                                                                                           \
        if (TILE_BODY == TILE_PTX && (ill)) {                                                      \
            const bool two_terms = true;                                                           \
            call;                                                                                  \
        } else {                                                                                   \
            const bool two_terms = TILE_BODY != TILE_PTX && (ill);                                 \
            call;                                                                                  \
        }                                                                                          \
    } while (0)

INLINE tile_c scale_tile(tile_c c, float factor) {
    EACH_MEMBER (i, c)
        c.at[i] *= factor;
    return c;
}

// Returns diag(factors) c.
INLINE tile_c scale_rows(tile_c c, const PANEL_SPACE float *factors) {
#if TILE_BODY == TILE_DPAS
    EACH_MEMBER (i, c)
        c.at[i] *= vload8(i, factors);
#else
    const PANEL_SPACE float *own = factors + LANE_ROW;
    EACH_ELEMENT (r, w)
        AT(c, r, w) *= own[ROW_STEP(r)];
#endif
    return c;
}
