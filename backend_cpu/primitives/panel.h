/* Panels, and the register tile that multiplies them, after Goto and van de Geijn (2008). A panel
 * is PANEL columns of an f32 matrix, stored densely. One panel of a state stays in the first-level
 * cache while a chunk is applied to it. */
#ifndef BACKEND_CPU_PRIMITIVES_PANEL_H
#define BACKEND_CPU_PRIMITIVES_PANEL_H

#include "backend_cpu/primitives/simd/bf16_dots.h"
#include "core/arithmetic.h"

enum {
    PANEL_VECTORS = 2,
    PANEL = PANEL_VECTORS * LANES,
    /* A tile of TILE_ROWS has just enough sums in flight to hide an FMA's latency, and divides the
     * usual sizes. A tile of TALL_ROWS fills the registers, and so also hides a late load. */
    TALL_ROWS = TILE_ROWS * 3 / 2,
};

typedef struct {
    vec at[TALL_ROWS][PANEL_VECTORS];
} tile;

/* Computes sum += a b, where a is [rows, depth] and b is [depth, vectors * LANES]. The depth and
 * the pitches count 32-bit words, each of which holds an f32 or two bf16. */
INLINE void tile_multiply_as(bool bf16_dots, tile *sum, int rows, const float *a, int64_t a_pitch,
                             const float *b, int64_t b_pitch, int64_t depth, int vectors) {
#pragma GCC unroll 4
    for (int64_t d = 0; d < depth; d++) {
        vec right[PANEL_VECTORS];
        UNROLLED (v, vectors)
            right[v] = vec_load(b + d * b_pitch + v * LANES);
        UNROLLED (row, rows) {
            const vec left = vec_load_splat(a + row * a_pitch + d);
            UNROLLED (v, vectors)
                sum->at[row][v] = vec_add_products(bf16_dots, left, right[v], sum->at[row][v]);
        }
    }
}

#define tile_multiply(...) tile_multiply_as(false, __VA_ARGS__)

INLINE void tile_load(tile *t, int rows, const float *from, int64_t pitch, float factor) {
    UNROLLED (row, rows)
        UNROLLED (v, PANEL_VECTORS)
            t->at[row][v] = vec_load(from + row * pitch + v * LANES) * factor;
}

INLINE void tile_store(float *to, int64_t pitch, const tile *t, int rows, int vectors) {
    UNROLLED (row, rows)
        UNROLLED (v, vectors)
            vec_store(to + row * pitch + v * LANES, t->at[row][v]);
}

/* Calls function(first, rows, ...) for tiles that cover `count` rows, a multiple of TILE_ROWS. */
#define OVER_TILES(function, count, ...)                                                           \
    do {                                                                                           \
        int64_t first_ = 0;                                                                        \
        for (; first_ < (count) / (2 * TALL_ROWS) * (2 * TALL_ROWS); first_ += TALL_ROWS)          \
            function(first_, TALL_ROWS, __VA_ARGS__);                                              \
        for (; first_ < (count); first_ += TILE_ROWS)                                              \
            function(first_, TILE_ROWS, __VA_ARGS__);                                              \
    } while (0)

/* Transposes [rows, columns] to [columns, rows]. Both sizes are multiples of LANES. */
INLINE void transpose_rows(float *to, const float *from, int64_t rows, int64_t columns) {
    for (int64_t column = 0; column < columns; column += LANES)
        for (int64_t row = 0; row < rows; row += LANES) {
            vec block[LANES];
            UNROLLED (i, LANES)
                block[i] = vec_load(from + (row + i) * columns + column);
            vec_transpose(block);
            UNROLLED (i, LANES)
                vec_store(to + (column + i) * rows + row, block[i]);
        }
}

#endif
