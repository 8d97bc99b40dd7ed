/* Turns ssd's dt into the gates of the shared recurrence, for both forms and both passes. */
#ifndef BACKEND_CPU_LINEAR_ATTENTION_GATES_H
#define BACKEND_CPU_LINEAR_ATTENTION_GATES_H

#include "backend_cpu/primitives/simd/functions.h"
#include "core/families/recurrence.h"

typedef struct {
    vec beta; /* the step size, delta */
    vec decay;
    vec slope; /* the derivative of beta with respect to dt */
} gates;

/* `raw` is dt + dt_bias. Lanes from `count` on get gates that change nothing. */
INLINE gates ssd_gates(const recurrence *r, vec raw, vec A, int64_t count) {
    const vec free = r->softplus ? vec_softplus(raw) : raw;
    const vec clamped = vec_at_most(vec_at_least(free, vec_splat(r->dt_min)), vec_splat(r->dt_max));
    const vec beta = vec_select(vec_indices(0) < (float)count, clamped, (vec){0});
    return (gates){beta, vec_exp2(beta * vec_finite_decay(A) * LOG2_E),
                   vec_select((free < r->dt_min) | (free > r->dt_max), (vec){0},
                              r->softplus ? vec_sigmoid(raw) : vec_splat(1))};
}

#endif
