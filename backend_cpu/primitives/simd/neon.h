/* NEON on AArch64: 32 registers of 4 floats. */
#include <arm_neon.h>

#define LANES 4
#define TILE_ROWS 8
#include "backend_cpu/primitives/simd/types.h"

INLINE vec vec_fma(vec a, vec b, vec c) {
    return vfmaq_f32(c, a, b);
}

INLINE vec vec_from_bf16(vec_u16 halves) {
    return (vec)vshll_n_u16((uint16x4_t)halves, 16);
}

INLINE vec_u16 vec_high_halves(vec_u32 words) {
    return (vec_u16)vshrn_n_u32((uint32x4_t)words, 16);
}

INLINE vec vec_from_f16(vec_u16 halves) {
    return vcvt_f32_f16((float16x4_t)halves);
}

INLINE vec_u16 vec_to_f16(vec v) {
    return (vec_u16)vcvt_f16_f32(v);
}

INLINE vec vec_at_least(vec v, vec limit) {
    return vmaxq_f32(v, limit);
}

INLINE vec vec_at_most(vec v, vec limit) {
    return vminq_f32(v, limit);
}
