// The body of tile.cl for checkers. No step crosses lanes, so any device runs it, slowly.
#include "backend_opencl/primitives/tile_lanes.cl"

#if TILE_BODY == TILE_PLAIN
// Every lane reads all of an A from its panel.
typedef struct {
    const local ushort *corner;
    int row_step;
    int depth_step;
} tile_a;

typedef struct {
    float at[16];
} tile_c;

typedef tile_c tile_b; // with each element rounded to bf16

#define AT(c, r, w) (c).at[r]

INLINE tile_a load_a(const local ushort *panel, int columns, int row, int column) {
    const tile_a a = {panel + panel_at(columns, row, column), 16, 1};
    return a;
}

INLINE tile_a load_a_transposed(const local ushort *panel, int columns, int row, int column) {
    const tile_a a = {panel + panel_at(columns, row, column), 1, 16};
    return a;
}

INLINE tile_c load_column(const local ushort *first, int step) {
    tile_c c;
    TILE_UNROLLED (r, 16)
        c.at[r] = half_of(first[r * step], 0);
    return c;
}

INLINE tile_b load_b_transposed(const local ushort *panel, int columns, int row, int column) {
    return load_column(panel + panel_at(columns, row + TILE_LANE, column), 1);
}

INLINE tile_c load_c(const local ushort *panel, int columns, int row, int column) {
    return load_column(panel + panel_at(columns, row, column + TILE_LANE), 16);
}

INLINE tile_b to_b(tile_c c) {
    TILE_UNROLLED (r, 16)
        c.at[r] = half_of(round_pair(c.at[r], 0), 0);
    return c;
}

INLINE tile_c from_b(tile_b b) {
    return b;
}

INLINE tile_c multiply_add(tile_a a, tile_b b, tile_c c) {
    TILE_UNROLLED (r, 16)
        TILE_UNROLLED (k, 16)
            c.at[r] += half_of(a.corner[r * a.row_step + k * a.depth_step], 0) * b.at[k];
    return c;
}
#endif
