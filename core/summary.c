/* lr_NAME_summary: the (M, N) with which each row's tokens take a state S to M S + N.
 *
 * A backend may find both in one pass. Otherwise N is the end state of a forward pass from zeros,
 * and M that of a second one from the identity, without values. Neither writes outputs. */
#include "core/element.h"
#include "core/request.h"
#include "core/validate.h"
#include "core/workspace.h"

#include <inttypes.h>

/* The second pass needs a 1 and a row of zeros, which come first in the workspace. */
enum { ONE_AT = 0, ZEROS_AT = 256, CONSTANT_BYTES = ZEROS_AT + MAX_KEY_DIM * LR_F32_BYTES };
_Static_assert(CONSTANT_BYTES % WORKSPACE_ALIGNMENT == 0, "the passes' workspace stays aligned");

typedef struct {
    request first;
    request second; /* unused if the first writes the transition too */
    lr_tensor transition;
    int key_axes;
    int64_t workspace_bytes;
} summary;

static lr_tensor constant_at(const job *j, int64_t offset, int32_t dtype, int64_t count) {
    return in_workspace(j, offset, view_dense(j->workspace.memory, dtype, 1, &count));
}

static lr_status check_fields(lr_context *context, job *j, bool query) {
    for (int i = 0; i < j->op->field_count; i++) {
        const field *f = &j->op->fields[i];
        lr_tensor *view = tensor_in(&j->args, f);
        if (f->choices == algorithm_names)
            *(int32_t *)((char *)&j->args + f->offset) = LR_ALGORITHM_CHUNKED;
        else if ((f->type == LR_TYPE_INDEX || f->purpose == LR_PURPOSE_STATE_IN) && view->dtype)
            return FAIL(LR_ERROR_INVALID,
                        "%s is set, but a summary is of whole rows, and starts from no state",
                        f->name);
        else if (f->purpose == LR_PURPOSE_STATE_OUT && !view->dtype && !query)
            return FAIL(LR_ERROR_INVALID, "%s is required, but absent", f->name);
        else if (f->purpose == LR_PURPOSE_STATE_OUT && !view->dtype)
            *view = output_view(j, context->backend->memory, i);
    }
    return LR_OK;
}

/* Checks the caller's view, and gives it the two last axes of a pool. */
static lr_status accept_transition(lr_context *context, const job *j, const lr_tensor *theirs,
                                   bool query, summary *s) {
    static const char *const axes[] = {"", ", key_dim", ", key_dim, key_dim"};
    const int64_t keys = j->size.of[KEY_DIM];
    const int64_t shape[] = {j->size.of[BATCH], j->size.of[HEADS], s->key_axes ? keys : 1,
                             s->key_axes > 1 ? keys : 1};
    lr_tensor *view = &s->transition;
    if (!theirs || !theirs->dtype)
        return FAIL(LR_ERROR_INVALID, "transition is null or absent");
    *view = *theirs;
    TRY(view_accept("transition", view));
    if (view->dtype != LR_F32 || view->rank != 2 + s->key_axes)
        return FAIL(LR_ERROR_INVALID,
                    "transition is %s of rank %d, but must be f32 [batch, heads%s]",
                    lr_dtype_name(view->dtype), view->rank, axes[s->key_axes]);
    for (int axis = 0; axis < view->rank; axis++)
        if (view->shape[axis] != shape[axis])
            return FAIL(LR_ERROR_INVALID,
                        "transition.shape[%d] is %" PRId64 ", but must be %" PRId64, axis,
                        view->shape[axis], shape[axis]);
    view->rank = COUNT_OF(shape);
    memcpy(view->shape, shape, sizeof shape);
    if (query)
        return LR_OK;
    TRY(accept_memory(context, "transition", view));
    TRY(accept_data(context, "transition", view));
    if (view_overlaps_itself(view))
        return FAIL(LR_ERROR_INVALID, "transition overlaps itself");
    return refuse_overlap(j, "transition", view, NULL);
}

/* The second pass updates the transition in place. */
static lr_status plan_second(lr_context *context, summary *s) {
    const job *j = &s->first.job;
    const lr_tensor zeros = constant_at(j, ZEROS_AT, j->act, MAX_KEY_DIM);
    any_args args = j->args;
    j->op->isolate_transition(&args, &zeros);
    EACH_TENSOR (f, j->op)
        if (f->role & POOL)
            *tensor_in(&args, f) = s->transition;
    s->second = request_within(j);
    s->second.job.summarises = true;
    TRY(validate_request(context, &args, NULL, true, &s->second));
    return plan_request(context, &s->second);
}

static lr_status plan_summary(lr_context *context, const void *args, const lr_tensor *transition,
                              bool query, summary *s) {
    job *j = &s->first.job;
    if (!j->op->isolate_transition)
        return FAIL(LR_ERROR_UNSUPPORTED, "this op has no summary");
    TRY(validate_request(context, args, NULL, query, &s->first));
    TRY(check_fields(context, j, query));
    any_args isolated = j->args;
    s->key_axes = j->op->isolate_transition(&isolated, &(lr_tensor){0});
    TRY(accept_transition(context, j, transition, query, s));

    const kernel *k = &context->backend->kernels(j->device)[j->op->id];
    j->workspace.memory = context->backend->memory;
    TRY(plan_second(context, s));
    if (k->can_summarise && k->can_summarise(j))
        j->transition = s->transition;
    TRY(plan_request(context, &s->first));
    s->workspace_bytes = CONSTANT_BYTES + WORKSPACE_ALIGNMENT +
                         max64(s->first.plan.workspace_bytes, s->second.plan.workspace_bytes);
    return LR_OK;
}

static lr_status set_to_identity(const lr_context *context, const job *j, const summary *s) {
    const backend *b = context->backend;
    int64_t bits = bits_of(1);
    const lr_tensor word = constant_at(j, ONE_AT, LR_I64, 1);
    lr_tensor on_host = view_dense(LR_MEMORY_HOST, LR_I64, 1, word.shape);
    on_host.data = &bits;
    TRY((b->upload ? b->upload : b->copy)(j->device, j->queue, &word, &on_host));

    lr_tensor diagonal = s->transition;
    diagonal.strides[2] += diagonal.strides[3];
    diagonal.shape[3] = 1;
    const lr_tensor one = constant_at(j, ONE_AT, LR_F32, 1);
    const lr_tensor ones = view_repeated(&one, &diagonal, 1);
    TRY(b->copy(j->device, j->queue, &s->transition, &(lr_tensor){0}));
    return b->copy(j->device, j->queue, &diagonal, &ones);
}

static lr_status run_pass(lr_context *context, request *r, lr_tensor workspace) {
    r->job.workspace = workspace;
    r->job.workspace.offset += CONSTANT_BYTES;
    return run_request(context, r);
}

static lr_status summarise(lr_context *context, const void *args, const lr_tensor *transition,
                           const lr_call *theirs, summary *s) {
    job *j = &s->first.job;
    lr_call call;
    TRY(accept_call(context, theirs, &call));
    j->queue = call.queue;
    TRY(plan_summary(context, args, transition, false, s));
    if (call.flags & LR_VALIDATE_ONLY || !j->size.of[BATCH])
        return LR_OK;
    if (views_overlap(&call.workspace, &s->transition))
        return FAIL(LR_ERROR_INVALID, "call.workspace overlaps transition");
    TRY(report_index_fault(context, j->queue, false));
    TRY(workspace_acquire(context, &call, s->workspace_bytes, j));
    const lr_tensor workspace = j->workspace;
    if (j->transition.dtype)
        return run_pass(context, &s->first, workspace);

    const lr_tensor zeros = constant_at(j, ZEROS_AT, j->act, MAX_KEY_DIM);
    TRY(plan_second(context, s)); /* again, now that its zeros have an address */
    TRY(context->backend->copy(j->device, j->queue, &zeros, &(lr_tensor){0}));
    TRY(set_to_identity(context, j, s));
    TRY(run_pass(context, &s->first, workspace));
    return run_pass(context, &s->second, workspace);
}

static lr_status answer(lr_context *context, const void *args, const lr_tensor *transition,
                        lr_query *theirs, summary *s) {
    if (!context)
        return FAIL(LR_ERROR_INVALID, "the context is null");
    TRY(plan_summary(context, args, transition, true, s));
    const lr_query query = {.workspace_bytes = (uint64_t)s->workspace_bytes};
    return struct_write("query", theirs, &query, sizeof query, SIZE_THROUGH(lr_query, outputs));
}

static lr_status name_op(const lr_op *op, lr_status status) {
    return status == LR_OK ? LR_OK : FAIL(status, "%s summary: %s", op->name, lr_last_error());
}

lr_status lr_op_summary(lr_context *context, const lr_op *op, const void *args,
                        const lr_tensor *transition, const lr_call *call) {
    summary s = {.first.job = {.op = op, .summarises = true}};
    return op ? name_op(op, summarise(context, args, transition, call, &s))
              : FAIL(LR_ERROR_INVALID, "the op is null");
}

lr_status lr_op_summary_query(lr_context *context, const lr_op *op, const void *args,
                              const lr_tensor *transition, lr_query *query) {
    summary s = {.first.job = {.op = op, .summarises = true}};
    return op ? name_op(op, answer(context, args, transition, query, &s))
              : FAIL(LR_ERROR_INVALID, "the op is null");
}
