/* The passes of the other ops, for the backend's table. */
#ifndef BACKEND_CPU_OPS_PASSES_H
#define BACKEND_CPU_OPS_PASSES_H

#include "backend_cpu/runtime/device.h"

lr_status FOR_ISA(token_shift_plan)(const job *j, plan *p);
lr_status FOR_ISA(token_shift_forward)(const job *j, const plan *p);
lr_status FOR_ISA(token_shift_backward)(const job *j, const plan *p);

lr_status FOR_ISA(causal_conv_plan)(const job *j, plan *p);
lr_status FOR_ISA(causal_conv_forward)(const job *j, const plan *p);
lr_status FOR_ISA(causal_conv_backward)(const job *j, const plan *p);
lr_status FOR_ISA(causal_conv_history)(const job *j, const lr_tensor *lookbacks);

lr_status FOR_ISA(rms_norm_plan_forward)(const job *j, plan *p);
lr_status FOR_ISA(rms_norm_forward)(const job *j, const plan *p);
lr_status FOR_ISA(rms_norm_plan_backward)(const job *j, plan *p);
lr_status FOR_ISA(rms_norm_backward)(const job *j, const plan *p);

lr_status FOR_ISA(linear_plan)(const job *j, plan *p);
lr_status FOR_ISA(linear_forward)(const job *j, const plan *p);

lr_status FOR_ISA(rescale)(const job *j, const lr_tensor *norm_input);

#endif
