/* Which chunks of the delta rule must not round the sides of their products to bf16. */
#ifndef BACKEND_CPU_OPS_CONDITIONING_H
#define BACKEND_CPU_OPS_CONDITIONING_H

#include "backend_cpu/simd/simd.h"
#include "core/conditioning.h"

enum { MOST_CHUNK_TOKENS = 32 };

/* What the test needs of K K^T, which all heads with those keys share. */
typedef struct {
    float below[MOST_CHUNK_TOKENS]; /* each row's sum of squares, left of the diagonal */
    float diagonal[MOST_CHUNK_TOKENS];
} key_overlaps;

/* `kk` is [tokens, tokens], a multiple of LANES. */
INLINE void measure_overlaps(key_overlaps *to, const float *kk, int tokens) {
    vec lanes;
    UNROLLED (lane, LANES)
        lanes[lane] = (float)lane;
    for (int i = 0; i < tokens; i++, kk += tokens) {
        vec squares = {0};
        for (int j = 0; j < i; j += LANES) {
            const vec row = vec_select(lanes < (float)(i - j), vec_load(kk + j), (vec){0});
            squares = vec_fma(row, row, squares);
        }
        to->below[i] = vec_sum(squares);
        to->diagonal[i] = kk[i];
    }
}

/* It leaves out the decays, which can only make a chunk better conditioned. */
INLINE bool needs_f32_products(const key_overlaps *keys, const float *beta, int tokens) {
    float below = 0;
    float diagonal = 0;
    float reflection = 0;
    for (int i = 0; i < tokens; i++) {
        const float entry = beta[i] * keys->diagonal[i];
        below += beta[i] * beta[i] * keys->below[i];
        diagonal += entry * entry;
        reflection += reflection_of(entry);
    }
    return is_ill_conditioned(below, diagonal, reflection, tokens);
}

#endif
