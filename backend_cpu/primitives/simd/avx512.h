/* AVX-512: 32 registers of 16 floats. */
#include <immintrin.h>

#define LANES 16
#define TILE_ROWS 8
#include "backend_cpu/primitives/simd/types.h"

INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

/* Each lane's number, for a permutation of 16-bit halves. */
static const vec_u32 EACH_LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE vec vec_from_bf16(vec_u16 halves) {
    return (vec)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)(EACH_LANE << 16),
                                               _mm512_castsi256_si512((__m256i)halves));
}

#define HAS_TO_BF16
INLINE vec_u16 vec_to_bf16(vec v) {
    const __m512i bits = (__m512i)v;
    const __mmask16 odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
    __m512i rounded =
        _mm512_mask_add_epi32((__m512i)((vec_u32)v + 0x7fff), odd, bits, _mm512_set1_epi32(0x8000));
    rounded = _mm512_mask_or_epi32(rounded, _mm512_cmp_ps_mask(v, v, _CMP_UNORD_Q), bits,
                                   _mm512_set1_epi32(0x400000));
    const vec_u32 highs = (4 * EACH_LANE + 1) | (4 * EACH_LANE + 3) << 16;
    return (vec_u16)_mm512_castsi512_si256(_mm512_permutexvar_epi16((__m512i)highs, rounded));
}

INLINE vec vec_from_f16(vec_u16 halves) {
    return _mm512_cvtph_ps((__m256i)halves);
}

INLINE vec_u16 vec_to_f16(vec v) {
    return (vec_u16)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

#define HAS_BYTE_LOADS
INLINE vec_i16 vec_load_bytes_as_i16(const int8_t *from) {
    return (vec_i16)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
}

INLINE vec_mask vec_load_bytes_as_i32(const int8_t *from) {
    return (vec_mask)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
}

#define HAS_MASKED_LOAD
INLINE vec vec_load_bytes(const void *from, int64_t bytes) {
    return (vec)_mm512_maskz_loadu_epi16((1U << bytes / 2) - 1, from);
}

#define HAS_MASKED_STORE
INLINE void vec_store_bytes(void *to, int64_t bytes, vec v) {
    _mm512_mask_storeu_epi16(to, (1U << bytes / 2) - 1, (__m512i)v);
}

INLINE vec vec_at_least(vec v, vec limit) {
    return _mm512_max_ps(limit, v);
}

INLINE vec vec_at_most(vec v, vec limit) {
    return _mm512_min_ps(limit, v);
}

/* AVX-512 has instructions for the two steps around the polynomial of 2^x. With them, x needs no
 * clamp. */
#define HAS_SCALE
INLINE vec vec_fraction(vec x) {
    return _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

INLINE vec vec_scale(vec x, vec exponent) {
    return _mm512_scalef_ps(x, exponent);
}
