/* The block product, on which the chunked kernels and `linear` are built. It runs on FMAs, on bf16
 * dot products or on AMX. The last two take operands that are packed as pairs of bf16. */
#ifndef BACKEND_CPU_PRIMITIVES_PRODUCT_H
#define BACKEND_CPU_PRIMITIVES_PRODUCT_H

#include "backend_cpu/primitives/panel.h"
#include "backend_cpu/primitives/prefetcher.h"
#include "backend_cpu/primitives/simd/amx.h"
#include "backend_cpu/runtime/device.h"

/* Only the 16-lane code has other units than FMAs. These are macros so that even an unoptimised
 * build of the rest refers to nothing of them. */
#define is_packed(unit) (LANES == 16 && (unit) != UNIT_FMA)
#define is_amx(unit) (LANES == 16 && (unit) == UNIT_AMX)

/* Calls function(unit, ...) with the unit as a constant, which it is everywhere in this file. */
#define WITH_UNIT(function, unit, ...)                                                             \
    (is_amx(unit)      ? function(UNIT_AMX, __VA_ARGS__)                                           \
     : is_packed(unit) ? function(UNIT_DOTS, __VA_ARGS__)                                          \
                       : function(UNIT_FMA, __VA_ARGS__))

/* Returns the 32-bit words that `count` elements of an operand take. */
INLINE int64_t words_of(product_unit unit, int64_t count) {
    return count >> is_packed(unit);
}

/* Returns the multiple to which a product's rows are padded. */
INLINE int row_multiple(product_unit unit) {
    return is_amx(unit) ? AMX_BLOCK : TILE_ROWS;
}

/* A task calls these around its products. `own` keeps what the thread had configured before. */
INLINE void acquire_unit(product_unit unit, amx_configuration *own) {
    if (is_amx(unit))
        amx_configure(own);
}

INLINE void release_unit(product_unit unit, const amx_configuration *own) {
    if (is_amx(unit))
        amx_load_configuration(own);
}

/* These return an operand as it is, or pack it into `spare`. */
INLINE const float *operand_a(product_unit unit, const float *a, int64_t count, float *spare) {
    if (!is_packed(unit))
        return a;
    pack_a(spare, a, count);
    return spare;
}

INLINE const float *operand_b(product_unit unit, const float *b, int64_t rows, int columns,
                              float *spare) {
    if (!is_packed(unit))
        return b;
    pack_b(spare, b, rows, columns);
    return spare;
}

/* A sum of terms a b, where a is [rows, depth] and b is [depth, PANEL]. Every size counts words.
 * For AMX, the depth is a multiple of AMX_SIDE. */
typedef struct {
    product_unit unit;
    prefetcher *next; /* or NULL */
    const float *a;
    int64_t a_pitch;
    const float *b;
    int64_t b_pitch;
    int64_t depth;
    int64_t terms;
    /* The distances from one term's operands to the next's. */
    int64_t a_step;
    int64_t b_step;
} product;

/* Describes one term, whose a is dense. Here the depth counts elements. */
INLINE product product_of(product_unit unit, prefetcher *next, const float *a, const float *b,
                          int64_t b_pitch, int64_t depth) {
    const int64_t words = words_of(unit, depth);
    return (product){unit, next, a, words, b, b_pitch, words, 1, 0, 0};
}

INLINE void prefetch_during(product p) {
    if (p.next)
        prefetch_share(p.next);
}

/* Adds the product's rows from `first` on to a register tile. */
INLINE void add_to_tile(tile *sum, product p, int64_t first, int rows) {
    prefetch_during(p);
    for (int64_t term = 0; term < p.terms; term++)
        tile_multiply_as(is_packed(p.unit), sum, rows, p.a + term * p.a_step + first * p.a_pitch,
                         p.a_pitch, p.b + term * p.b_step, p.b_pitch, p.depth, PANEL_VECTORS);
}

/* The same for AMX's sums. */
INLINE void add_to_block(product p, int64_t first) {
    for (int64_t term = 0; term < p.terms; term++)
        for (int64_t d = 0; d < p.depth; d += AMX_SIDE) {
            amx_multiply(p.a + term * p.a_step + first * p.a_pitch + d, p.a_pitch,
                         p.b + term * p.b_step + d * p.b_pitch, p.b_pitch);
            prefetch_during(p);
        }
}

INLINE void multiply_tile(int64_t first, int rows, product p, float *to, int64_t pitch) {
    tile sum = {0};
    add_to_tile(&sum, p, first, rows);
    tile_store(to + first * pitch, pitch, &sum, rows, PANEL_VECTORS);
}

INLINE void multiply_block(product p, int64_t first, float *to, int64_t pitch) {
    amx_zero_sums();
    add_to_block(p, first);
    amx_store_sums(to, pitch);
}

/* Stores the product's first `rows` rows, which are a multiple of row_multiple(). */
INLINE void multiply(product p, int64_t rows, float *to, int64_t pitch) {
    if (!is_amx(p.unit)) {
        OVER_TILES(multiply_tile, rows, p, to, pitch);
        return;
    }
    for (int64_t first = 0; first < rows; first += AMX_BLOCK)
        multiply_block(p, first, to + first * pitch, pitch);
}

INLINE void multiply_add_tile(int64_t first, int rows, product p, float *to, int64_t pitch,
                              const float *from, float factor) {
    tile sum;
    tile_load(&sum, rows, from + first * pitch, pitch, factor);
    add_to_tile(&sum, p, first, rows);
    tile_store(to + first * pitch, pitch, &sum, rows, PANEL_VECTORS);
}

/* Computes to = factor from + the product. `to` may be `from`. */
INLINE void multiply_add(product p, int64_t rows, float *to, int64_t pitch, const float *from,
                         float factor) {
    if (!is_amx(p.unit)) {
        OVER_TILES(multiply_add_tile, rows, p, to, pitch, from, factor);
        return;
    }
    /* AMX cannot scale its sums. All are scaled first, so that no load waits for a store. */
    for (int64_t at = 0; at < rows * pitch && (factor != 1 || to != from); at += pitch)
        UNROLLED (v, PANEL_VECTORS)
            vec_store(to + at + v * LANES, vec_load(from + at + v * LANES) * factor);
    for (int64_t first = 0; first < rows; first += AMX_BLOCK) {
        amx_load_sums(to + first * pitch, pitch);
        add_to_block(p, first);
        amx_store_sums(to + first * pitch, pitch);
    }
}

/* Calls epilogue(first, rows, tile *, ...) on each register tile of the product's first `count`
 * rows. AMX hands over its sums through memory. */
#define OVER_PRODUCT(epilogue, p, count, ...)                                                      \
    do {                                                                                           \
        if (!is_amx((p).unit)) {                                                                   \
            OVER_TILES(FINISH_TILE, count, epilogue, p, __VA_ARGS__);                              \
            break;                                                                                 \
        }                                                                                          \
        _Alignas(vec) float block_[AMX_BLOCK][AMX_BLOCK];                                          \
        for (int64_t first_ = 0; first_ < (count); first_ += TILE_ROWS) {                          \
            if (first_ % AMX_BLOCK == 0)                                                           \
                multiply_block(p, first_, block_[0], AMX_BLOCK);                                   \
            tile sum_;                                                                             \
            tile_load(&sum_, TILE_ROWS, block_[first_ % AMX_BLOCK], AMX_BLOCK, 1);                 \
            epilogue(first_, TILE_ROWS, &sum_, __VA_ARGS__);                                       \
        }                                                                                          \
    } while (0)

#define FINISH_TILE(first, rows, epilogue, p, ...)                                                 \
    do {                                                                                           \
        tile sum_ = {0};                                                                           \
        add_to_tile(&sum_, p, first, rows);                                                        \
        epilogue(first, rows, &sum_, __VA_ARGS__);                                                 \
    } while (0)

/* Computes after = decay before + a b for one panel of a state, where a is [rows, depth] and b is
 * [depth, PANEL]. Both are zero from depth `used` on. a is an operand already, and b is packed in
 * place. */
INLINE void update_panel(product_unit unit, prefetcher *next, float *after, const float *before,
                         int64_t rows, float decay, const float *a, float *b, int64_t depth,
                         int64_t used) {
    product p = product_of(unit, next, a, operand_b(unit, b, depth, PANEL, b), PANEL, depth);
    /* A whole chunk gets loops of constant length. */
    if (used == depth || is_amx(unit)) {
        multiply_add(p, rows, after, PANEL, before, decay);
        return;
    }
    p.depth = words_of(unit, used + is_packed(unit));
    multiply_add(p, rows, after, PANEL, before, decay);
}

#endif
