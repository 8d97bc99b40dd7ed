/* The passes of linear attention, for the backend's table. */
#ifndef BACKEND_OPENCL_LINEAR_ATTENTION_PASSES_H
#define BACKEND_OPENCL_LINEAR_ATTENTION_PASSES_H

#include "core/backend.h"

lr_status opencl_attention_plan_forward(const job *j, plan *p);
lr_status opencl_attention_forward(const job *j, const plan *p);
lr_status opencl_attention_plan_backward(const job *j, plan *p);
lr_status opencl_attention_backward(const job *j, const plan *p);

#endif
