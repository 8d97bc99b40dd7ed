/* Finds the chunks of the delta rule that are too ill-conditioned for bf16 products.
 * core/families/conditioning.h explains the test. */
#ifndef BACKEND_CPU_LINEAR_ATTENTION_CONDITIONING_H
#define BACKEND_CPU_LINEAR_ATTENTION_CONDITIONING_H

#include "backend_cpu/linear_attention/state_panels.h"
#include "core/families/conditioning.h"

/* What the test needs of the Gram matrix K K^T. All heads with the same keys share it. */
typedef struct {
    float below[MOST_CHUNK_TOKENS]; /* each row's sum of squares, left of the diagonal */
    float diagonal[MOST_CHUNK_TOKENS];
} gram_measure;

/* `kk` is [tokens, tokens], and `tokens` is a multiple of LANES. */
INLINE void measure_gram(gram_measure *to, const float *kk, int tokens) {
    const vec lanes = vec_indices(0);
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

/* The test ignores the decays, which can only make a chunk better conditioned. */
INLINE bool needs_f32_products(const gram_measure *keys, const float *beta, int tokens) {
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
