/* Snapshots of every op but the convolution. Where its kernels can, they store them in one round.
 * Otherwise core takes several.
 *
 * The state after a prefix is the final state of a call on that prefix. So a small kernel cuts each
 * sequence into intervals at its snapshots, and the op's usual kernels then run once for each
 * round. Round r has interval r of every sequence. The host reads no index, so the rounds can be
 * captured in a graph, and their number depends only on the shape of snapshot_slots. */
#ifndef CORE_ROUNDS_H
#define CORE_ROUNDS_H

#include "core/request.h"

bool needs_rounds(const job *j);
lr_status plan_rounds(lr_context *context, request *r);
lr_status run_rounds(lr_context *context, request *r);

#endif
