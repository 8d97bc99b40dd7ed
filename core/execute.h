/* Plans and runs a valid request, whether its op has a kernel or is made of others. */
#ifndef CORE_EXECUTE_H
#define CORE_EXECUTE_H

#include "core/request.h"

lr_status plan_any(lr_context *context, request *r);

/* Gives the job its workspace, writes the gradients that core is responsible for, and runs it. */
lr_status run_any(lr_context *context, const lr_call *call, request *r);

#endif
