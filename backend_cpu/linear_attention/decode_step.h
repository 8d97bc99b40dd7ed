/* One step of a state [keys, columns], for every op of linear attention:
 *
 *     u = beta (v + recall_factor S^T recall);   S <- diag(decay) S + k u^T;   out = S^T q */
#ifndef BACKEND_CPU_LINEAR_ATTENTION_DECODE_STEP_H
#define BACKEND_CPU_LINEAR_ATTENTION_DECODE_STEP_H

#include "backend_cpu/linear_attention/state_panels.h"

/* Each row is padded with zeros to whole vectors. */
typedef struct {
    const float *k;
    const float *q;
    const float *v;
    float *out;
    const float *decay;
    const float *recall; /* null for the additive update */
    float recall_factor;
    float beta;
} step;

/* A state on its way from one pool to another, which may be the same. */
typedef struct {
    matrix from;
    matrix to;
    /* This is null if the state is updated in its pool. */
    float *panels;
} moving_state;

/* Exactly `count` steps must follow. `panels` is scratch memory for the state, with its keys padded
 * to KEY_MULTIPLE. */
moving_state FOR_ISA(begin_steps)(const matrix *in, const matrix *out, int64_t count,
                                  float *panels);
void FOR_ISA(take_step)(moving_state *state, const step *x);
void FOR_ISA(end_steps)(const moving_state *state);

#endif
