#include "core/request.h"

#include "core/gradients.h"
#include "core/validate.h"

#include <stdio.h>

static const kernel_pass *find_pass(const lr_context *context, const job *j) {
    const kernel *k = &context->backend->kernels(context->device)[j->op->id];
    return j->backward ? &k->backward : j->transition.dtype ? &k->summary : &k->forward;
}

lr_status validate_request(lr_context *context, const void *args, const void *grads, bool query,
                           request *r) {
    job *j = &r->job;
    const lr_op *op = j->op;
    j->device = context->device;
    if (j->backward && !op->has_backward)
        return FAIL(LR_ERROR_UNSUPPORTED, "this op has no backward pass");
    TRY(struct_read("args", args, &j->args, op->args_size, op->first_args_size));
    if (j->backward)
        TRY(struct_read("grads", grads, &j->grads, op->args_size, op->first_args_size));
    TRY(validate(context, j, query));
    return j->backward ? validate_gradients(context, j, query) : LR_OK;
}

lr_status plan_request(lr_context *context, request *r) {
    const job *j = &r->job;
    const kernel_pass *pass = find_pass(context, j);
    if (!pass->plan)
        return FAIL(LR_ERROR_UNSUPPORTED, "the %s backend has no %s pass for %s",
                    context->backend->name, j->backward ? "backward" : "forward", j->op->name);
    TRY(pass->plan(j, &r->plan));
    stage_reserve(j, &r->plan, &r->staged);
    r->spare_saved = plan_reserve(&r->plan, j->backward, r->plan.saved_bytes);
    return LR_OK;
}

bool has_work(const job *j) {
    for (int i = 0; i < j->op->field_count; i++)
        if (j->op->fields[i].role & (j->backward ? IN : OUT) &&
            lr_tensor_elements(j->backward ? job_gradient(j, i) : job_tensor(j, i)))
            return (j->backward ? job_sequences(j) : j->size.of[BATCH]) > 0;
    return false;
}

void log_request(const lr_context *context, const request *r) {
    const job *j = &r->job;
    if (context->log)
        fprintf(stderr, "linrec: %s%s: %s, %s, %s\n", j->op->name, j->backward ? " backward" : "",
                context->selector, lr_dtype_name(j->act), r->plan.name);
}

void find_saved(request *r) {
    job *j = &r->job;
    if (!j->backward || !r->plan.saved_bytes || j->saved.dtype)
        return;
    j->recomputes = true;
    j->saved = j->workspace;
    j->saved.offset += (uint64_t)r->spare_saved;
}

lr_status run_request(lr_context *context, request *r) {
    job *j = &r->job;
    const plan *p = &r->plan;
    if (!has_work(j))
        return LR_OK;
    find_saved(r);
    log_request(context, r);

    staged_originals originals;
    TRY(stage_inputs(context, j, p, &r->staged, &originals));
    TRY(find_pass(context, j)->run(j, p));
    return stage_outputs(context, j, p, &originals);
}
