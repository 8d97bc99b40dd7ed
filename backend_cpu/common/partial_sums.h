/* Reduces partial sums to gradients. A gradient that is absent is skipped. */
#ifndef BACKEND_CPU_COMMON_PARTIAL_SUMS_H
#define BACKEND_CPU_COMMON_PARTIAL_SUMS_H

#include "core/backend.h"

/* Reduces `parts`, which are [count][rows][channels] and `pitch` apart, to a parameter [channels]
 * or [channels, rows]. */
void reduce_parameter(const job *j, const lr_tensor *to, const float *parts, int64_t count,
                      int64_t pitch);

/* Reduces `parts`, which are [groups][count][rows][tokens], to a tensor [batch, time, groups,
 * rows]. It writes only the tokens within sequences. */
void reduce_tokens(const job *j, const int64_t *bounds, const lr_tensor *to, const float *parts,
                   int64_t count, int64_t pitch);

#endif
