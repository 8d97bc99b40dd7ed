/* What the selective scan's host code passes to its kernels. */
#ifndef BACKEND_CUDA_SCAN_SELECTIVE_SCAN_H
#define BACKEND_CUDA_SCAN_SELECTIVE_SCAN_H

#include "backend_cuda/scan/scan.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A launch takes a slab of this many elements of each channel's state, so that B and C together
 * have one element for each lane. Every result is a sum over the slabs, which the launches
 * accumulate in `slab_sums`. */
enum { SLAB = 16 };

/* Rows of up to this many tokens take the decode kernel. Among longer sequences, one this short
 * skips most of its run's exponentials. */
enum { DECODE_TOKENS = 4 };

/* The warps that a multiprocessor's registers hold. With a gate, the backward pass holds two more
 * runs in registers. */
enum { SCAN_WARPS = 12, SCAN_GATED_BACKWARD_WARPS = 8 };

/* z comes last in both lists, so that a kernel without a gate has shorter ones. */
enum { SCAN_X, SCAN_DT, SCAN_Z, SCAN_TENSORS };

/* The rows of a segment's partial gradients are first the slab's rows of A, and then these. */
enum { PARTIAL_D = SLAB, PARTIAL_BIAS, PARTIAL_ROWS };

/* Views that have a state axis begin at the slab. */
typedef struct {
    /* In the backward pass, the first is the gradient of out. */
    run_view inputs[1 + SCAN_TENSORS];
    run_view outputs[SCAN_TENSORS]; /* out, or the gradients of x, dt and z */
    run_view lines[2];              /* B and C, for the short form */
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
    float *boundaries; /* [boundaries][2][states][channels] */
    /* [checkpoints][states][channels], or null if the forward pass keeps none. */
    float *checkpoints;
    float *slab_sums;  /* [outputs][tokens][channels] */
    float *parameters; /* [ids][PARTIAL_ROWS][channels] */
    /* The partial gradients of B and C, [slices][2][states][tokens], or null if neither is
     * wanted. */
    float *projections;
    int64_t tokens;
    int32_t channels;
    int32_t group_channels;
    int32_t group_slices; /* the warps that a group's channels take */
    int32_t slices;
    int32_t states;    /* in this slab */
    int32_t row_lanes; /* in the short form, the lanes that share a channel; otherwise 0 */
    bool skews;        /* runs are likely not to be aligned */
    bool first_slab;
    bool last_slab;
    bool softplus;
} scan_call;

/* A call that splits no sequence has only the second pass. */
cudaError_t launch_scan_forward(const scan_call *c, bool second_pass, cudaStream_t stream);

cudaError_t launch_scan_backward(const scan_call *c, bool reduces, cudaStream_t stream);

/* The short form, whose views have lines of `row_lanes` runs. It uses no checkpoints. */
cudaError_t launch_scan_short(const scan_call *c, bool backward, cudaStream_t stream);

/* The decode kernel takes the whole state at once, and plain views of the activations. */
enum { DECODE_MAX_STATES = 128 };
/* The channels that a lane of the decode kernel holds part of. At least as many lanes share each,
 * so that a warp has no more channels than lanes. */
enum { DECODE_LANE_CHANNELS = 4 };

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
    int32_t lanes_shift; /* log2 of the lanes that share a channel */
    int32_t multiprocessors;
    bool softplus;
} scan_decode_call;

cudaError_t launch_scan_decode(const scan_decode_call *c, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
