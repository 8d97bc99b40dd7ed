/* Staging: a kernel sees a dense copy, in the workspace, of each operand that it cannot take. */
#include "core/context.h"

#include <inttypes.h>
#include <stdio.h>

static bool is_staged(const plan *p, int index) {
    return p->staged >> index & 1;
}

void stage_reserve(const job *j, plan *p, staging *s) {
    for (int i = 0; i < j->op->field_count; i++)
        if (is_staged(p, i))
            s->offset[i] = plan_reserve(p, 1, view_bytes(job_tensor(j, i)));
}

lr_status stage_inputs(const lr_context *context, job *j, const plan *p, staging *s) {
    for (int i = 0; i < j->op->field_count; i++) {
        if (!is_staged(p, i))
            continue;
        const field *f = &j->op->fields[i];
        lr_tensor *view = (lr_tensor *)job_tensor(j, i);
        s->original[i] = *view;
        *view = view_dense(view->memory, view->dtype, view->rank, s->original[i].shape);
        view->data = j->workspace.data;
        view->offset = j->workspace.offset + (uint64_t)s->offset[i];
        if (context->log)
            fprintf(stderr, "linrec: %s: staging %s (%" PRId64 " bytes)\n", j->op->name, f->name,
                    view_bytes(view));
        if (f->role & IN)
            TRY(context->backend->copy(j->device, j->queue, view, &s->original[i]));
    }
    return LR_OK;
}

lr_status stage_outputs(const lr_context *context, const job *j, const plan *p, const staging *s) {
    for (int i = 0; i < j->op->field_count; i++)
        if (is_staged(p, i) && j->op->fields[i].role & OUT)
            TRY(context->backend->copy(j->device, j->queue, &s->original[i], job_tensor(j, i)));
    return LR_OK;
}
