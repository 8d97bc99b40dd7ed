/* What the host passes to the backward kernels of gated_delta and ssd. core/recurrence.h has the
 * equations. The kernels run in this order:
 *
 *   the forward pass   for a history that was not saved, and for the output before ssd's gate
 *   gate               ssd's z, and D unless `gradients` finds it
 *   prepare            each chunk's gates and triangles
 *   walk               dS back through the chunks, and dv; it leaves dS and w beside the history.
 *                      A split sequence is first summarised and chained, as it is going forward
 *   gradients          all chunks at once: dq, dk and the terms of the gates' gradients
 *   finish             adds up what blocks have found apart
 *
 * At f32 accuracy, `precise` prepares and walks, in both directions. */
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_CALL_H
#define BACKEND_CUDA_LINEAR_ATTENTION_CALL_H

#include "backend_cuda/runtime/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    view q;
    view k;
    view v;
    view out; /* among the arguments: ssd's before its gate, and then that one's gradient */
    view state_in;
    view state_out;
    view log_decay;
    view beta;
    view A;
    view dt_bias;
    view D;
    view z;
} recurrence_views;

typedef struct {
    recurrence_views args;
    recurrence_views grads;
    sequences sequences;
    schedule work;
    checkpoint_arrays checkpoints;
    void *d_states;      /* like history.states, after each chunk; null if only the walk runs */
    void *w;             /* like history.u; null for ssd, or without d_states */
    void *gates;         /* [chunks, heads] */
    void *intra_results; /* [chunks, heads], or four times the chunks at f32 accuracy */
    void *low_terms;     /* [chunks, heads], for gated_delta in 16 bits */
    view summaries;      /* as the forward pass has them */
    float *summary_decays;
    float *gate_terms; /* [chunks, heads, slabs] */
    float *head_sums;  /* [2, chunks, heads]: the gradients of A and dt_bias */
    float *skip_sums;  /* [chunks, heads, value_dim]: that of D */
    /* Where `gradients` writes dq and dk: their own places, or f32 [shares * batch, ...]. */
    view key_parts[2];
    int64_t batch;
    int32_t heads;
    int32_t group;
    int32_t key_dim;
    int32_t value_dim;
    int32_t keys; /* key_dim, padded to a size that the kernels are built for */
    int32_t summary_columns;
    int32_t slabs;        /* blocks of `gradients` that share the keys of a chunk */
    int32_t shares;       /* and that share the heads of a group */
    int32_t shared_bytes; /* the most that a block may have */
    float scale;
    float dt_min;
    float dt_max;
    bool tf32x3; /* at f32 accuracy, on activations of f32 or f16 */
    bool delta_rule;
    bool l2norm;
    bool softplus;
    bool in_parts;
    bool sums_skips;       /* `gradients` finds that of D, and `gate` does not run */
    bool sm90a_state_pass; /* it takes the kernels of that folder */
    bool sm90a_gradients;
} recurrence_call;

enum {
    RECURRENCE_GATES_BYTES = 1024,
    RECURRENCE_INTRA_BYTES = 11296,
    RECURRENCE_LOW_TERMS_BYTES = 5120,
    RECURRENCE_TF32X3_INTRA_BYTES = 2336,
    RECURRENCE_TERMS_BYTES = 768,
    RECURRENCE_STATE_PASS_COLUMNS = 64,
    /* The keys of a block of `gradients`, whose five sums over them fill its registers; and the
     * columns of one of its steps. */
    RECURRENCE_SLAB = 128,
    RECURRENCE_SLICE = 32,
    /* The same at f32 accuracy, where shared memory is the limit. */
    RECURRENCE_TF32X3_SLAB = 32,
    RECURRENCE_TF32X3_SLICE = 16,
};

cudaError_t launch_ssd_gate_backward(const recurrence_call *c, cudaStream_t stream);
cudaError_t launch_recurrence_intra(const recurrence_call *c, cudaStream_t stream);
cudaError_t launch_recurrence_state_pass(const recurrence_call *c, bool reduces,
                                         cudaStream_t stream);
cudaError_t launch_recurrence_state_pass_sm90a(const recurrence_call *c, bool reduces,
                                               cudaStream_t stream);
cudaError_t launch_recurrence_tf32x3(const recurrence_call *c, cudaStream_t stream);
cudaError_t launch_recurrence_gradients(const recurrence_call *c, cudaStream_t stream);
cudaError_t launch_recurrence_gradients_sm90a(const recurrence_call *c, cudaStream_t stream);
cudaError_t launch_finish_gates(const recurrence_call *c, cudaStream_t stream);
cudaError_t launch_finish_keys(const recurrence_call *c, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
