/* gated_delta and ssd as one recurrence, which is how every backend takes their backward passes:
 *
 *     S <- exp(log_decay) S;   e = v - S^T k;   S <- S + beta k e^T;   out = S^T q
 *
 * S is [keys, columns]. For ssd, q, k and v are C, B and x; beta is delta, log_decay is delta A,
 * and e is v as it stands. Its `out` then gains D v, and is multiplied by silu(z).
 *
 * With dS the gradient of S, a token goes back as
 *
 *     dS <- dS + q d_out^T;   w = dS^T k;   dS <- exp(log_decay) (dS - beta k w^T)
 *
 * where ssd has no k w^T. Then dv = beta w, and beta's gradient is w . e. The other gradients of a
 * chunk need only its e and w, S before it and dS after it. With a_i the decay from the chunk's
 * start through token i, c_j that from after token j to its end, g_ij that from after j through i,
 * and u = beta e:
 *
 *     M_ij = g_ij (d_out_i . u_j), for j <= i        N_ij = -g_ij (dv_i . u_j), for j < i
 *     dq_i = a_i S d_out_i + sum_j M_ij k_j
 *     dk_i = c_i dS u_i - a_i S dv_i + sum_j (M_ji q_j + (N_ij + N_ji) k_j)
 *
 * The gradient of log_decay at t is the sum of every term that its decay is a factor of:
 *
 *     sum_{i>=t} a_i (q_i . S d_out_i - k_i . S dv_i) + sum_{j<t} c_j k_j . dS u_j
 *         + sum_{j<t<=i} (M_ij q_i . k_j + N_ij k_i . k_j) + a_last <S, dS>
 *
 * All are small where that decay is strong, so no two large numbers have to cancel. */
#ifndef CORE_RECURRENCE_H
#define CORE_RECURRENCE_H

#include "core/backend.h"

/* What an op does not have is absent. */
typedef struct {
    lr_tensor q;
    lr_tensor k;
    lr_tensor v;
    lr_tensor out;
    lr_tensor state_in; /* [slots, heads, keys, columns] */
    lr_tensor state_out;
    lr_tensor log_decay;
    lr_tensor beta; /* for ssd, dt */
    lr_tensor A;
    lr_tensor dt_bias;
    lr_tensor D;
    lr_tensor z;
} recurrence_tensors;

typedef struct {
    recurrence_tensors args;
    recurrence_tensors grads;
    int32_t heads;
    int32_t group; /* heads for each head of q and k */
    int32_t key_dim;
    int32_t value_dim;
    int32_t algorithm;
    float scale;
    float dt_min;
    float dt_max;
    bool delta_rule; /* it is gated_delta */
    bool l2norm;
    bool softplus;
    bool wants_keys;  /* the gradient of q or k */
    bool wants_gates; /* that of log_decay, beta, A or dt_bias */
} recurrence;

recurrence describe_recurrence(const job *j);

/* The forward call on a backward job's inputs, with no outputs, and for ssd without z. It points
 * into that job. */
job forward_of(const job *j);

#endif
