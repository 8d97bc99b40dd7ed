/* The backward pass of linear attention. call.h lists its kernels. */
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_BACKWARD_H
#define BACKEND_CUDA_LINEAR_ATTENTION_BACKWARD_H

#include "backend_cuda/linear_attention/forward.h"

typedef struct {
    forward_plan recompute;
    const struct backward_variant *variant;
    schedule work;
    int32_t slabs;
    int32_t shares;
    bool uses_saved; /* the checkpoints are in `saved`, and not in a region of their own */
    int64_t region[MAX_REGIONS];
} backward_plan;

/* Fills in `p`, and returns what enqueue_backward needs of it. */
backward_plan plan_backward(const job *j, plan *p);
cudaError_t enqueue_backward(const job *j, const backward_plan *b, range_check check);

lr_status plan_keyed_backward(const job *j, plan *p);
cudaError_t enqueue_keyed_backward(const job *j, const plan *p);

#endif
