/* AVX-512: 32 registers of 16 floats. */
#include <immintrin.h>

#define LANES 16
#define TILE_ROWS 8
#include "backend_cpu/simd/types.h"

INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vec vec_from_bf16(vec_u16 halves) {
    return (vec)((vec_u32)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
}

INLINE vec_u16 vec_high_halves(vec_u32 words) {
    return (vec_u16)_mm512_cvtepi32_epi16((__m512i)(words >> 16));
}

INLINE vec vec_from_f16(vec_u16 halves) {
    return _mm512_cvtph_ps((__m256i)halves);
}

INLINE vec_u16 vec_to_f16(vec v) {
    return (vec_u16)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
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
