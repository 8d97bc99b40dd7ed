/* Checks of a descriptor against its op's schema. */
#ifndef CORE_VALIDATE_H
#define CORE_VALIDATE_H

#include "core/context.h"

/* Checks the descriptor in `j`, and derives the rest of the job from it. In a query the outputs may
 * be absent, and any data may be null. */
lr_status validate(lr_context *context, job *j, bool query);

/* Fails if a view is proved to overlap any tensor or gradient of the job, other than itself and
 * `except`. */
lr_status refuse_overlap(const job *j, const char *name, const lr_tensor *view,
                         const lr_tensor *except);

/* Fails unless everything between and after a descriptor's fields is zero. */
lr_status check_reserved(const lr_op *op, const char *name, const any_args *descriptor);

/* Returns the name of the field that holds one of the job's own tensors. */
const char *name_of_tensor(const job *j, const lr_tensor *tensor);

#endif
