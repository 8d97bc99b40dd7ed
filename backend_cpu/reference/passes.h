/* The reference backend's passes, for its table. */
#ifndef BACKEND_CPU_REFERENCE_PASSES_H
#define BACKEND_CPU_REFERENCE_PASSES_H

#include "core/backend.h"

lr_status reference_attention_plan(const job *j, plan *p);
lr_status reference_attention_forward(const job *j, const plan *p);
lr_status reference_ssd_plan(const job *j, plan *p);
lr_status reference_ssd_forward(const job *j, const plan *p);
lr_status reference_attention_plan_backward(const job *j, plan *p);
lr_status reference_attention_backward(const job *j, const plan *p);

lr_status reference_selective_scan_plan(const job *j, plan *p);
lr_status reference_selective_scan_forward(const job *j, const plan *p);
lr_status reference_selective_scan_backward(const job *j, const plan *p);

lr_status reference_wkv4_plan(const job *j, plan *p);
lr_status reference_wkv4_forward(const job *j, const plan *p);
lr_status reference_wkv4_backward(const job *j, const plan *p);

lr_status reference_token_shift_plan(const job *j, plan *p);
lr_status reference_token_shift_forward(const job *j, const plan *p);
lr_status reference_token_shift_backward(const job *j, const plan *p);

lr_status reference_causal_conv_plan(const job *j, plan *p);
lr_status reference_causal_conv_forward(const job *j, const plan *p);
lr_status reference_causal_conv_backward(const job *j, const plan *p);

lr_status reference_rms_norm_plan(const job *j, plan *p);
lr_status reference_rms_norm_forward(const job *j, const plan *p);
lr_status reference_rms_norm_backward(const job *j, const plan *p);

lr_status reference_linear_plan(const job *j, plan *p);
lr_status reference_linear_forward(const job *j, const plan *p);

lr_status reference_rescale(const job *j, const lr_tensor *norm_input);

#endif
