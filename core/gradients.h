/* The gradients of a backward call. */
#ifndef CORE_GRADIENTS_H
#define CORE_GRADIENTS_H

#include "core/context.h"

/* Checks `grads` against the validated descriptor, and drops the forward pass's outputs from the
 * job. */
lr_status validate_gradients(lr_context *context, job *j, bool query);

/* Zeroes the rows of a pool's gradient that belong to no sequence. If there is no sequence at all,
 * it zeroes every gradient. */
lr_status clear_unused_gradients(const lr_context *context, const job *j);

/* Copies the gradient of an empty sequence's outgoing state to that of its incoming state, for a
 * plan that sets `skips_empty`. */
lr_status pass_empty_sequences(const lr_context *context, const job *j);

#endif
