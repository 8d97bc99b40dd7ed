/* Staging: a kernel sees a dense copy, in the workspace, of each operand that it cannot take. */
#ifndef CORE_STAGE_H
#define CORE_STAGE_H

#include "core/context.h"

/* Both arrays hold the fields, and then the gradients. */
typedef struct {
    int64_t of[2][MAX_FIELDS];
} staged_offsets;

typedef struct {
    lr_tensor of[2][MAX_FIELDS];
} staged_originals;

void stage_reserve(const job *j, plan *p, staged_offsets *offsets);

/* Replaces each staged view in the job by its copy. */
void stage_views(job *j, const plan *p, const staged_offsets *offsets);

/* Does the same, and fills the copies that the pass reads. */
lr_status stage_inputs(const lr_context *context, job *j, const plan *p,
                       const staged_offsets *offsets, staged_originals *originals);
lr_status stage_outputs(const lr_context *context, const job *j, const plan *p,
                        const staged_originals *originals);

#endif
