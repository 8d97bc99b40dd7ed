/* What the two forms of the CPU's matrix product share. With packed operands, a vector holds
 * twice as many inputs. */
#ifndef BACKEND_CPU_OPS_LINEAR_H
#define BACKEND_CPU_OPS_LINEAR_H

#include "backend_cpu/ops/passes.h"
#include "backend_cpu/primitives/product.h"
#include "backend_cpu/primitives/simd/codes.h"
#include "backend_cpu/runtime/threads.h"

typedef struct {
    const lr_linear_args *args;
    int threads;
    product_unit unit;
    int64_t tokens;
    int64_t inputs;
    int64_t outputs;
} linear_call;

/* Each form says how many bytes of scratch memory it needs, and runs with those. */
int64_t FOR_ISA(linear_dots_scratch)(const linear_call *c);
void FOR_ISA(linear_dots)(const linear_call *c, void *scratch);
int64_t FOR_ISA(linear_blocks_scratch)(const linear_call *c);
void FOR_ISA(linear_blocks)(const linear_call *c, void *scratch);

/* Returns element `column` of a token. Tokens are numbered through the whole batch. */
INLINE void *token_at(const lr_tensor *view, int64_t token, int64_t column) {
    return element_at(view, token / view->shape[1], token % view->shape[1], column);
}

static inline vec load_bias(const lr_tensor *bias, int64_t first, int64_t count) {
    return bias->dtype ? vec_gather(view_start(bias), bias->dtype, first * bias->strides[0],
                                    bias->strides[0], count)
                       : (vec){0};
}

/* Returns the 32-bit words that hold `inputs` inputs, padded to whole vectors. */
INLINE int64_t depth_of(bool packed, int64_t inputs) {
    return ceil_div(inputs, LANES << packed) * LANES;
}

INLINE vec load_inputs(bool packed, const void *row, int32_t dtype, int64_t at, int64_t count) {
    return packed ? vec_load_words(row, at, count) : vec_gather(row, dtype, at, 1, count);
}

INLINE void load_token(bool packed, float *to, const void *row, int32_t dtype, int64_t inputs) {
    for (int64_t at = 0; at < inputs; at += LANES << packed)
        vec_store(to + (at >> packed), load_inputs(packed, row, dtype, at, inputs - at));
}

/* ---- Quantised weights ---- */

INLINE const int8_t *row_codes(const lr_linear_args *a, int64_t output) {
    return (const int8_t *)view_start(&a->weight) + output * a->weight.strides[0];
}

/* Returns how many adjacent inputs share a scale. */
INLINE int64_t scale_columns(const lr_linear_args *a) {
    return a->weight_scale.dtype ? a->scale_columns : a->weight.shape[1];
}

/* Returns the scales of one row of the weight, or NULL if it has none. */
INLINE const void *row_scales(const lr_linear_args *a, int64_t output) {
    return a->weight_scale.dtype ? element_at(&a->weight_scale, output / a->scale_rows, 0, 0)
                                 : NULL;
}

/* Returns the factor on the codes that vec_load_codes gives for one block of a row. */
INLINE float block_factor(const lr_linear_args *a, const void *scales, int64_t block) {
    const lr_tensor *s = &a->weight_scale;
    return code_unit(a->weight.dtype) *
           (scales ? load_float(scales, s->dtype, block * s->strides[1]) : 1);
}

#endif
