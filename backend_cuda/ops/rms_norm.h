/* What the gated norm's host code passes to its kernels. */
#ifndef BACKEND_CUDA_OPS_RMS_NORM_H
#define BACKEND_CUDA_OPS_RMS_NORM_H

#include "backend_cuda/runtime/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    view x;
    view gate;
    view weight;
    view out;
    int64_t tokens; /* batch * time */
    int64_t time;
    int32_t groups;
    int32_t width;
    float eps;
    bool gate_first;
    bool gate_sigmoid;
} norm_call;

/* The tokens that share a partial gradient of the weight, which then adds 5% to the traffic. */
enum { NORM_RUN = 16 };

typedef struct {
    view x;
    view gate;
    view out;
    float *weight_parts; /* [runs, groups, width], or null */
} norm_gradients;

/* For shards that share a norm group. Without a norm_input, it is the step after the all-reduce. */
typedef struct {
    view norm_input;
    view squares;
    view out;
    view bias;
    int64_t tokens;
    int64_t time;
    int32_t inner;
    int32_t model_dim;
    int32_t ranks;
    float eps;
} rescale_call;

cudaError_t launch_rescale(const rescale_call *c, cudaStream_t stream);
cudaError_t launch_rms_norm(const norm_call *c, cudaStream_t stream);
cudaError_t launch_rms_norm_backward(const norm_call *c, const norm_gradients *grads,
                                     cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
