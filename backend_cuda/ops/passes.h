/* The passes of the ops in this folder, for the backend's table. They run with the job's device
 * current. */
#ifndef BACKEND_CUDA_OPS_PASSES_H
#define BACKEND_CUDA_OPS_PASSES_H

#include "backend_cuda/runtime/device.h"

lr_status plan_causal_conv(const job *j, plan *p);
cudaError_t enqueue_causal_conv_forward(const job *j, const plan *p);
cudaError_t enqueue_causal_conv_backward(const job *j, const plan *p);
cudaError_t enqueue_causal_conv_history(const job *j, const lr_tensor *lookbacks);

lr_status plan_rms_norm(const job *j, plan *p);
cudaError_t enqueue_rms_norm_forward(const job *j, const plan *p);
cudaError_t enqueue_rms_norm_backward(const job *j, const plan *p);
cudaError_t enqueue_rescale(const job *j, const lr_tensor *norm_input);

lr_status plan_token_shift(const job *j, plan *p);
cudaError_t enqueue_token_shift_forward(const job *j, const plan *p);
cudaError_t enqueue_token_shift_backward(const job *j, const plan *p);

lr_status plan_linear(const job *j, plan *p);
cudaError_t enqueue_linear_forward(const job *j, const plan *p);

#endif
