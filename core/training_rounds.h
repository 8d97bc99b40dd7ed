/* Bounds the memory of packed training by its tokens.
 *
 * The host cannot see lengths, so a backward pass needs room for a checkpoint and some partial sums
 * for every sequence, even one that is empty. A call with more than round_sequences therefore runs
 * in rounds, which take that many at a time in the same workspace. Each round makes its own
 * checkpoints, in `saved` if there is one, and the forward pass leaves that buffer alone. The
 * rounds' gradients of parameters are added up in f32, in order. No round waits for the device.
 *
 * A forward pass without slots takes the same rounds if its plan `grows_with_sequences`. */
#ifndef CORE_TRAINING_ROUNDS_H
#define CORE_TRAINING_ROUNDS_H

#include "core/request.h"

/* Returns whether a job of either pass has enough sequences to run in rounds, if it had few enough
 * tokens. */
bool may_train_in_rounds(const lr_context *context, const job *j);

/* These take such a job, with or without rounds. */
lr_status plan_training(lr_context *context, request *r);
lr_status run_training(lr_context *context, request *r);

#endif
