/* The passes of linear attention, for the backend's table. They run with the job's device
 * current. */
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_PASSES_H
#define BACKEND_CUDA_LINEAR_ATTENTION_PASSES_H

#include "backend_cuda/runtime/device.h"

lr_status plan_attention_forward(const job *j, plan *p);
lr_status plan_attention_backward(const job *j, plan *p);
cudaError_t enqueue_attention_forward(const job *j, const plan *p);
cudaError_t enqueue_attention_backward(const job *j, const plan *p);

bool attention_can_chain(const job *j);

/* A step of gated_delta_mixer, in two launches. */
bool mixer_can_fuse(const job *j);
cudaError_t enqueue_fused_mixer(const job *j, const lr_tensor *buffers);

bool attention_can_summarise(const job *j);
lr_status plan_attention_summary(const job *j, plan *p);
cudaError_t enqueue_attention_summary(const job *j, const plan *p);

#endif
