/* Turns each op's own inputs into the gates of the shared recurrence, for both forms and both
 * passes. */
#ifndef BACKEND_CPU_LINEAR_ATTENTION_GATES_H
#define BACKEND_CPU_LINEAR_ATTENTION_GATES_H

#include "backend_cpu/primitives/simd/functions.h"
#include "core/families/recurrence.h"

typedef struct {
    vec beta; /* for ssd, the step size */
    vec decay;
    vec slope; /* the derivative of beta by the caller's value */
    /* Except for ssd, the derivatives of log_decay by the caller's value, and by A_log. */
    vec decay_slope;
    vec rate_slope;
} gates;

/* `raw` is dt + dt_bias. Lanes from `count` on get gates that change nothing. */
INLINE gates ssd_gates(const recurrence *r, vec raw, vec A, int64_t count) {
    const vec free = r->softplus ? vec_softplus(raw) : raw;
    const vec clamped = vec_at_most(vec_at_least(free, vec_splat(r->dt_min)), vec_splat(r->dt_max));
    const vec beta = vec_select(vec_indices(0) < (float)count, clamped, (vec){0});
    return (gates){beta,
                   vec_exp2(beta * vec_finite_decay(A) * LOG2_E),
                   vec_select((free < r->dt_min) | (free > r->dt_max), (vec){0},
                              r->softplus ? vec_sigmoid(raw) : vec_splat(1)),
                   {0},
                   {0}};
}

/* `given` is log_decay, or dt + dt_bias. beta is 1. */
INLINE gates decay_gates(const recurrence *r, vec given, vec A_log) {
    gates g = {.beta = vec_splat(1), .slope = vec_splat(1), .decay_slope = vec_splat(1)};
    vec log_decay = given;
    if (r->raw_decay) {
        const vec rate = vec_at_most(vec_exp2(A_log * LOG2_E), vec_splat(FLT_MAX));
        if (r->decay_floor != 0) {
            const vec x = vec_at_most(vec_finite_decay(rate * given), vec_splat(FLT_MAX));
            log_decay = r->decay_floor * vec_sigmoid(x);
            const vec by_x = log_decay * vec_sigmoid(-x);
            g.decay_slope = by_x * rate;
            g.rate_slope = by_x * x;
        } else {
            log_decay = g.rate_slope = vec_finite_decay(-rate * vec_softplus(given));
            g.decay_slope = -rate * vec_sigmoid(given);
        }
    }
    g.decay = vec_exp2(log_decay * LOG2_E);
    return g;
}

/* Gives gates the delta rule's beta. */
INLINE gates with_beta(const recurrence *r, gates g, vec given) {
    g.beta = r->beta_max != 0 ? r->beta_max * vec_sigmoid(given) : given;
    g.slope = r->beta_max != 0 ? g.beta * vec_sigmoid(-given) : vec_splat(1);
    return g;
}

/* Returns any op's gates, from the values that the call gave. Absent ones are 0. Lanes from `count`
 * on get gates that change nothing. */
INLINE gates find_gates(const recurrence *r, vec log_decay, vec beta, vec A, vec dt_bias,
                        int64_t count) {
    if (!r->delta_rule && !r->unit_beta)
        return ssd_gates(r, beta + dt_bias, A, count);
    gates g = decay_gates(r, (r->unit_beta ? beta : log_decay) + dt_bias, A);
    if (r->delta_rule)
        g = with_beta(r, g, beta);
    g.beta = vec_select(vec_indices(0) < (float)count, g.beta, (vec){0});
    g.decay = vec_select(vec_indices(0) < (float)count, g.decay, vec_splat(1));
    return g;
}

#endif
