/* The last step of the gradients of q and k, in every form of the backward pass. */
#ifndef BACKEND_OPENCL_LINEAR_ATTENTION_FINISH_H
#define BACKEND_OPENCL_LINEAR_ATTENTION_FINISH_H

#include "backend_opencl/linear_attention/calls.h"
#include "core/families/recurrence.h"

/* Adds up the call's key_parts, takes them through the norms, and stores those that are wanted. */
lr_status finish_keys(const job *j, const recurrence *r, const chunk_call *c);

#endif
