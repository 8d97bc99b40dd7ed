/* Vectors of LANES floats, and rows and blocks of them.
 *
 * Each instruction set's header defines LANES and TILE_ROWS, the rows of a product that its
 * registers hold. It also has a fused multiply-add, the conversions that it has instructions for,
 * and clamps that pass a NaN through. A HAS_ macro marks anything else that it does better. The
 * rest is written once, here. */
#ifndef BACKEND_CPU_PRIMITIVES_SIMD_SIMD_H
#define BACKEND_CPU_PRIMITIVES_SIMD_SIMD_H

#include "core/element.h"
#include "core/view.h"

#include SIMD_HEADER

#define UNROLLED(index, count)                                                                     \
    _Pragma("GCC unroll 32") for (int index = 0; index < (count); index++)

/* Elements need only their own alignment. */
typedef vec unaligned_vec __attribute__((aligned(4), may_alias));
typedef vec_u16 unaligned_u16 __attribute__((aligned(2), may_alias));

INLINE vec vec_load(const float *from) {
    return *(const unaligned_vec *)from;
}

INLINE void vec_store(float *to, vec v) {
    *(unaligned_vec *)to = v;
}

INLINE vec vec_splat(float x) {
    return x - (vec){0};
}

/* Returns first, first + 1, and so on. */
INLINE vec vec_indices(int first) {
    vec indices = {0};
    UNROLLED (lane, LANES)
        indices[lane] = (float)(first + lane);
    return indices;
}

INLINE vec_mask vec_is_nan(vec v) {
    return v != v; /* NOLINT(misc-redundant-expression) */
}

#ifndef HAS_TO_BF16
INLINE vec_u16 vec_to_bf16(vec v) {
    const vec_u32 bits = (vec_u32)v;
    const vec_u32 rounded = bits + 0x7fff + (bits >> 16 & 1);
    return vec_high_halves(
        (vec_u32)vec_select(vec_is_nan(v), (vec)(bits | 0x400000), (vec)rounded));
}
#endif

/* Loads LANES elements of any float type, from `index` on. */
INLINE vec vec_load_as(const void *base, int32_t dtype, int64_t index) {
    if (dtype == LR_F32)
        return vec_load((const float *)base + index);
    const vec_u16 halves = *(const unaligned_u16 *)((const uint16_t *)base + index);
    return dtype == LR_F16 ? vec_from_f16(halves) : vec_from_bf16(halves);
}

INLINE void vec_store_as(void *base, int32_t dtype, int64_t index, vec v) {
    if (dtype == LR_F32)
        vec_store((float *)base + index, v);
    else
        *(unaligned_u16 *)((uint16_t *)base + index) =
            dtype == LR_F16 ? vec_to_f16(v) : vec_to_bf16(v);
}

/* Copies the first `bytes` of a vector, which is an even number and less than the whole. It touches
 * no byte past them. */
INLINE void copy_few(void *to, const void *from, int64_t bytes) {
    int64_t at = 0;
    UNROLLED (halved, __builtin_ctz(sizeof(vec)) - 1) {
        const int64_t size = (int64_t)sizeof(vec) / 2 >> halved;
        if (bytes & size) {
            memcpy((char *)to + at, (const char *)from + at, (size_t)size);
            at += size;
        }
    }
}

#ifndef HAS_MASKED_LOAD
INLINE vec vec_load_bytes(const void *from, int64_t bytes) {
    vec v = {0};
    copy_few(&v, from, bytes);
    return v;
}
#endif

#ifndef HAS_MASKED_STORE
INLINE void vec_store_bytes(void *to, int64_t bytes, vec v) {
    copy_few(to, &v, bytes);
}
#endif

/* These are vec_load_as and vec_store_as for at most `count` elements. The other lanes load as
 * 0. */
INLINE vec vec_load_some(const void *base, int32_t dtype, int64_t index, int64_t count) {
    if (count >= LANES)
        return vec_load_as(base, dtype, index);
    const int64_t size = float_bytes(dtype);
    const vec part = vec_load_bytes((const char *)base + index * size, count * size);
    return vec_load_as(&part, dtype, 0);
}

INLINE void vec_store_some(void *base, int32_t dtype, int64_t index, int64_t count, vec v) {
    if (count >= LANES) {
        vec_store_as(base, dtype, index, v);
        return;
    }
    const int64_t size = float_bytes(dtype);
    vec part = v;
    vec_store_as(&part, dtype, 0, v);
    vec_store_bytes((char *)base + index * size, count * size, part);
}

/* These functions stay out of line. Otherwise each of their many uses would be compiled for every
 * lane and type. */
APART vec gather_lanes(const void *base, int32_t dtype, int64_t index, int64_t step,
                       int64_t count) {
    if (step == 1)
        return vec_load_some(base, dtype, index, count);
    float lanes[LANES] = {0};
    for (int lane = 0; lane < count && lane < LANES; lane++)
        lanes[lane] = load_float(base, dtype, index + lane * step);
    return vec_load(lanes);
}

APART void scatter_lanes(void *base, int32_t dtype, int64_t index, int64_t step, int64_t count,
                         vec v) {
    if (step == 1 && count > 0) {
        vec_store_some(base, dtype, index, count, v);
        return;
    }
    float lanes[LANES];
    vec_store(lanes, v);
    for (int lane = 0; lane < count && lane < LANES; lane++)
        store_float(base, dtype, index + lane * step, lanes[lane]);
}

/* These move `count` elements that are `step` apart. Lanes past `count` load as 0. */
INLINE vec vec_gather(const void *base, int32_t dtype, int64_t index, int64_t step, int64_t count) {
    if (__builtin_expect(step == 1 && count >= LANES, 1))
        return vec_load_as(base, dtype, index);
    return count > 0 ? gather_lanes(base, dtype, index, step, count) : (vec){0};
}

INLINE void vec_scatter(void *base, int32_t dtype, int64_t index, int64_t step, int64_t count,
                        vec v) {
    if (__builtin_expect(step == 1 && count >= LANES, 1))
        vec_store_as(base, dtype, index, v);
    else
        scatter_lanes(base, dtype, index, step, count, v);
}

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vec_u32){__VA_ARGS__})
#endif

#if LANES == 4
#define ZIP(at) at, (at) + 4, (at) + 1, (at) + 5
#elif LANES == 8
#define ZIP(at) at, (at) + 8, (at) + 1, (at) + 9, (at) + 2, (at) + 10, (at) + 3, (at) + 11
#else
#define ZIP_FOUR(at) at, (at) + 16, (at) + 1, (at) + 17, (at) + 2, (at) + 18, (at) + 3, (at) + 19
#define ZIP(at) ZIP_FOUR(at), ZIP_FOUR((at) + 4)
#endif

INLINE float vec_sum(vec v) {
    UNROLLED (round, __builtin_ctz(LANES))
        v = SHUFFLE(v, v, ZIP(0)) + SHUFFLE(v, v, ZIP(LANES / 2));
    return v[0];
}

#ifndef HAS_TRANSPOSE
/* Each perfect shuffle rotates the bits of (row, lane) by one, so log2(LANES) of them swap the
 * two. */
INLINE void vec_transpose(vec rows[LANES]) {
    UNROLLED (round, __builtin_ctz(LANES)) {
        vec zipped[LANES];
        UNROLLED (i, LANES / 2) {
            zipped[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP(0));
            zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP(LANES / 2));
        }
        UNROLLED (i, LANES)
            rows[i] = zipped[i];
    }
}
#endif

/* Converts a row of `count` elements to f32, with zeros after it up to `padded`. */
INLINE void load_row(float *to, const void *from, int32_t dtype, int64_t count, int64_t padded) {
    for (int64_t i = 0; i < padded; i += LANES)
        vec_store(to + i, vec_gather(from, dtype, i, 1, count - i));
}

INLINE void store_row(void *to, int32_t dtype, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        vec_scatter(to, dtype, i, 1, count - i, vec_load(from + i));
}

#endif
