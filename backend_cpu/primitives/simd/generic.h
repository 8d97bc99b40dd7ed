/* Vectors of 4 floats in the compiler's own vector extension, for any processor. With
 * LINREC_SIXTEEN_LANES it takes AVX-512's shape, so that a machine without those instructions can
 * test the 16-lane source. */
#include "core/element.h"

#ifdef LINREC_SIXTEEN_LANES
#include <immintrin.h>

#define LANES 16
#define TILE_ROWS 8
#else
#define LANES 4
#define TILE_ROWS 4
#endif
#include "backend_cpu/primitives/simd/types.h"

INLINE vec vec_fma(vec a, vec b, vec c) {
#ifdef LINREC_SIXTEEN_LANES
    union {
        vec whole;
        __m256 half[2];
    } x = {a}, y = {b}, sum = {c};
    sum.half[0] = _mm256_fmadd_ps(x.half[0], y.half[0], sum.half[0]);
    sum.half[1] = _mm256_fmadd_ps(x.half[1], y.half[1], sum.half[1]);
    return sum.whole;
#elif defined(__FP_FAST_FMAF) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    /* Left to itself, the compiler might fuse the product that made `c`. */
    for (int lane = 0; lane < LANES; lane++)
        c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
#else
    return a * b + c;
#endif
}

INLINE vec vec_from_bf16(vec_u16 halves) {
    return (vec)(__builtin_convertvector(halves, vec_u32) << 16);
}

INLINE vec_u16 vec_high_halves(vec_u32 words) {
    return __builtin_convertvector(words >> 16, vec_u16);
}

/* These two are long, and inlining them at every load and store would double the time of a build.
 */
APART vec vec_from_f16(vec_u16 halves) {
    vec v = {0};
    for (int lane = 0; lane < LANES; lane++)
        v[lane] = from_f16(halves[lane]);
    return v;
}

APART vec_u16 vec_to_f16(vec v) {
    vec_u16 halves = {0};
    for (int lane = 0; lane < LANES; lane++)
        halves[lane] = to_f16(v[lane]);
    return halves;
}

INLINE vec vec_at_least(vec v, vec limit) {
    return vec_select(v < limit, limit, v);
}

INLINE vec vec_at_most(vec v, vec limit) {
    return vec_select(v > limit, limit, v);
}
