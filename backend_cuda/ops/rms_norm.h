/* What the gated norm's host code passes to its kernel. */
#ifndef BACKEND_CUDA_OPS_RMS_NORM_H
#define BACKEND_CUDA_OPS_RMS_NORM_H

#include "backend_cuda/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    view x;
    view gate;
    view weight;
    view out;
    int64_t rows; /* batch * time * groups */
    int64_t time;
    int32_t groups;
    int32_t width;
    float eps;
    bool gate_first;
} norm_call;

cudaError_t launch_rms_norm(const norm_call *c, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
