/* The passes of these ops, for the backend's table. */
#ifndef BACKEND_OPENCL_OPS_PASSES_H
#define BACKEND_OPENCL_OPS_PASSES_H

#include "core/backend.h"

lr_status opencl_causal_conv_plan(const job *j, plan *p);
lr_status opencl_causal_conv_forward(const job *j, const plan *p);
lr_status opencl_causal_conv_backward(const job *j, const plan *p);
lr_status opencl_causal_conv_history(const job *j, const lr_tensor *lookbacks);

lr_status opencl_rms_norm_plan(const job *j, plan *p);
lr_status opencl_rms_norm_forward(const job *j, const plan *p);
lr_status opencl_rms_norm_backward(const job *j, const plan *p);
lr_status opencl_rescale(const job *j, const lr_tensor *norm_input);

lr_status opencl_token_shift_plan(const job *j, plan *p);
lr_status opencl_token_shift_forward(const job *j, const plan *p);
lr_status opencl_token_shift_backward(const job *j, const plan *p);

lr_status opencl_linear_plan(const job *j, plan *p);
lr_status opencl_linear_forward(const job *j, const plan *p);

#endif
