// The self-test of tile.cl, which takes each load, conversion and product at least once:
//
//     out = Y + 2 Y^T + X^T round(X Y^T)
//
// X and Y are 32 x 32, and hold integers so small that every sum is exact in any order. The host
// can therefore demand equal bits. X comes in pieces, and Y by elements.
#include "backend_opencl/primitives/tile_memory.cl"

#define SIDE TILE_CHECK_SIDE
#define ITEMS (SIDE / TILE_N * TILE_LANES)

TILE_KERNEL(ITEMS)
void check_tiles(const int unused, global void *inputs, global void *out, long first_group) {
    local ushort x[SIDE * SIDE] PANEL;
    local ushort y[SIDE * SIDE] PANEL;
    const matrix given_x = {inputs, 0, SIDE, 1, BF16, SIDE, SIDE, true};
    const matrix given_y = {inputs, SIDE * SIDE, SIDE, 1, BF16, SIDE, SIDE, false};
    const matrix result = {out, 0, SIDE, 1, F32, SIDE, SIDE, false};
    fill_panel(x, SIDE, SIDE, given_x, ITEMS);
    fill_panel(y, SIDE, SIDE, given_y, ITEMS);
    finish_copies();

    const int column = TILE_GROUP * TILE_N;
    tile_b inner[SIDE / 16];
    TILE_UNROLLED (i, SIDE / 16) {
        tile_c c = zero_tile();
        TILE_UNROLLED (d, SIDE / 16)
            c = multiply_add(load_a(x, SIDE, 16 * i, 16 * d),
                             load_b_transposed(y, SIDE, column, 16 * d), c);
        inner[i] = to_b(c);
    }
    TILE_UNROLLED (i, SIDE / 16) {
        tile_c c = add_tiles(load_c(y, SIDE, 16 * i, column), 2,
                             load_c_transposed(y, SIDE, column, 16 * i));
        TILE_UNROLLED (d, SIDE / 16)
            c = multiply_add(load_a_transposed(x, SIDE, 16 * d, 16 * i), inner[d], c);
        store_tile(result, 16 * i, column, c);
    }
}
