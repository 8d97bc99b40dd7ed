/* Quantised weights: the check of their scales, and the panels in which GPUs widen them. */
#ifndef CORE_FAMILIES_QUANTISED_H
#define CORE_FAMILIES_QUANTISED_H

#include "core/backend.h"

/* For `relate`: checks the scale of the field PREFIXweight, and gives the sides of a block their
 * real values, from 1 to the weight's own. */
lr_status relate_scale(const char *prefix, const lr_tensor *weight, const lr_tensor *scale,
                       int32_t *rows, int32_t *columns);

/* With many tokens, a GPU multiplies a panel of the weight's rows by its scales into the workspace,
 * and runs its usual GEMM on that. This returns a panel of the given type, without data. */
lr_tensor widened_panel(const job *j, int32_t dtype);

/* Returns the plain product of x with a panel that holds the weight's rows from `first` on. */
lr_linear_args panel_product(const job *j, const lr_tensor *panel, int64_t first);

#endif
