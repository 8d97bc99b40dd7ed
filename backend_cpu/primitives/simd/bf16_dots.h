/* bf16 dot products, as in AVX512-BF16's vdpbf16ps. Each 32-bit word holds two bf16, the earlier
 * one in the low half, so one instruction does two steps of a sum. They are used only where
 * job_unit() allows it. */
#ifndef BACKEND_CPU_PRIMITIVES_SIMD_BF16_DOTS_H
#define BACKEND_CPU_PRIMITIVES_SIMD_BF16_DOTS_H

#include "backend_cpu/primitives/simd/simd.h"

#include <stdbool.h>

#ifdef __AVX512BF16__
INLINE vec vec_dot_bf16(vec a, vec b, vec sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

/* Rounds all of `first`, and then all of `second`, to bf16. */
INLINE vec vec_narrow(vec first, vec second) {
    return (vec)_mm512_cvtne2ps_pbh(second, first);
}

/* Rounds both vectors, and puts lane i of each into word i. */
INLINE vec vec_interleave(vec earlier, vec later) {
    return (vec)_mm512_permutexvar_epi16((__m512i)(EACH_LANE | (EACH_LANE + LANES) << 16),
                                         (__m512i)vec_narrow(earlier, later));
}
#else /* emulated, to test the 16-lane source on other processors */
INLINE vec vec_dot_bf16(vec a, vec b, vec sum) {
    sum = vec_fma((vec)((vec_u32)a & 0xffff0000), (vec)((vec_u32)b & 0xffff0000), sum);
    return vec_fma((vec)((vec_u32)a << 16), (vec)((vec_u32)b << 16), sum);
}

INLINE vec vec_narrow(vec first, vec second) {
    const union {
        vec_u16 halves[2];
        vec words;
    } both = {{vec_to_bf16(first), vec_to_bf16(second)}};
    return both.words;
}

INLINE vec vec_interleave(vec earlier, vec later) {
    return (vec)((vec_u32)vec_from_bf16(vec_to_bf16(earlier)) >> 16 |
                 (vec_u32)vec_from_bf16(vec_to_bf16(later)));
}
#endif

/* From here on, `bf16_dots` is a constant. */
INLINE vec vec_add_products(bool bf16_dots, vec a, vec b, vec sum) {
    return bf16_dots ? vec_dot_bf16(a, b, sum) : vec_fma(a, b, sum);
}

/* Broadcasts a word as an integer, because float arithmetic could change the bits of two bf16. */
INLINE vec vec_load_splat(const float *from) {
    typedef uint32_t word __attribute__((may_alias));
    return (vec)(*(const word *)from + (vec_u32){0});
}

/* Loads 2 LANES elements of bf16. Those past `count` load as 0. */
INLINE vec vec_load_words(const void *base, int64_t index, int64_t count) {
    vec words = {0};
    if (__builtin_expect(count >= 2 * LANES, 1))
        memcpy(&words, (const uint16_t *)base + index, sizeof words);
    else if (count > 0)
        memcpy(&words, (const uint16_t *)base + index, (size_t)count * sizeof(uint16_t));
    return words;
}

/* Packs a product's operand A, whose rows run along the depth. `count` is a multiple of 2 LANES,
 * and `to` may be `from`. */
INLINE void pack_a(float *to, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += 2 * LANES)
        vec_store(to + i / 2, vec_narrow(vec_load(from + i), vec_load(from + i + LANES)));
}

/* Packs operand B, from [rows, columns] to [rows / 2, columns] words. `to` may be `from`. */
INLINE void pack_b(float *to, const float *from, int64_t rows, int columns) {
    for (int64_t row = 0; row < rows; row += 2, from += 2 * columns, to += columns)
        UNROLLED (v, columns / LANES)
            vec_store(to + v * LANES, vec_interleave(vec_load(from + v * LANES),
                                                     vec_load(from + columns + v * LANES)));
}

#endif
