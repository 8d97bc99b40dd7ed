#include "core/compose.h"

#include "core/simple_op.h"

enum { STEP_WORKSPACE = MAX_BUFFERS_BETWEEN_STEPS };
enum { ROW_MULTIPLE = 64 }; /* elements, so that every token starts a cache line */

struct stepper {
    lr_context *context;
    const job *whole;
    bool runs;
    lr_tensor workspace; /* which each step uses in turn */
    int64_t most_bytes;  /* that any step needs of it */
};

/* The whole call has been checked, so a step needs only the checks of a query. */
lr_status take_step(stepper *s, const lr_op *op, const void *args) {
    request r = {.job = {.op = op, .queue = s->whole->queue, .workspace = s->workspace}};
    TRY(validate_request(s->context, args, NULL, true, &r));
    TRY(plan_simple(s->context, &r));
    s->most_bytes = max64(s->most_bytes, r.plan.workspace_bytes);
    return s->runs ? run_simple(s->context, &r) : LR_OK;
}

/* Views dense, aligned rows as i64, of which a copy has to move fewer. */
static bool view_words(const lr_tensor *view, lr_tensor *words) {
    const int last = view->rank - 1;
    const int64_t each = LR_I64_BYTES / lr_dtype_size(view->dtype);
    *words = *view;
    words->dtype = LR_I64;
    words->shape[last] /= each;
    for (int axis = 0; axis < last; axis++)
        words->strides[axis] /= each;
    return view->strides[last] == 1 && view->shape[last] % each == 0 &&
           view_alignment(view, last) >= LR_I64_BYTES;
}

lr_status take_copy(stepper *s, const lr_tensor *to, const lr_tensor *from) {
    if (!s->runs || !lr_tensor_elements(to))
        return LR_OK;
    lr_tensor words[2];
    const bool by_words =
        to->dtype == from->dtype && view_words(to, &words[0]) && view_words(from, &words[1]);
    return s->context->backend->copy(s->whole->device, s->whole->queue, by_words ? &words[0] : to,
                                     by_words ? &words[1] : from);
}

lr_status take_clearing(stepper *s) {
    job j = *s->whole;
    j.workspace = s->workspace;
    s->most_bytes = max64(s->most_bytes, job_bounds(&j) * (int64_t)sizeof(int64_t));
    return s->runs && j.sequences.offsets->dtype ? s->context->backend->clear_outside(&j) : LR_OK;
}

lr_status take_rescaling(stepper *s, const lr_tensor *norm_input) {
    const job *j = s->whole;
    const kernel *k = &s->context->backend->kernels(j->device)[j->op->id];
    return s->runs && j->size.of[TIME] ? k->rescale(j, norm_input) : LR_OK;
}

static lr_tensor padded_buffer(const lr_context *context, const job *j, buffer_size size) {
    const int64_t shape[] = {j->size.of[BATCH], j->size.of[TIME],
                             round_up(size.width, ROW_MULTIPLE)};
    return view_dense(context->backend->memory, size.dtype, 3, shape);
}

static lr_status take_steps(stepper *s, const plan *p) {
    const job *j = s->whole;
    const composition *c = j->op->composition;
    buffer_size of_buffer[MAX_REGIONS];
    lr_tensor buffers[MAX_REGIONS];
    c->size_buffers(j, of_buffer);
    for (int i = 0; i < c->buffers; i++) {
        buffers[i] = padded_buffer(s->context, j, of_buffer[i]);
        buffers[i].shape[2] = of_buffer[i].width;
        buffers[i] = in_workspace(j, p->region[i], buffers[i]);
    }
    const kernel *k = &s->context->backend->kernels(j->device)[j->op->id];
    const bool fuses = s->runs && k->can_fuse && k->can_fuse(j);
    return fuses ? k->run_fused(j, buffers) : c->take_steps(j, buffers, s);
}

lr_status plan_composed(lr_context *context, request *r) {
    const job *j = &r->job;
    plan *p = &r->plan;
    const kernel *k = &context->backend->kernels(j->device)[j->op->id];
    const composition *c = j->op->composition;
    buffer_size of_buffer[MAX_REGIONS];
    c->size_buffers(j, of_buffer);
    for (int i = 0; i < c->buffers; i++) {
        const lr_tensor buffer = padded_buffer(context, j, of_buffer[i]);
        p->region[i] = plan_reserve(p, 1, view_bytes(&buffer));
    }
    p->name = k->can_fuse && k->can_fuse(j) ? "fused" : "composed";
    if (p->workspace_bytes >= MAX_BYTES) /* which the caller refuses */
        return LR_OK;
    stepper s = {.context = context, .whole = j};
    TRY(take_steps(&s, p));
    p->region[STEP_WORKSPACE] = plan_reserve(p, 1, s.most_bytes);
    return LR_OK;
}

lr_status run_composed(lr_context *context, request *r) {
    const job *j = &r->job;
    const plan *p = &r->plan;
    if (!has_work(j))
        return LR_OK;
    log_request(context, r);
    stepper s = {.context = context, .whole = j, .runs = true, .workspace = j->workspace};
    s.workspace.offset += (uint64_t)p->region[STEP_WORKSPACE];
    return take_steps(&s, p);
}
