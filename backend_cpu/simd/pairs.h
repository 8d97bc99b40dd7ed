/* Pairs: two bf16 in the place of a float, the earlier in the low half. A dot product of pairs does
 * two steps of a sum in the time of one. It runs only where multiplies_pairs() allows. */
#ifndef BACKEND_CPU_SIMD_PAIRS_H
#define BACKEND_CPU_SIMD_PAIRS_H

#include "backend_cpu/simd/simd.h"

#include <stdbool.h>

#ifdef __AVX512BF16__
INLINE vec vec_dot_pairs(vec a, vec b, vec sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

/* All of `first`, then all of `second`. */
INLINE vec vec_narrow(vec first, vec second) {
    return (vec)_mm512_cvtne2ps_pbh(second, first);
}

/* Each lane of `earlier` with the same of `later`. */
INLINE vec vec_pair(vec earlier, vec later) {
    return (vec)_mm512_permutexvar_epi16((__m512i)(EACH_LANE | (EACH_LANE + LANES) << 16),
                                         (__m512i)vec_narrow(earlier, later));
}
#else /* the same, for testing the 16-lane source on other processors */
INLINE vec vec_dot_pairs(vec a, vec b, vec sum) {
    sum = vec_fma((vec)((vec_u32)a & 0xffff0000), (vec)((vec_u32)b & 0xffff0000), sum);
    return vec_fma((vec)((vec_u32)a << 16), (vec)((vec_u32)b << 16), sum);
}

INLINE vec vec_narrow(vec first, vec second) {
    const union {
        vec_u16 halves[2];
        vec pairs;
    } both = {{vec_to_bf16(first), vec_to_bf16(second)}};
    return both.pairs;
}

INLINE vec vec_pair(vec earlier, vec later) {
    return (vec)((vec_u32)vec_from_bf16(vec_to_bf16(earlier)) >> 16 |
                 (vec_u32)vec_from_bf16(vec_to_bf16(later)));
}
#endif

/* `paired` is a constant from here on. */
INLINE vec vec_add_products(bool paired, vec a, vec b, vec sum) {
    return paired ? vec_dot_pairs(a, b, sum) : vec_fma(a, b, sum);
}

/* Arithmetic could change the bits of a pair. */
INLINE vec vec_load_splat(const float *from) {
    typedef uint32_t word __attribute__((may_alias));
    return (vec)(*(const word *)from + (vec_u32){0});
}

/* 2 LANES elements of bf16, of which those past `count` load as 0. */
INLINE vec vec_load_pairs(const void *base, int64_t index, int64_t count) {
    vec pairs = {0};
    if (__builtin_expect(count >= 2 * LANES, 1))
        memcpy(&pairs, (const uint16_t *)base + index, sizeof pairs);
    else if (count > 0)
        memcpy(&pairs, (const uint16_t *)base + index, (size_t)count * sizeof(uint16_t));
    return pairs;
}

/* Rounds the left side of a product. `count` is a multiple of 2 LANES, and `to` may be `from`. */
INLINE void pair_along_rows(float *to, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += 2 * LANES)
        vec_store(to + i / 2, vec_narrow(vec_load(from + i), vec_load(from + i + LANES)));
}

/* Rounds the right side, from [rows, columns] to [rows / 2, columns]. `to` may be `from`. */
INLINE void pair_down_columns(float *to, const float *from, int64_t rows, int columns) {
    for (int64_t row = 0; row < rows; row += 2, from += 2 * columns, to += columns)
        UNROLLED (v, columns / LANES)
            vec_store(to + v * LANES,
                      vec_pair(vec_load(from + v * LANES), vec_load(from + columns + v * LANES)));
}

/* Calls function(paired, ...) with a constant. */
#define WITH_PAIRS(function, paired, ...)                                                          \
    (LANES == 16 && (paired) ? function(true, __VA_ARGS__) : function(false, __VA_ARGS__))

#endif
