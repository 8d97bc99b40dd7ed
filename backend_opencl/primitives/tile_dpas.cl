// The body of tile.cl for Intel's XMX units. Arc A has 8 lanes, and Xe2 and later have 16. One DPAS
// instruction gives 8 rows of a C.
//
// The programs need -cl-intel-256-GRF-per-thread, as a state alone takes 128 registers.
#include "backend_opencl/primitives/tile_emulated.cl"

#if TILE_BODY == TILE_DPAS
#if !TILE_EMULATED
ushort8 __attribute__((overloadable)) intel_convert_bfloat168_as_ushort8(float8);
#endif

#if TILE_LANES == 8
typedef int8 eight_rows; // lane l has columns 2 l and 2 l + 1

#if !TILE_EMULATED
float8 __attribute__((overloadable)) intel_sub_group_bf16_bf16_matrix_mad_k16(int8, int8, float8);
uint8 __attribute__((overloadable)) intel_sub_group_block_read8(const local uint *);
#endif

INLINE eight_rows read_rows(const local ushort *rows) {
    return as_int8(intel_sub_group_block_read8((const local uint *)rows));
}

// Returns 8 columns of a 16 x 16 tile as rows.
INLINE eight_rows read_columns(const local ushort *columns) {
    const local short8 *own = (const local short8 *)(columns + 32 * TILE_LANE);
    const short8 even = own[0];
    const short8 odd = own[2];
    eight_rows rows;
    TILE_UNROLLED (i, 8)
        rows[i] = as_int((short2)(even[i], odd[i]));
    return rows;
}
#else
typedef short8 eight_rows; // lane l has column l

INLINE eight_rows read_rows(const local ushort *rows) {
    return as_short8(intel_sub_group_block_read_us8(rows));
}

INLINE eight_rows read_columns(const local ushort *columns) {
    return *(const local short8 *)(columns + 16 * TILE_LANE);
}
#endif

typedef struct {
    eight_rows top;
    eight_rows bottom;
} tile_a;

typedef int8 tile_b; // component i has rows 2 i and 2 i + 1

typedef struct {
    float8 at[2];
} tile_c;

#define AT(c, r, w) (c).at[(r) / 8][(r) % 8]

INLINE tile_a load_a(const local ushort *panel, int columns, int row, int column) {
    const local ushort *tile = panel + panel_at(columns, row, column);
    const tile_a a = {read_rows(tile), read_rows(tile + 8 * 16)};
    return a;
}

INLINE tile_a load_a_transposed(const local ushort *panel, int columns, int row, int column) {
    const local ushort *tile = panel + panel_at(columns, row, column);
    const tile_a a = {read_columns(tile), read_columns(tile + 8)};
    return a;
}

INLINE tile_b load_b_transposed(const local ushort *panel, int columns, int row, int column) {
    return *(const local int8 *)(panel + panel_at(columns, row + TILE_LANE, column));
}

// One address for the lane, with constant offsets, takes far fewer registers than 16 addresses.
INLINE tile_c load_c(const local ushort *panel, int columns, int row, int column) {
    const local ushort *own = panel + panel_at(columns, row, column) + TILE_LANE;
    tile_c c;
    TILE_UNROLLED (r, 16)
        AT(c, r, 0) = half_of(own[16 * r], 0);
    return c;
}

INLINE tile_b to_b(tile_c c) {
    return as_int8((ushort16)(intel_convert_bfloat168_as_ushort8(c.at[0]),
                              intel_convert_bfloat168_as_ushort8(c.at[1])));
}

INLINE tile_c from_b(tile_b b) {
    tile_c c;
    TILE_UNROLLED (r, 16)
        AT(c, r, 0) = half_of(b[r / 2], r % 2);
    return c;
}

INLINE tile_c multiply_add(tile_a a, tile_b b, tile_c c) {
    c.at[0] = intel_sub_group_bf16_bf16_matrix_mad_k16(a.top, b, c.at[0]);
    c.at[1] = intel_sub_group_bf16_bf16_matrix_mad_k16(a.bottom, b, c.at[1]);
    return c;
}
#endif
