/* The forward pass of linear attention. The backward pass runs it too, to recompute checkpoints.
 */
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_FORWARD_H
#define BACKEND_CUDA_LINEAR_ATTENTION_FORWARD_H

#include "backend_cuda/linear_attention/range_check.h"
#include "backend_cuda/linear_attention/variants.h"

typedef struct {
    blocking blocks;
    int64_t region[MAX_REGIONS];
    /* The workspace has room for the 16-bit chunked form, which a smaller call may take even if
     * this one does not. */
    bool may_take_tiles;
} forward_plan;

/* Fills in `p`, and returns what enqueue_forward needs of it. */
forward_plan plan_forward(const job *j, plan *p);
cudaError_t enqueue_forward(const job *j, const forward_plan *f, range_check check);

/* The rest is shared with the backward pass. */

/* Returns the view of a schedule's summaries, without its data. */
view summaries_view(const recurrence *r, const schedule *work, int32_t summary_columns);

/* Launches the split reduction and carry propagation, if the schedule may split a sequence. */
cudaError_t enqueue_split(const attention_call *c, attention_launcher *reduce, cudaStream_t stream);

/* Returns whether the decode kernel takes the whole of a packed call, whatever its lengths. Such a
 * call leaves `saved` unfilled. */
bool only_decodes(const job *j, const recurrence *r);

#endif
