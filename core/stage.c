#include "core/stage.h"

#include "core/validate.h"

#include <inttypes.h>
#include <stdio.h>

#define EACH_STAGED(gradient, i, j, p)                                                             \
    for (int gradient = 0; gradient <= (j)->backward; gradient++)                                  \
        for (int i = 0; i < (j)->op->field_count; i++)                                             \
            if ((p)->staged[gradient][i])

static lr_tensor *operand(const job *j, int gradient, int index) {
    return (lr_tensor *)(gradient ? job_gradient(j, index) : job_tensor(j, index));
}

static bool is_read(const job *j, int gradient, int index) {
    return j->op->fields[index].role & (gradient ? OUT : IN);
}

/* Returns the view of a staged copy, without its data. */
static lr_tensor dense_copy(const job *j, const plan *p, int gradient, int index) {
    lr_tensor copy = output_view(j, j->workspace.memory, index);
    copy.dtype = (uint8_t)p->staged[gradient][index];
    return copy;
}

void stage_reserve(const job *j, plan *p, staged_offsets *offsets) {
    EACH_STAGED (gradient, i, j, p) {
        const lr_tensor copy = dense_copy(j, p, gradient, i);
        offsets->of[gradient][i] = plan_reserve(p, 1, view_bytes(&copy));
    }
}

void stage_views(job *j, const plan *p, const staged_offsets *offsets) {
    EACH_STAGED (gradient, i, j, p)
        *operand(j, gradient, i) =
            in_workspace(j, offsets->of[gradient][i], dense_copy(j, p, gradient, i));
}

lr_status stage_inputs(const lr_context *context, job *j, const plan *p,
                       const staged_offsets *offsets, staged_originals *originals) {
    EACH_STAGED (gradient, i, j, p)
        originals->of[gradient][i] = *operand(j, gradient, i);
    stage_views(j, p, offsets);
    EACH_STAGED (gradient, i, j, p) {
        const lr_tensor *view = operand(j, gradient, i);
        if (context->log)
            fprintf(stderr, "linrec: %s: staging %s%s (%" PRId64 " bytes)\n", j->op->name,
                    gradient ? "grads." : "", j->op->fields[i].name, view_bytes(view));
        if (is_read(j, gradient, i))
            TRY(context->backend->copy(j->device, j->queue, view, &originals->of[gradient][i]));
    }
    return LR_OK;
}

lr_status stage_outputs(const lr_context *context, const job *j, const plan *p,
                        const staged_originals *originals) {
    EACH_STAGED (gradient, i, j, p) {
        if (!is_read(j, gradient, i))
            TRY(context->backend->copy(j->device, j->queue, &originals->of[gradient][i],
                                       operand(j, gradient, i)));
    }
    return LR_OK;
}
