/* Panels: f32 matrices cut into strips of PANEL columns, so that one strip of a state stays in the
 * first-level cache while a chunk is applied to it, and the register tile that multiplies them. */
#ifndef BACKEND_CPU_PANEL_H
#define BACKEND_CPU_PANEL_H

#include "backend_cpu/lookahead.h"
#include "backend_cpu/simd/pairs.h"
#include "core/arithmetic.h"

enum {
    PANEL_VECTORS = 2,
    PANEL = PANEL_VECTORS * LANES,
    /* TILE_ROWS has just enough sums in flight to hide the latency of an FMA, and divides the usual
     * sizes. This many fill the registers, and so ride out a late load. */
    TALL_ROWS = TILE_ROWS * 3 / 2,
};

typedef struct {
    vec at[TALL_ROWS][PANEL_VECTORS];
} tile;

/* sum += a b, for a [rows, depth] and b [depth, vectors * LANES]. The depth and the pitches
 * are in floats, or in pairs. */
INLINE void tile_multiply_as(bool paired, tile *sum, int rows, const float *a, int64_t a_pitch,
                             const float *b, int64_t b_pitch, int64_t depth, int vectors) {
#pragma GCC unroll 4
    for (int64_t d = 0; d < depth; d++) {
        vec right[PANEL_VECTORS];
        UNROLLED (v, vectors)
            right[v] = vec_load(b + d * b_pitch + v * LANES);
        UNROLLED (row, rows) {
            const vec left = vec_load_splat(a + row * a_pitch + d);
            UNROLLED (v, vectors)
                sum->at[row][v] = vec_add_products(paired, left, right[v], sum->at[row][v]);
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

INLINE void update_tile(int64_t first, int rows, bool paired, lookahead *ahead, float *after,
                        const float *before, float decay, const float *a, int64_t pitch,
                        const float *b, int64_t depth) {
    fetch_share(ahead);
    tile sum;
    tile_load(&sum, rows, before + first * PANEL, PANEL, decay);
    tile_multiply_as(paired, &sum, rows, a + first * pitch, pitch, b, PANEL, depth, PANEL_VECTORS);
    tile_store(after + first * PANEL, PANEL, &sum, rows, PANEL_VECTORS);
}

/* after = decay before + a b, for a [rows, depth] and b [depth, PANEL] that are zero from `used`
 * on. The two panels may be one. With pairs, `a` is in pairs already and `b` is overwritten. */
INLINE void update_panel(bool paired, lookahead *ahead, float *after, const float *before,
                         int64_t rows, float decay, const float *a, float *b, int64_t depth,
                         int64_t used) {
    if (paired)
        pair_down_columns(b, b, depth, PANEL);
    if (used == depth) /* a constant */
        OVER_TILES(update_tile, rows, paired, ahead, after, before, decay, a, depth >> paired, b,
                   depth >> paired);
    else
        OVER_TILES(update_tile, rows, paired, ahead, after, before, decay, a, depth >> paired, b,
                   (used + paired) >> paired);
}

/* The sides of a product as they are, or their pairs in `spare`. */
INLINE const float *left_side(bool paired, const float *a, int64_t count, float *spare) {
    if (!paired)
        return a;
    pair_along_rows(spare, a, count);
    return spare;
}

INLINE const float *right_side(bool paired, const float *b, int64_t rows, int columns,
                               float *spare) {
    if (!paired)
        return b;
    pair_down_columns(spare, b, rows, columns);
    return spare;
}

/* From [rows, columns] to [columns, rows]. Both are multiples of LANES. */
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
