/* Takes the place of this folder's kernels in a build that cannot run on Hopper. There no device
 * has `sm90a` set, so only the tables of variants refer to these functions. */
#include "backend_cuda/linear_attention/call.h"

#define ABSENT(launcher)                                                                           \
    cudaError_t launcher(const attention_call *c, cudaStream_t stream) {                           \
        (void)c;                                                                                   \
        (void)stream;                                                                              \
        return cudaErrorNoKernelImageForDevice;                                                    \
    }

ABSENT(launch_delta_reduce_sm90a)
ABSENT(launch_delta_state_pass_sm90a)
ABSENT(launch_delta_fused_sm90a)
ABSENT(launch_delta_reduce_256_sm90a)
ABSENT(launch_delta_state_pass_256_sm90a)
ABSENT(launch_ssd_fused_sm90a)
ABSENT(launch_backward_reduce_sm90a)
ABSENT(launch_backward_state_pass_sm90a)
ABSENT(launch_backward_gradients_sm90a)
ABSENT(launch_backward_fused_sm90a)
ABSENT(launch_keyed_state_pass_sm90a)
