/* What the convolution's host code passes to its kernels. The by-channel kernel has its lanes along
 * the channels, and takes any strides. The by-time kernel has them along time, and takes long
 * sequences whose tokens are adjacent in memory.
 *
 * Both add the taps to the bias oldest first, and so give the same bits. In both, the first run of
 * a sequence reads and writes its state, so an update in place needs no order between blocks. */
#ifndef BACKEND_CUDA_OPS_CAUSAL_CONV_H
#define BACKEND_CUDA_OPS_CAUSAL_CONV_H

#include "backend_cuda/common/sequences.h"
#include "backend_cuda/common/tables.h"
#include "core/families/segments.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Kernels are built for these widths. A narrower filter leaves out their oldest taps. */
enum { USUAL_TAPS = 4, MOST_TAPS = 16 };

typedef struct {
    view x;
    view weight;
    view bias;
    view out;
    view state_in;
    view state_out;
    sequences sequences;
    segmentation split;
    /* Sequences of at least this many tokens take the by-time kernel. */
    int64_t shortest_by_time;
    int32_t channels;
    int32_t width;
    bool silu;
} conv_call;

/* The backward pass has the same two kernels. Each run of tokens leaves a partial gradient of the
 * filter. */
typedef struct {
    view x;
    view out;
    view state_in;
    view state_out;
    float *filter_parts; /* [ids, width + 1, channels], with the bias last; or null */
} conv_gradients;

/* For the kernel of core/history.h. */
typedef struct {
    view x;
    view state_in;
    view state_out;
    view lookbacks;
    device_tables tables;
    int32_t channels;
} history_call;

cudaError_t launch_conv_history(const history_call *c, cudaStream_t stream);

/* `steps` says that most sequences have about one token. */
cudaError_t launch_conv_by_channel(const conv_call *c, bool steps, cudaStream_t stream);
cudaError_t launch_conv_by_time(const conv_call *c, cudaStream_t stream);

cudaError_t launch_conv_backward_by_channel(const conv_call *c, const conv_gradients *grads,
                                            cudaStream_t stream);
cudaError_t launch_conv_backward_by_time(const conv_call *c, const conv_gradients *grads,
                                         cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
