/* What the two passes of the gated norm share on the CPU. A row is one group of one token. */
#ifndef BACKEND_CPU_OPS_RMS_NORM_H
#define BACKEND_CPU_OPS_RMS_NORM_H

#include "backend_cpu/ops/passes.h"
#include "backend_cpu/primitives/rows.h"
#include "backend_cpu/primitives/simd/functions.h"
#include "backend_cpu/runtime/threads.h"
#include "backend_cpu/runtime/view.h"

typedef struct {
    row x;
    row gate;
    row weight;
    row out;
} operands;

INLINE row token_row(const lr_tensor *view, int64_t b, int64_t t, int64_t g) {
    return (row){view->dtype ? element_at(view, b, t, g) : NULL, view->dtype, view->strides[3]};
}

/* Returns row `index` of `a`, which holds either the arguments or their gradients. */
static inline operands find_operands(const job *j, const lr_rms_norm_args *a, int64_t index) {
    const int64_t *size = j->size.of;
    const int64_t g = index % size[GROUPS];
    const int64_t t = index / size[GROUPS] % size[TIME];
    const int64_t b = index / size[GROUPS] / size[TIME];
    const lr_tensor *weight = &a->weight;
    return (operands){
        token_row(&a->x, b, t, g),
        token_row(&a->gate, b, t, g),
        {weight->dtype ? element_at(weight, g, 0, 0) : NULL, weight->dtype, weight->strides[1]},
        token_row(&a->out, b, t, g)};
}

/* Returns the gate's factor and its derivative. */
INLINE silu_pair activate(vec z, bool is_sigmoid) {
    return is_sigmoid ? (silu_pair){vec_sigmoid(z), vec_sigmoid(z) * vec_sigmoid(-z)}
                      : vec_silu_and_slope(z);
}

INLINE bool is_absent_or_dense(row r) {
    return !r.data || r.step == 1;
}

#endif
