/* The path of every op call: validate, plan, stage, run. A query stops after the plan. */
#include "core/context.h"

#include <stdio.h>

static const kernel *find_kernel(const lr_context *context, const lr_op *op) {
    return &context->backend->forward(context->device)[op->id];
}

static lr_status prepare(lr_context *context, const void *args, bool query, job *j, plan *p,
                         staging *s) {
    j->device = context->device;
    TRY(struct_read("args", args, &j->args, j->op->args_size, j->op->first_args_size));
    TRY(validate(context, j, query));
    TRY(find_kernel(context, j->op)->plan(j, p));
    stage_reserve(j, p, s);
    if (p->workspace_bytes >= MAX_BYTES)
        return FAIL(LR_ERROR_UNSUPPORTED, "the workspace would pass the limit of 2^56 bytes");
    return LR_OK;
}

static bool writes_anything(const job *j) {
    for (int i = 0; i < j->op->field_count; i++)
        if (j->op->fields[i].role & OUT && lr_tensor_elements(job_tensor(j, i)))
            return j->size.of[BATCH] > 0;
    return false;
}

static lr_status forward(lr_context *context, const lr_op *op, const void *args,
                         const lr_call *their_call) {
    lr_call call;
    TRY(accept_call(context, their_call, &call));
    job j = {.op = op, .queue = call.queue};
    plan p = {0};
    staging s;
    TRY(prepare(context, args, false, &j, &p, &s));
    if (context->check_indices || call.flags & LR_CHECK_INDICES)
        TRY(check_indices(context, &j, &call));
    if (!writes_anything(&j))
        return LR_OK;
    TRY(workspace_acquire(context, &call, workspace_needed(&p), &j));

    if (context->log)
        fprintf(stderr, "linrec: %s: %s, %s, %s\n", op->name, context->selector,
                lr_dtype_name(j.act), p.name);
    TRY(stage_inputs(context, &j, &p, &s));
    TRY(find_kernel(context, op)->run(&j, &p));
    return stage_outputs(context, &j, &p, &s);
}

/* Each element counts once, however it is broadcast, and a pool counts only the rows in use. */
static int64_t moved_bytes(const job *j, int index) {
    lr_tensor view = *job_tensor(j, index);
    if (j->op->fields[index].role & POOL)
        view.shape[0] = least(view.shape[0], j->size.of[SEQUENCES]);
    for (int axis = 0; axis < view.rank; axis++)
        if (!view.strides[axis])
            view.shape[axis] = least(view.shape[axis], 1);
    return view_bytes(&view);
}

static lr_status answer(lr_context *context, const lr_op *op, const void *args, lr_query *theirs) {
    if (!context)
        return FAIL(LR_ERROR_INVALID, "the context is null");
    job j = {.op = op};
    plan p = {0};
    staging s;
    TRY(prepare(context, args, true, &j, &p, &s));
    const int64_t tokens = j.size.of[BATCH] * j.size.of[TIME];
    lr_query query = {
        .workspace_bytes = (uint64_t)workspace_needed(&p),
        .operations = (uint64_t)capped_product(tokens, op->token_operations(&j.size)),
    };
    for (int i = 0; i < op->field_count; i++) {
        if (op->fields[i].role & (IN | OUT))
            query.min_bytes += (uint64_t)moved_bytes(&j, i);
        if (op->fields[i].role & OUT)
            query.outputs[query.output_count++] = output_view(&j, context->backend->memory, i);
    }
    return struct_write("query", theirs, &query, sizeof query, SIZE_THROUGH(lr_query, outputs));
}

static lr_status name_op(const lr_op *op, lr_status status) {
    return status == LR_OK ? LR_OK : FAIL(status, "%s: %s", op->name, lr_last_error());
}

lr_status lr_op_forward(lr_context *context, const lr_op *op, const void *args,
                        const lr_call *call) {
    if (!op)
        return FAIL(LR_ERROR_INVALID, "the op is null");
    return name_op(op, forward(context, op, args, call));
}

lr_status lr_op_query(lr_context *context, const lr_op *op, const void *args, lr_query *query) {
    if (!op)
        return FAIL(LR_ERROR_INVALID, "the op is null");
    return name_op(op, answer(context, op, args, query));
}
