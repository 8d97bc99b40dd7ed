/* A convolution with snapshots, history_start or history_extra.
 *
 * Its state is only a copy of its inputs. So one small kernel runs first, and does everything that
 * concerns the pools. It copies the lookback that each sequence starts from to the workspace, and
 * then stores the snapshots and the final state. The usual kernels follow, and start from those
 * lookbacks, which are f32 [sequences, channels, width - 1] with the channels adjacent. */
#ifndef CORE_HISTORY_H
#define CORE_HISTORY_H

#include "core/request.h"

bool needs_history(const lr_context *context, const job *j);
lr_status plan_history(lr_context *context, request *r);
lr_status run_history(lr_context *context, request *r);

#endif
