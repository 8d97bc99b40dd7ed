/* The path of every op call: validate, plan, stage, run. A query stops after the plan. */
#include "core/execute.h"
#include "core/gradients.h"
#include "core/indices.h"
#include "core/portions.h"
#include "core/request.h"
#include "core/serving/cache.h"
#include "core/validate.h"
#include "core/workspace.h"

static lr_status prepare_request(lr_context *context, const void *args, const void *grads,
                                 bool query, request *r) {
    TRY(validate_request(context, args, grads, query, r));
    TRY(plan_any(context, r));
    return plan_portions(context, args, grads, r);
}

static lr_status run(lr_context *context, const void *args, const void *grads,
                     const lr_call *their_call, request *r) {
    job *j = &r->job;
    const plan *p = &r->plan;
    lr_call call;
    TRY(accept_call(context, their_call, &call));
    j->queue = call.queue;
    TRY(prepare_request(context, args, grads, false, r));
    if (call.flags & LR_VALIDATE_ONLY)
        return LR_OK;
    TRY(accept_saved(context, &call, p, j));
    if (j->saved.dtype)
        r->plan.workspace_bytes = r->spare_saved;
    if (r->ignores_saved)
        j->saved = (lr_tensor){0};
    if (r->in_portions) /* which would number a bad index by their own sequences */
        call.flags |= LR_CHECK_INDICES;
    TRY(report_index_fault(context, j->queue, false));
    TRY(check_cached_batch(context, j));
    TRY(check_indices(context, j, &call));
    if (!r->in_portions)
        return run_any(context, &call, r);
    if (call.workspace.dtype)
        TRY(workspace_acquire(context, &call, workspace_needed(p), j));
    if (j->backward)
        TRY(clear_unused_gradients(context, j));
    return run_portions(context, args, grads, &call, r);
}

/* Each element counts once, however it is broadcast, and a pool counts only the rows in use. */
static uint64_t moved_bytes(const job *j, const field *f, lr_tensor view) {
    if (f->role & POOL)
        view.shape[0] =
            min64(view.shape[0], capped_product(j->size.of[SEQUENCES],
                                                f->role & OUT ? j->size.of[SNAPSHOTS] + 1 : 1));
    for (int axis = 0; axis < view.rank; axis++)
        if (!view.strides[axis])
            view.shape[axis] = min64(view.shape[axis], 1);
    return (uint64_t)view_bytes(&view);
}

static lr_status answer(lr_context *context, const void *args, const void *grads, lr_query *theirs,
                        request *r) {
    if (!context)
        return FAIL(LR_ERROR_INVALID, "the context is null");
    TRY(prepare_request(context, args, grads, true, r));
    const job *j = &r->job;
    const int64_t tokens = j->size.of[BATCH] * j->size.of[TIME];
    const token_work work = j->op->count_work(&j->size);
    lr_query query = {
        .workspace_bytes = (uint64_t)workspace_needed(&r->plan),
        .saved_bytes = (uint64_t)r->plan.saved_bytes,
        /* The gradient of a product is two products. */
        .operations = (uint64_t)capped_product(tokens, work.operations * (j->backward ? 2 : 1)),
        .exponentials = (uint64_t)capped_product(tokens, work.exponentials),
    };
    for (int i = 0; i < j->op->field_count; i++) {
        const field *f = &j->op->fields[i];
        if (f->role & (IN | OUT))
            query.min_bytes +=
                moved_bytes(j, f, *job_tensor(j, i)) + moved_bytes(j, f, *job_gradient(j, i));
        const bool listed = f->purpose != LR_PURPOSE_SQUARES || job_tensor(j, i)->dtype;
        if (f->role & OUT && listed && !j->backward && query.output_count < LR_MAX_OUTPUTS)
            query.outputs[query.output_count++] = output_view(j, context->backend->memory, i);
    }
    return struct_write("query", theirs, &query, sizeof query, SIZE_THROUGH(lr_query, outputs));
}

static lr_status name_op(const lr_op *op, lr_status status) {
    return status == LR_OK ? LR_OK : FAIL(status, "%s: %s", op->name, lr_last_error());
}

static lr_status refuse_null_op(void) {
    return FAIL(LR_ERROR_INVALID, "the op is null");
}

lr_status lr_op_forward(lr_context *context, const lr_op *op, const void *args,
                        const lr_call *call) {
    request r = {.job.op = op};
    return op ? name_op(op, run(context, args, NULL, call, &r)) : refuse_null_op();
}

lr_status lr_op_query(lr_context *context, const lr_op *op, const void *args, lr_query *query) {
    request r = {.job.op = op};
    return op ? name_op(op, answer(context, args, NULL, query, &r)) : refuse_null_op();
}

lr_status lr_op_backward(lr_context *context, const lr_op *op, const void *args, const void *grads,
                         const lr_call *call) {
    request r = {.job = {.op = op, .backward = true}};
    return op ? name_op(op, run(context, args, grads, call, &r)) : refuse_null_op();
}

lr_status lr_op_backward_query(lr_context *context, const lr_op *op, const void *args,
                               const void *grads, lr_query *query) {
    request r = {.job = {.op = op, .backward = true}};
    return op ? name_op(op, answer(context, args, grads, query, &r)) : refuse_null_op();
}
