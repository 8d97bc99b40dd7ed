/* Keeps gated_delta and ssd right where f16's range is too narrow for their tensor-core kernels.
 *
 * Those kernels round states, updates and weights to the activation type. In f16 any of them can
 * overflow or underflow although inputs and results fit. So two kernels check the range of a call's
 * values on the device, and set a flag if it is exceeded. The pass is then enqueued a second time,
 * at f32 accuracy, as a fallback whose kernels return at once unless that flag is set.
 *
 * In the forward pass the check comes first and stops the f16 kernels, as they may update states in
 * place. In the backward pass it comes after them, and finds an overflow in their results: a bound
 * worked out beforehand would be too cautious for gradients under a loss scale. */
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_RANGE_CHECK_H
#define BACKEND_CUDA_LINEAR_ATTENTION_RANGE_CHECK_H

#include "backend_cuda/linear_attention/call.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { RANGE_STATISTICS_BYTES = 96 };

/* All zeros for a pass that is not checked. */
typedef struct {
    void *statistics; /* [chunks, heads] */
    int32_t *exceeded;
    bool is_fallback;
} range_check;

/* Launches nothing for a fallback, or for a pass that is not checked. `wrote_gates` says that
 * `head_sums` holds sums of the gates' gradients. */
cudaError_t launch_range_check(const attention_call *c, range_check check, bool wrote_gates,
                               cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
