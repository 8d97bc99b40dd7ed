/* One token's step of a state [keys, columns], which gated_delta and ssd share:
 *
 *     u = gain (v - decay S^T k), or just gain v;   S <- decay S + k u^T;   out = S^T q
 */
#ifndef BACKEND_CPU_STEPS_H
#define BACKEND_CPU_STEPS_H

#include "backend_cpu/states.h"

/* Its rows are whole vectors, with zeros after their ends. */
typedef struct {
    const float *k;
    const float *q;
    const float *v;
    float *out;
    float decay;
    float gain;
    bool delta_rule; /* u has the term with S */
} step;

/* A state on its way from one pool to another, or to the same. */
typedef struct {
    matrix from;
    matrix to;
    float *panels; /* NULL while it is updated where it lies */
} moving_state;

/* Exactly `count` steps follow. The panels are scratch, for keys padded to KEY_MULTIPLE. */
moving_state FOR_ISA(begin_steps)(const matrix *in, const matrix *out, int64_t count,
                                  float *panels);
void FOR_ISA(take_step)(moving_state *state, const step *x);
void FOR_ISA(end_steps)(const moving_state *state);

#endif
