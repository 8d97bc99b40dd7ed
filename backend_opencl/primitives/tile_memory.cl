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
    __asm__ volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::LOCAL_ADDRESS(to),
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
    __asm__ volatile("cp.async.wait_all;" ::: "memory");
#endif
    local_barrier();
}

// All `items` of the work-group copy `bytes`, which like both addresses is a multiple of 16.
INLINE void copy_bytes(local void *to, const global void *from, int bytes, int items) {
    uint4 pieces[MOST_PASSES];
    TILE_UNROLLED (pass, MOST_PASSES)
        if (pass * items < bytes / 16) {
            const int piece = min(pass * items + (int)TILE_ITEM, bytes / 16 - 1);
            pieces[pass] =
                request_piece((local uint4 *)to + piece, (const global uint4 *)from + piece, true);
        }
    TILE_UNROLLED (pass, MOST_PASSES)
        if (pass * items < bytes / 16 && pass * items + TILE_ITEM < bytes / 16)
            land_piece((local uint4 *)to + pass * items + TILE_ITEM, pieces[pass]);
}

// They copy `count` bf16 tiles of 16 x 16, each dense and by rows, to as many panels.
INLINE void copy_tiles(local ushort *panels, const global void *from, int count, int items) {
    enum { AT_ONCE = 4 };
    for (int done = 0; done < 32 * count; done += AT_ONCE * items) {
        const int first = done + TILE_ITEM + UNSEEN_ZERO(count);
        local ushort *to =
            panels + (first >> 5) * 256 + panel_at(16, first >> 1 & 15, (first & 1) * 8);
        uint4 pieces[AT_ONCE];
        TILE_UNROLLED (n, AT_ONCE)
            pieces[n] = first + n * items < 32 * count
                            ? request_piece(to + 8 * n * items,
                                            (const global uint4 *)from + first + n * items, true)
                            : 0;
        TILE_UNROLLED (n, AT_ONCE)
            if (first + n * items < 32 * count)
                land_piece(to + 8 * n * items, pieces[n]);
    }
}

// They fill a panel [rows, columns] from the corner of a bf16 matrix. An item keeps its column, so
// `items` must cover whole rows.
INLINE void fill_panel(local ushort *panel, int rows, int columns, matrix m, int items) {
    const int rows_at_once = items / (columns / 8);
    const uint item = TILE_ITEM + UNSEEN_ZERO(m.rows);
    const int first_row = item / (columns / 8);
    const int column = item % (columns / 8) * 8;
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

// The next two functions serve any type and strides, in little code. Their loops shift the tile,
// because an index that is not constant would send it to memory.
INLINE tile_c shift_rows(tile_c c, int rows) {
    EACH_ELEMENT (r, w)
        if (r + rows < TALL)
            AT(c, r, w) = AT(c, r + rows, w);
    return c;
}

INLINE void request_rows(uint bits[4 * WIDE], matrix own, int dtype) {
    UNROLLED (n, 4 * WIDE) {
        const int row = ROW_STEP(n / WIDE);
        const bool exists = (row < own.rows) & (n % WIDE < own.columns);
        bits[n] = exists ? load_bits(own.data, dtype,
                                     own.at + row * own.row_step + n % WIDE * own.column_step)
                         : 0;
    }
}

INLINE tile_c load_tile(matrix m, int row, int column) {
    matrix own = lane_part(m, row, column);
    tile_c c = zero_tile();
    STEPPED (four, TALL / 4) {
        uint bits[4 * WIDE];
        if (m.dtype == F32)
            request_rows(bits, own, F32);
        else
            request_rows(bits, own, BF16);
        c = shift_rows(c, 4);
        UNROLLED (n, 4 * WIDE)
            AT(c, TALL - 4 + n / WIDE, n % WIDE) = bits_to_float(bits[n], m.dtype);
        own.at += 4 * own.row_step;
        own.rows -= 4;
    }
    return c;
}

INLINE void store_elements(matrix m, int row, int column, tile_c c) {
    const matrix own = lane_part(m, row, column);
    ROLLED (r, TALL) {
        UNROLLED (w, WIDE)
            if ((ROW_STEP(r) < own.rows) & (w < own.columns))
                store_float(own.data, own.dtype,
                            own.at + ROW_STEP(r) * own.row_step + w * own.column_step, AT(c, 0, w));
        c = shift_rows(c, 1);
    }
}

// The matrix must have pieces, and the tile must lie wholly within it.
INLINE void store_whole_tile(matrix m, int row, int column, tile_b b) {
    global ushort *to =
        (global ushort *)m.data + m.at + (row + LANE_ROW) * m.row_step + column + LANE_COLUMN;
    const tile_c c = from_b(b);
    TILE_UNROLLED (r, TALL) {
        const uint first = as_uint(AT(c, r, 0)) >> 16;
        if (WIDE == 2)
            *(global uint *)to = first | as_uint(AT(c, r, WIDE - 1));
        else
            *to = (ushort)first;
        to += (ROW_STEP(r + 1) - ROW_STEP(r)) * m.row_step;
    }
}

INLINE void store_tile(matrix m, int row, int column, tile_c c) {
    if ((TILE_BODY != TILE_FMA) & m.has_pieces & (row + 16 <= m.rows) &
        (column + TILE_N <= m.columns))
        store_whole_tile(m, row, column, to_b(c));
    else
        store_elements(m, row, column, c);
}
