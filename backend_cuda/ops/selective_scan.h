/* What the selective scan's host code passes to its kernels. */
#ifndef BACKEND_CUDA_OPS_SELECTIVE_SCAN_H
#define BACKEND_CUDA_OPS_SELECTIVE_SCAN_H

#include "backend_cuda/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A launch takes a slab of this many elements of each channel's state: with B and C, one to a lane.
 * Every result is a sum over the slabs, which the launches hand on in `carried`. */
enum { SLAB = 16 };

/* A sequence this short takes steps; among longer ones, it skips most of its run's exponentials. */
enum { DECODE_TOKENS = 4 };

/* The warps that a multiprocessor's registers hold. A gate takes backward two more runs of them. */
enum { SCAN_WARPS = 12, SCAN_GATED_BACKWARD_WARPS = 8 };

/* z comes last in both lists, so that a kernel without a gate has shorter ones. */
enum { SCAN_X, SCAN_DT, SCAN_Z, SCAN_TENSORS };

/* The rows of a segment's partial gradients: the slab's of A, then these. */
enum { PARTIAL_D = SLAB, PARTIAL_BIAS, PARTIAL_ROWS };

/* Views with a state axis begin at the slab. */
typedef struct {
    strip inputs[1 + SCAN_TENSORS]; /* backward's first is the gradient of out */
    strip outputs[SCAN_TENSORS];    /* out, or the gradients of x, dt and z */
    strip lines[2];                 /* B and C, for the short form */
    view A;
    view B;
    view C;
    view D;
    view dt_bias;
    view state_in;
    view state_out;
    view d_state_in;
    view d_state_out;
    sequences sequences;
    segmentation split;
    float *seams;       /* [seams][2][states][channels] */
    float *checkpoints; /* [checkpoints][states][channels]; null: forward keeps none */
    float *carried;     /* [outputs][tokens][channels] */
    float *parameters;  /* [ids][PARTIAL_ROWS][channels] */
    float *projections; /* [slices][2][states][tokens]: of B and C; null: neither is wanted */
    int64_t tokens;
    int32_t channels;
    int32_t group_channels;
    int32_t group_slices; /* the warps that a group's channels take */
    int32_t slices;
    int32_t states; /* in this slab */
    int32_t team;   /* in the short form, the lanes that share a channel; otherwise 0 */
    bool skews;     /* runs are likely not to be aligned */
    bool first_slab;
    bool last_slab;
    bool softplus;
} scan_call;

/* A call that splits no sequence has only the second pass. */
cudaError_t launch_scan_forward(const scan_call *c, bool second_pass, cudaStream_t stream);

cudaError_t launch_scan_backward(const scan_call *c, bool summarise, cudaStream_t stream);

/* The short form, whose strips have lines of `team` runs. It uses no checkpoints. */
cudaError_t launch_scan_short(const scan_call *c, bool backward, cudaStream_t stream);

/* The decode kernel. It takes the whole state at once, and its views are no strips or slabs. */
enum { STEP_MAX_STATES = 128 };
typedef struct {
    view x;
    view dt;
    view z;
    view A;
    view B;
    view C;
    view D;
    view dt_bias;
    view out;
    view state_in;
    view state_out;
    sequences sequences;
    int32_t channels;
    int32_t group_channels;
    int32_t states;
    int32_t team_shift; /* log2 of the lanes that share a channel */
    bool softplus;
} step_call;

cudaError_t launch_scan_step(const step_call *c, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
