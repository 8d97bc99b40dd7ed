/* AVX2 with FMA and F16C: 16 registers of 8 floats. */
#include <immintrin.h>

#define LANES 8
#define TILE_ROWS 4
#include "backend_cpu/simd/types.h"

INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vec vec_from_bf16(vec_u16 halves) {
    return (vec)((vec_u32)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
}

INLINE vec vec_from_f16(vec_u16 halves) {
    return _mm256_cvtph_ps((__m128i)halves);
}

INLINE vec_u16 vec_to_f16(vec v) {
    return (vec_u16)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

INLINE vec vec_at_least(vec v, vec limit) {
    return _mm256_max_ps(limit, v);
}

INLINE vec vec_at_most(vec v, vec limit) {
    return _mm256_min_ps(limit, v);
}
