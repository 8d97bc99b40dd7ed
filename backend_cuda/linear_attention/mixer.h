/* A decode step of gated_delta_mixer, with or without drafts, in two launches.
 *
 * The first is the convolution. It cannot join the second, because the heads that share a key head
 * also share its convolution state, which is updated in place. The second has the gates, the delta
 * rule and the norm, and loads its states while the first is still running. Each kernel bounds the
 * offsets for itself, in the place of a schedule. */
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_MIXER_H
#define BACKEND_CUDA_LINEAR_ATTENTION_MIXER_H

#include "backend_cuda/linear_attention/call.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    MIXER_TAPS = 4,
    /* Every warp reads the offsets before its own, which is quadratic work. */
    MIXER_MOST_SEQUENCES = 4096,
};

typedef struct {
    view q;
    view k;
    view v;
    view weight;
    view state_in;
    view state_out;
    view convolved; /* [batch, time, channels] */
    device_tables tables;
    int32_t key_dim;
    int32_t shared_values; /* the channels of v for one key head */
    int32_t key_channels;  /* of q, and of k */
    int32_t channels;
} mixer_conv_call;

/* This goes with an attention_call whose log_decay, beta and z are the mixer's a, b and z, and so
 * have their heads by key head. A keyed call has dt in the place of a. */
typedef struct {
    view weight;
    device_tables tables;
    float eps;
    bool gate_sigmoid;
} mixer_step_call;

/* Returns whether the kernels can take these sizes and strides. The views of the workspace may
 * still be absent. */
bool mixer_kernels_fit(const mixer_conv_call *conv, const attention_call *c);

cudaError_t launch_mixer_conv(const mixer_conv_call *c, cudaStream_t stream);
cudaError_t launch_mixer_step(const attention_call *c, const mixer_step_call *step,
                              int multiprocessors, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
