/* gated_delta, gated_linear and ssd as one linear attention recurrence. Every backend's kernels
 * take this description in place of the three descriptors:
 *
 *     S <- exp(log_decay) S;   e = v - S^T k;   S <- S + beta k e^T;   out = S^T q
 *
 * S is [keys, columns]. That is the delta-rule update. ssd has the additive update, in which e is v
 * itself. Its q, k and v are C, B and x, its beta is the step size delta, and its log_decay is
 * delta A. Its `out` then gains D v, and is multiplied by silu(z). gated_linear has the additive
 * update with a beta of 1. These equations hold where the decay has one value for each head, and
 * keyed.h has those for all other calls.
 *
 * With dS the gradient of S, the backward step for one token is
 *
 *     dS <- dS + q d_out^T;   w = dS^T k;   dS <- exp(log_decay) (dS - beta k w^T)
 *
 * where ssd has no k w^T. Then dv = beta w, and beta's gradient is w . e. The other gradients of a
 * chunk need only its e and w, S before it and dS after it. Let a_i be the decay from the chunk's
 * start through token i, c_j the decay from after token j to the chunk's end, g_ij the decay from
 * after j through i, and u = beta e. Then:
 *
 *     M_ij = g_ij (d_out_i . u_j), for j <= i        N_ij = -g_ij (dv_i . u_j), for j < i
 *     dq_i = a_i S d_out_i + sum_j M_ij k_j
 *     dk_i = c_i dS u_i - a_i S dv_i + sum_j (M_ji q_j + (N_ij + N_ji) k_j)
 *
 * The gradient of log_decay at token t is the sum of every term that has its decay as a factor:
 *
 *     sum_{i>=t} a_i (q_i . S d_out_i - k_i . S dv_i) + sum_{j<t} c_j k_j . dS u_j
 *         + sum_{j<t<=i} (M_ij q_i . k_j + N_ij k_i . k_j) + a_last <S, dS>
 *
 * Where that decay is strong, all of those terms are small, so no two large numbers have to
 * cancel. */
#ifndef CORE_FAMILIES_RECURRENCE_H
#define CORE_FAMILIES_RECURRENCE_H

#include "core/backend.h"
#include "core/families/invariance.h"
#include "core/families/keyed.h"

/* The tensors of any of the ops. Those that an op does not have are absent. */
typedef struct {
    lr_tensor q;
    lr_tensor k;
    lr_tensor v;
    lr_tensor out;
    lr_tensor state_in; /* [slots, heads, keys, columns] */
    lr_tensor state_out;
    lr_tensor log_decay; /* with raw_decay, dt */
    lr_tensor beta;      /* for ssd, dt; with unit_beta, what would be in log_decay */
    lr_tensor A;         /* A_log, except for ssd */
    lr_tensor dt_bias;
    lr_tensor D;
    lr_tensor z;
    lr_tensor a;
    lr_tensor b;
    lr_tensor bonus;
} recurrence_tensors;

typedef struct {
    recurrence_tensors args;
    recurrence_tensors grads;
    /* Where the snapshots go, if the job has any. Unless the backend has offered to chain them,
     * they are drafts: the algorithm is recurrent, and there are no snapshot_tokens. */
    lr_tensor snapshot_pool;
    int32_t heads;
    int32_t group; /* heads for each head of q and k */
    int32_t key_dim;
    int32_t value_dim;
    int32_t algorithm;
    float scale;
    float dt_min;
    float dt_max;
    float decay_floor;
    float beta_max;
    bool raw_decay;  /* the decay comes from dt, other than by ssd's step size */
    bool delta_rule; /* the update is the delta rule's, and not additive */
    bool keyed;      /* the call takes the form of keyed.h */
    bool unit_beta;  /* it is gated_linear on ssd's kernels, which load only one gate */
    bool l2norm;
    bool softplus;
    bool wants_keys;  /* the gradient of q, k, a or b is wanted */
    bool wants_gates; /* the gradient of log_decay, beta, A, dt_bias or bonus is wanted */
} recurrence;

recurrence describe_recurrence(const job *j);

/* Returns the `keyed` of that description. */
bool is_keyed(const job *j);

static inline bool has_keyed_operand(const recurrence *r, int which) {
    return which == READER_Q ||
           (which == WRITER_K ? !r->delta_rule : r->delta_rule || r->args.a.dtype);
}

/* With the algorithm `invariant`, a GPU's chunked form leaves each sequence's state in the
 * workspace, for the remainder. That pool is f32, has a row for each sequence, and has the caller's
 * order. */
int64_t carried_state_bytes(const recurrence *r);
lr_tensor carried_states(const job *j, const recurrence *r, int64_t offset);

/* Returns the forward job on a backward job's inputs, with no outputs and, for ssd, without
 * z. The result points into the backward job. */
job forward_of(const job *j, int32_t algorithm);

#endif
