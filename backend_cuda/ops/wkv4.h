/* What wkv4's host code passes to its kernels. */
#ifndef BACKEND_CUDA_OPS_WKV4_H
#define BACKEND_CUDA_OPS_WKV4_H

#include "backend_cuda/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { WKV_K, WKV_V, WKV_D_OUT, WKV_INPUTS };

/* A state, a summary, or the two gradients and two factors of a seam. */
enum { WKV_STATE_FLOATS = 4 };

enum { WKV_WARPS = 8 }; /* on a multiprocessor, which is what their runs in flight leave room for */

typedef struct {
    strip inputs[WKV_INPUTS];
    strip outputs[2]; /* out, or the gradients of k and v */
    view log_decay;
    view bonus;
    view state_in;
    view state_out;
    view d_state_in;
    view d_state_out;
    sequences sequences;
    segmentation split;
    float *seams; /* forward: [seams][channels] states; backward: as launch_chain takes them */
    float *checkpoints; /* [checkpoints][channels] states; null: forward keeps none */
    float *parameters;  /* [ids][2][channels]: partial gradients of log_decay and bonus */
    int32_t act;
    int32_t channels;
    int32_t slices;
} wkv_call;

/* All the launches of the forward pass. */
cudaError_t launch_wkv_forward(const wkv_call *c, cudaStream_t stream);

cudaError_t launch_wkv_backward(const wkv_call *c, bool summarise, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
