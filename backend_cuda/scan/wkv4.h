/* What wkv4's host code passes to its kernels. */
#ifndef BACKEND_CUDA_SCAN_WKV4_H
#define BACKEND_CUDA_SCAN_WKV4_H

#include "backend_cuda/scan/scan.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { WKV_K, WKV_V, WKV_D_OUT, WKV_INPUTS };

/* The floats of a state or a summary. In the backward pass a boundary has as many: two gradients
 * and their two factors. */
enum { WKV_STATE_FLOATS = 4 };

/* The warps on a multiprocessor, which is what their runs in flight leave room for. */
enum { WKV_WARPS = 8 };

typedef struct {
    run_view inputs[WKV_INPUTS];
    run_view outputs[2]; /* out, or the gradients of k and v */
    view log_decay;
    view bonus;
    view state_in;
    view state_out;
    view d_state_in;
    view d_state_out;
    sequences sequences;
    segmentation split;
    /* Forwards these are [boundaries][channels] states. Backwards they have the layout of
     * launch_carry. */
    float *boundaries;
    /* [checkpoints][channels] states, or null if the forward pass keeps none. */
    float *checkpoints;
    float *parameters; /* [ids][2][channels]: partial gradients of log_decay and bonus */
    int32_t act;
    int32_t channels;
    int32_t slices;
} wkv_call;

/* Makes all the launches of the forward pass. */
cudaError_t launch_wkv_forward(const wkv_call *c, cudaStream_t stream);

cudaError_t launch_wkv_backward(const wkv_call *c, bool reduces, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
