/* What the token shift's host code passes to its kernels. */
#ifndef BACKEND_CUDA_OPS_TOKEN_SHIFT_H
#define BACKEND_CUDA_OPS_TOKEN_SHIFT_H

#include "backend_cuda/common/sequences.h"
#include "core/families/segments.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The tokens that a thread takes. It reads one more, which comes from the cache. */
enum { SHIFT_TOKENS = 8 };

/* One descriptor: the tensors, or their gradients. */
typedef struct {
    view x;
    view prev_weight;
    view curr_weight;
    view out;
    view state_in;
    view state_out;
} shift_views;

typedef struct {
    shift_views args;
    shift_views grads;
    sequences sequences;
    segmentation split;
    int32_t heads;
    int32_t head_dim;
    int32_t row_lanes; /* the lanes that share a head: a power of two */
    /* The warps that share a head. The weights' partial gradients have an axis for them. */
    int32_t slices;
    int64_t warps; /* for all heads of one token */
} shift_call;

cudaError_t launch_token_shift(const shift_call *c, bool backward, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
