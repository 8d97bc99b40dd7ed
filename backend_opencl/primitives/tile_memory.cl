// Moves matrices from global memory to panels, and between global memory and tiles.
#include "backend_opencl/primitives/tile.cl"

// A matrix in global memory. Outside its rows and columns, it loads as zeros and is not stored.
typedef struct {
    global void *data;
    long at;
    long row_step;
    long column_step;
    int dtype;
    int rows;
    int columns;
    int has_pieces; // it is bf16, and its rows are whole pieces that are aligned to 16 bytes
} matrix;

// Returns a matrix whose rows are along the last axis of a tensor, from the element `at` on.
INLINE matrix matrix_in(const global void *data, layout l, long at, long row_step, long rows,
                        int columns) {
    const matrix m = {(global void *)data,
                      at,
                      row_step,
                      1,
                      l.dtype,
                      (int)min(rows, (long)INT_MAX),
                      columns,
                      l.dtype == BF16 && l.has_pieces};
    return m;
}

// ---- Panels. A copy is complete after the next finish_copies(), which is also a barrier. ----

#define COPIES_ARE_ASYNCHRONOUS (TILE_BODY == TILE_PTX)

// A copy has two halves, so that the loads of several are in flight together.
INLINE uint4 request_piece(local void *to, const global void *from, bool exists) {
#if TILE_BODY == TILE_PTX && !TILE_EMULATED
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::LOCAL_ADDRESS(to),
                 "l"((ulong)from), "r"(exists ? 16 : 0)
                 : "memory");
    return 0;
#else
    return exists ? *(const global uint4 *)from : 0;
#endif
}

INLINE void land_piece(local void *to, uint4 piece) {
    if (TILE_BODY != TILE_PTX || TILE_EMULATED)
        *(local uint4 *)to = piece;
}

#define MOST_PASSES 8 // of a work-group over one panel

INLINE void finish_copies(void) {
#if TILE_BODY == TILE_PTX && !TILE_EMULATED
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    local_barrier();
}

// All `items` of the work-group copy `bytes`, which like both addresses is a multiple of 16.
INLINE void copy_bytes(local void *to, const global void *from, int bytes, int items) {
    const int passes = (bytes / 16 + items - 1) / items;
    local uint4 *own = (local uint4 *)to + TILE_ITEM;
    uint4 pieces[MOST_PASSES];
    TILE_UNROLLED (pass, MOST_PASSES)
        if (pass < passes && pass * items + TILE_ITEM < bytes / 16)
            pieces[pass] = request_piece(
                own + pass * items, (const global uint4 *)from + pass * items + TILE_ITEM, true);
    TILE_UNROLLED (pass, MOST_PASSES)
        if (pass < passes && pass * items + TILE_ITEM < bytes / 16)
            land_piece(own + pass * items, pieces[pass]);
}

// They fill a panel [rows, columns] from the corner of a bf16 matrix. An item keeps its column, so
// `items` must cover whole rows.
INLINE void fill_panel(local ushort *panel, int rows, int columns, matrix m, int items) {
    const int rows_at_once = items / (columns / 8);
    const int first_row = TILE_ITEM / (columns / 8);
    const int column = TILE_ITEM % (columns / 8) * 8;
    const global ushort *data = m.data;
    if (m.has_pieces) {
        const global ushort *from = data + m.at + first_row * m.row_step + column;
        const int rows_left = column < m.columns ? m.rows - first_row : 0;
        uint4 pieces[MOST_PASSES];
        TILE_UNROLLED (pass, MOST_PASSES)
            if (pass * rows_at_once < rows) {
                const bool exists = pass * rows_at_once < rows_left;
                pieces[pass] = request_piece(
                    panel + panel_at(columns, pass * rows_at_once + first_row, column),
                    exists ? from : data, exists);
                from += rows_at_once * m.row_step;
            }
        TILE_UNROLLED (pass, MOST_PASSES)
            if (pass * rows_at_once < rows)
                land_piece(panel + panel_at(columns, pass * rows_at_once + first_row, column),
                           pieces[pass]);
        return;
    }
    ROLLED (pass, rows / rows_at_once) {
        const int row = pass * rows_at_once + first_row;
        const global ushort *from = data + m.at + row * m.row_step + column * m.column_step;
        const int count = row < m.rows ? m.columns - column : 0;
        local ushort *to = panel + panel_at(columns, row, column);
        TILE_UNROLLED (i, 8)
            to[i] = i < count ? from[i * m.column_step] : 0;
    }
}

// ---- Tiles, by the row and column of their corner ----

// Narrows a matrix to what this lane has of a tile.
INLINE matrix lane_part(matrix m, int row, int column) {
    m.at += (row + LANE_ROW) * m.row_step + (column + LANE_COLUMN) * m.column_step;
    m.rows = m.dtype ? m.rows - row - LANE_ROW : 0;
    m.columns -= column + LANE_COLUMN;
    return m;
}

INLINE tile_c load_tile_as(matrix own, bool is_f32) {
    tile_c c;
    EACH_ELEMENT (r, w) {
        const long at = own.at + ROW_STEP(r) * own.row_step + w * own.column_step;
        const bool exists = (ROW_STEP(r) < own.rows) & (w < own.columns);
        AT(c, r, w) = as_float(exists ? load_bits(own.data, is_f32 ? F32 : BF16, at) : 0);
    }
    if (!is_f32)
        EACH_ELEMENT (r, w)
            AT(c, r, w) = bits_to_float(as_uint(AT(c, r, w)), own.dtype == F16 ? F16 : BF16);
    return c;
}

INLINE tile_c load_tile(matrix m, int row, int column) {
    const matrix own = lane_part(m, row, column);
    return m.dtype == F32 ? load_tile_as(own, true) : load_tile_as(own, false);
}

// This serves any type and strides, in little code. The loop shifts the tile, because an index that
// is not constant would send it to memory.
INLINE void store_elements(matrix m, int row, int column, tile_c c) {
    const matrix own = lane_part(m, row, column);
    ROLLED (r, TALL) {
        TILE_UNROLLED (w, WIDE)
            if ((ROW_STEP(r) < own.rows) & (w < own.columns))
                store_float(own.data, own.dtype,
                            own.at + ROW_STEP(r) * own.row_step + w * own.column_step, AT(c, 0, w));
        TILE_UNROLLED (later, TALL - 1)
            TILE_UNROLLED (w, WIDE)
                AT(c, later, w) = AT(c, later + 1, w);
    }
}

// The matrix must have pieces, and the tile must lie wholly within it.
INLINE void store_whole_tile(matrix m, int row, int column, tile_c c) {
    global ushort *to =
        (global ushort *)m.data + m.at + (row + LANE_ROW) * m.row_step + column + LANE_COLUMN;
    TILE_UNROLLED (r, TALL) {
        if (WIDE == 2)
            *(global uint *)to = round_pair(AT(c, r, 0), AT(c, r, WIDE - 1));
        else
            *to = (ushort)round_pair(AT(c, r, 0), 0);
        to += (ROW_STEP(r + 1) - ROW_STEP(r)) * m.row_step;
    }
}

INLINE void store_tile(matrix m, int row, int column, tile_c c) {
    if (m.has_pieces & (row + 16 <= m.rows) & (column + TILE_N <= m.columns))
        store_whole_tile(m, row, column, c);
    else
        store_elements(m, row, column, c);
}
