/* The passes of gated_delta and ssd, for the backend's table. */
#ifndef BACKEND_CPU_LINEAR_ATTENTION_PASSES_H
#define BACKEND_CPU_LINEAR_ATTENTION_PASSES_H

#include "backend_cpu/runtime/device.h"

lr_status FOR_ISA(attention_plan_forward)(const job *j, plan *p);
lr_status FOR_ISA(attention_forward)(const job *j, const plan *p);

lr_status FOR_ISA(attention_plan_backward)(const job *j, plan *p);
lr_status FOR_ISA(attention_backward)(const job *j, const plan *p);

#endif
