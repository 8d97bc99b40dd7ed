/* The check of offsets and slots before a call. */
#ifndef CORE_INDICES_H
#define CORE_INDICES_H

#include "core/context.h"

/* Names the first bad offset or slot. Indices on a device are read back for this only if the
 * context or the call asks for it. */
lr_status check_indices(lr_context *context, const job *j, const lr_call *call);

#endif
