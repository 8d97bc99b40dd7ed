/* The memory of a call besides its tensors: the workspace and `saved`. */
#ifndef CORE_WORKSPACE_H
#define CORE_WORKSPACE_H

#include "core/context.h"

/* Gives the job `bytes` of the call's workspace, or else of the context's. */
lr_status workspace_acquire(lr_context *context, const lr_call *call, int64_t bytes, job *j);
int64_t workspace_needed(const plan *p);

/* Checks the call's `saved` and gives it to the job, if there is one and the plan uses it. */
lr_status accept_saved(lr_context *context, const lr_call *call, const plan *p, job *j);

#endif
