/* Gradients that kernels leave in parts in the workspace, `pitch` floats apart. Each function skips
 * a gradient that is absent. */
#ifndef BACKEND_OPENCL_COMMON_PARTIAL_SUMS_H
#define BACKEND_OPENCL_COMMON_PARTIAL_SUMS_H

#include "backend_opencl/common/calls.h"
#include "backend_opencl/runtime/launch.h"

/* Sums into [channels] or [channels, rows], from parts [count][rows][channels]. */
lr_status sum_parameter_parts(const job *j, const lr_tensor *to, int64_t parts, int64_t count,
                              int64_t pitch);

/* Does the same from dense parts with room for one more. If the gradient is [channels], a second
 * launch adds up the rows too. */
lr_status sum_matrix_parts(const job *j, const lr_tensor *to, int64_t rows, int64_t parts,
                           int64_t count);

/* Sums into [batch, time, groups, rows], from parts [groups][count][rows][tokens]. */
lr_status sum_token_parts(const job *j, const sequences_layout *s, const lr_tensor *to,
                          int64_t parts, int64_t count, int64_t pitch);

lr_status opencl_add_floats(const job *j, int64_t offset, int64_t count);

#endif
