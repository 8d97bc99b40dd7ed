// The body of tile.cl in FMAs. Nothing is rounded, and a panel is f32 in global memory, where the
// kernel before has left it.
#include "backend_opencl/primitives/tile_lanes.cl"

#if TILE_BODY == TILE_FMA
typedef struct {
    const global float *corner;
    bool is_transposed;
} tile_a;

typedef vec16 tile_c;
typedef vec16 tile_b;

#define AT(c, r, w) (c).at[r]

INLINE tile_a load_a(const global float *panel, int columns, int row, int column) {
    const tile_a a = {panel + panel_at(columns, row, column), false};
    return a;
}

INLINE tile_a load_a_transposed(const global float *panel, int columns, int row, int column) {
    const tile_a a = {panel + panel_at(columns, row, column), true};
    return a;
}

INLINE tile_b load_b_transposed(const global float *panel, int columns, int row, int column) {
    return *(const global vec16 *)(panel + panel_at(columns, row + TILE_LANE, column));
}

INLINE tile_c load_c(const global float *panel, int columns, int row, int column) {
    const global float *own = panel + panel_at(columns, row, column) + TILE_LANE;
    tile_c c;
    UNROLLED (r, 16)
        c.at[r] = own[16 * r];
    return c;
}

INLINE tile_b to_b(tile_c c) {
    return c;
}

INLINE tile_c from_b(tile_b b) {
    return b;
}

// Adds the product of four columns of an A, from `first` on, with the first four rows of b.
#if SUB_GROUPS
// Each lane loads its own rows, and gets the others from its neighbours' registers.
INLINE tile_c add_four(tile_a a, int first, tile_b b, tile_c c) {
    UNROLLED (part, 16 / SUB_GROUPS)
        UNROLLED (k, 4) {
            const int row = part * SUB_GROUPS + (int)get_sub_group_local_id();
            const float own =
                a.corner[a.is_transposed ? 16 * (first + k) + row : 16 * row + first + k];
            UNROLLED (r, SUB_GROUPS)
                c.at[part * SUB_GROUPS + r] =
                    fma(intel_sub_group_shuffle(own, r), b.at[k], c.at[part * SUB_GROUPS + r]);
        }
    return c;
}
#else
INLINE tile_c add_four(tile_a a, int first, tile_b b, tile_c c) {
    UNROLLED (n, 16) {
        const global float *from =
            a.corner + (a.is_transposed ? 16 * first + 4 * n : 16 * n + first);
        const float4 loaded = *(const global float4 *)from;
        const float four[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
        UNROLLED (i, 4) {
            const int row = a.is_transposed ? n % 4 * 4 + i : n;
            c.at[row] = fma(four[i], b.at[a.is_transposed ? n / 4 : i], c.at[row]);
        }
    }
    return c;
}
#endif

// The loop shifts b, because an index that is not constant would send it to memory.
INLINE tile_c multiply_add(tile_a a, tile_b b, tile_c c) {
    ROLLED (four, 4) {
        c = add_four(a, 4 * four, b, c);
        UNROLLED (k, 12)
            b.at[k] = b.at[k + 4];
    }
    return c;
}
#endif
