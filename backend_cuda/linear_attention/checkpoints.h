/* The checkpoints that the forward pass leaves for the backward pass, and the arrays of the same
 * layout that the backward state pass fills. */
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_CHECKPOINTS_H
#define BACKEND_CUDA_LINEAR_ATTENTION_CHECKPOINTS_H

#include "backend_cuda/linear_attention/variants.h"

typedef struct {
    int64_t strips;
    int64_t state_bytes; /* of S or dS, for every chunk */
    int64_t token_bytes; /* of u or w, for every token; 0 without the delta rule */
} checkpoint_sizes;

/* Returns whether the backward pass runs at f32 accuracy. It does so for the recurrent algorithm
 * too, which promises tighter bounds than the 16-bit kernels keep. */
bool is_tf32x3_backward(const job *j, const recurrence *r);

checkpoint_sizes measure_checkpoints(const job *j, const recurrence *r);

/* Lays the checkpoints out in `bytes`, which may be null. */
checkpoint_arrays checkpoints_in(const job *j, const recurrence *r, void *bytes);

/* Returns the size of `saved`, which is 0 unless the forward pass has the 16-bit chunked form. */
int64_t saved_checkpoint_bytes(const job *j, const recurrence *r, const schedule *work);

#endif
