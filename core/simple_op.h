/* Carries out a valid request for an op that is not composed of others. The backend's kernels may
 * take it as it is, or need the help of core/rounds.h or core/history.h. */
#ifndef CORE_SIMPLE_OP_H
#define CORE_SIMPLE_OP_H

#include "core/request.h"

lr_status plan_simple(lr_context *context, request *r);
lr_status run_simple(lr_context *context, request *r);

#endif
