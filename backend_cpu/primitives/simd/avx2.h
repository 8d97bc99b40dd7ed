/* AVX2 with FMA and F16C: 16 registers of 8 floats. */
#include <immintrin.h>

#define LANES 8
#define TILE_ROWS 4
#include "backend_cpu/primitives/simd/types.h"

INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vec vec_from_bf16(vec_u16 halves) {
    return (vec)((vec_u32)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
}

INLINE vec_u16 vec_high_halves(vec_u32 words) {
    const __m256i odd = _mm256_set1_epi64x(0x0f0e0b0a07060302);
    return (vec_u16)_mm256_castsi256_si128(
        _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)words, odd), 0x08));
}

INLINE vec vec_from_f16(vec_u16 halves) {
    return _mm256_cvtph_ps((__m128i)halves);
}

INLINE vec_u16 vec_to_f16(vec v) {
    return (vec_u16)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

#define HAS_BYTE_LOADS
INLINE vec_i16 vec_load_bytes_as_i16(const int8_t *from) {
    return (vec_i16)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
}

INLINE vec_mask vec_load_bytes_as_i32(const int8_t *from) {
    return (vec_mask)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
}

/* Only the masked load is used, because the masked store is slow on AMD's processors. */
#define HAS_MASKED_LOAD
INLINE vec vec_load_bytes(const void *from, int64_t bytes) {
    const vec_mask after = (vec_mask){0, 1, 2, 3, 4, 5, 6, 7} - (int32_t)(bytes >> 2);
    const vec_mask words = (vec_mask)_mm256_maskload_epi32(from, (__m256i)after);
    return (vec)(bytes & 2 ? words | ((after == 0) & ((const uint16_t *)from)[(bytes >> 1) - 1])
                           : words);
}

INLINE vec vec_at_least(vec v, vec limit) {
    return _mm256_max_ps(limit, v);
}

INLINE vec vec_at_most(vec v, vec limit) {
    return _mm256_min_ps(limit, v);
}

/* A shuffle across the halves of a register costs two, so this transposes each 4 x 4 block within
 * its half, and then swaps two of the blocks. */
#define HAS_TRANSPOSE
INLINE void vec_transpose(vec rows[LANES]) {
    vec blocks[LANES];
#pragma GCC unroll 2
    for (int i = 0; i < LANES; i += 4) {
        const vec low[] = {_mm256_unpacklo_ps(rows[i], rows[i + 2]),
                           _mm256_unpacklo_ps(rows[i + 1], rows[i + 3])};
        const vec high[] = {_mm256_unpackhi_ps(rows[i], rows[i + 2]),
                            _mm256_unpackhi_ps(rows[i + 1], rows[i + 3])};
        blocks[i] = _mm256_unpacklo_ps(low[0], low[1]);
        blocks[i + 1] = _mm256_unpackhi_ps(low[0], low[1]);
        blocks[i + 2] = _mm256_unpacklo_ps(high[0], high[1]);
        blocks[i + 3] = _mm256_unpackhi_ps(high[0], high[1]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(blocks[i], blocks[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(blocks[i], blocks[i + 4], 0x31);
    }
}
