#include "core/portions.h"

#include "core/execute.h"
#include "core/portion.h"
#include "core/validate.h"
#include "core/workspace.h"

#include <inttypes.h>
#include <stdlib.h>

static portion whole_portion(const job *j, const void *args, const void *grads) {
    const lr_op *op = j->op;
    portion p = {
        .backward = j->backward, .sequences = job_sequences(j), .tokens = j->size.of[TIME]};
    struct_read("args", args, &p.args, op->args_size, op->first_args_size);
    if (j->backward)
        struct_read("grads", grads, &p.grads, op->args_size, op->first_args_size);
    EACH_TENSOR (f, op)
        if (j->backward && f->role & OUT)
            *tensor_in(&p.args, f) = (lr_tensor){0};
    return p;
}

/* The whole call has been checked, so a portion needs only the checks of a query. */
static lr_status plan_portion(lr_context *context, const job *whole, const portion *p, request *r) {
    *r = request_within(whole);
    r->job.backward = p->backward;
    TRY(validate_request(context, &p->args, &p->grads, true, r));
    return plan_any(context, r);
}

/* A backward pass must not read a `saved` that the forward pass left unfilled. The forward pass
 * needs no more workspace than the backward one, except to stage a result. */
static bool needs_portions(const request *r, int64_t limit) {
    const job *j = &r->job;
    int64_t bytes = workspace_needed(&r->plan);
    EACH_TENSOR (f, j->op)
        if (j->backward && r->plan.saved_bytes && f->purpose == LR_PURPOSE_RESULT) {
            const lr_tensor out = output_view(j, LR_MEMORY_HOST, (int)(f - j->op->fields));
            bytes += lr_tensor_elements(&out) * (int64_t)sizeof(float) + WORKSPACE_ALIGNMENT;
        }
    return bytes > limit || (j->backward && r->ignores_saved);
}

/* A caller that has `saved` may give a workspace that is smaller by its size. */
static int64_t room_for_a_portion(const request *whole) {
    return whole->job.device->most_workspace_bytes - whole->plan.saved_bytes;
}

lr_status plan_portions(lr_context *context, const void *args, const void *grads, request *r) {
    const job *j = &r->job;
    const int64_t limit = j->device->most_workspace_bytes;
    if (!limit)
        return LR_OK;
    r->ignores_saved = r->plan.saved_bytes > limit / 2;
    r->plan.saved_bytes = min64(r->plan.saved_bytes, limit / 2);
    r->in_portions = needs_portions(r, limit);
    if (!r->in_portions)
        return LR_OK;

    portion least = whole_portion(j, args, grads);
    least = take_sequences(j, least, 0, min64(least.sequences, 1));
    least = take_tokens(j, least, 0, min64(least.tokens, fewest_tokens(j)));
    request own;
    TRY(plan_portion(context, j, &least, &own));
    if (workspace_needed(&own.plan) > room_for_a_portion(r))
        return FAIL(LR_ERROR_UNSUPPORTED,
                    "one token needs a workspace of %" PRId64
                    " bytes, which is more than this device's limit of %" PRId64,
                    workspace_needed(&own.plan), room_for_a_portion(r));
    r->plan.workspace_bytes = limit - WORKSPACE_ALIGNMENT;
    r->spare_saved = r->plan.workspace_bytes - (j->backward ? r->plan.saved_bytes : 0);
    return LR_OK;
}

/* ---- Running one that fits ---- */

static lr_status add_to_sum(const portion_runner *x, float *sum, const lr_tensor *gradient) {
    const int64_t count = lr_tensor_elements(gradient);
    const lr_tensor host = on_host(gradient, LR_F32, sum + count);
    TRY(lr_tensor_copy(x->context, &host, gradient, x->call));
    for (int64_t i = 0; i < count; i++)
        sum[i] += sum[count + i];
    return LR_OK;
}

static float *sum_of(const portion_runner *x, const portion *p, const field *f) {
    return p->backward ? x->sums[f - x->whole->op->fields] : NULL;
}

static lr_status run_at_once(const portion_runner *x, portion_buffers *b, portion p, request *r) {
    const lr_op *op = x->whole->op;
    EACH_TENSOR (f, op) {
        lr_tensor *gradient = tensor_in(&p.grads, f);
        const lr_tensor wide = on_host(gradient, LR_F32, NULL);
        lr_tensor *view = tensor_in(&p.args, f);
        if (f->purpose == LR_PURPOSE_SEQ_OFFSETS && x->offsets)
            TRY(shift_indices(x, b, view, (index_shift){p.first_token, 0, p.tokens}, view));
        if (sum_of(x, &p, f))
            TRY(new_buffer(x, b, &wide, gradient));
    }
    TRY(plan_portion(x->context, x->whole, &p, r));
    TRY(run_any(x->context, x->call, r));
    EACH_TENSOR (f, op)
        if (sum_of(x, &p, f))
            TRY(add_to_sum(x, sum_of(x, &p, f), tensor_in(&p.grads, f)));
    return LR_OK;
}

/* ---- Halving one that does not ---- */

static lr_status run_portion(const portion_runner *x, const portion *p);

static lr_status halve_sequences(const portion_runner *x, const portion *p) {
    const int64_t half = p->sequences / 2;
    portion first = take_sequences(x->whole, *p, 0, half);
    portion second = take_sequences(x->whole, *p, half, p->sequences - half);
    if (x->offsets) {
        const int64_t cut = x->offsets[second.first_sequence] - p->first_token;
        first = take_tokens(x->whole, first, 0, cut);
        second = take_tokens(x->whole, second, cut, p->tokens - cut);
    }
    TRY(run_portion(x, &first));
    return run_portion(x, &second);
}

static lr_status halve_time(const portion_runner *x, portion_buffers *b, const portion *p,
                            portion_list *parts) {
    TRY(cut_in_time(x, b, p, parts));
    for (int i = 0; i < parts->count; i++)
        TRY(run_portion(x, &parts->of[i]));
    return LR_OK;
}

static void free_buffers(const portion_runner *x, portion_buffers *b) {
    for (int i = 0; i < b->count; i++)
        lr_tensor_free(x->context, &b->of[i]);
}

/* These are on the heap, since the recursion may go 50 deep. */
typedef struct {
    request request;
    portion_buffers buffers;
    portion_list parts;
} step;

static lr_status run_portion(const portion_runner *x, const portion *p) {
    step *s = calloc(1, sizeof *s);
    if (!s)
        return FAIL(LR_ERROR_MEMORY, "no memory for a portion");
    const bool is_least = p->sequences < 2 && p->tokens <= fewest_tokens(x->whole);
    lr_status status = plan_portion(x->context, x->whole, p, &s->request);
    if (status == LR_OK)
        status = workspace_needed(&s->request.plan) <= x->room || is_least
                     ? run_at_once(x, &s->buffers, *p, &s->request)
                 : p->sequences > 1 ? halve_sequences(x, p)
                                    : halve_time(x, &s->buffers, p, &s->parts);
    free_buffers(x, &s->buffers);
    free(s);
    return status;
}

/* Snapshots may go to any row of a pool, so no portion can view only its own sequences' rows. */
static lr_status number_slots(const portion_runner *x, portion_buffers *b, portion *p) {
    const lr_tensor like = view_dense(LR_MEMORY_HOST, LR_I64, 1, &p->sequences);
    EACH_TENSOR (f, x->whole->op)
        if ((f->purpose == LR_PURPOSE_SLOTS_IN || f->purpose == LR_PURPOSE_SLOTS_OUT) &&
            !tensor_in(&p->args, f)->dtype)
            TRY(shift_indices(x, b, &like, (index_shift){0, 0, p->sequences},
                              tensor_in(&p->args, f)));
    return LR_OK;
}

static lr_status run_whole(portion_runner *x, portion_buffers *b, portion *p) {
    const lr_op *op = x->whole->op;
    const lr_tensor *offsets = x->whole->sequences.offsets;
    if (offsets && offsets->dtype) {
        if (!(x->offsets = malloc((size_t)offsets->shape[0] * sizeof *x->offsets)))
            return FAIL(LR_ERROR_MEMORY, "no memory for the offsets");
        const lr_tensor host = on_host(offsets, LR_I64, x->offsets);
        TRY(lr_tensor_copy(x->context, &host, offsets, x->call));
    }
    EACH_TENSOR (f, op) {
        const int64_t count = is_parameter(f) ? lr_tensor_elements(tensor_in(&p->grads, f)) : 0;
        if (count && !(x->sums[f - op->fields] = calloc((size_t)count, 2 * sizeof(float))))
            return FAIL(LR_ERROR_MEMORY, "no memory for the gradient of %s", f->name);
    }
    if (x->whole->sequences.snapshot_slots->dtype)
        TRY(number_slots(x, b, p));
    TRY(run_portion(x, p));
    EACH_TENSOR (f, op) {
        const lr_tensor sum = on_host(tensor_in(&p->grads, f), LR_F32, sum_of(x, p, f));
        if (sum.data)
            TRY(lr_tensor_copy(x->context, tensor_in(&p->grads, f), &sum, x->call));
    }
    return LR_OK;
}

lr_status run_portions(lr_context *context, const void *args, const void *grads,
                       const lr_call *call, const request *whole) {
    portion_runner x = {context, &whole->job, call, .room = room_for_a_portion(whole)};
    portion p = whole_portion(&whole->job, args, grads);
    portion_buffers b = {0};
    const lr_status status = run_whole(&x, &b, &p);
    free_buffers(&x, &b);
    free(x.offsets);
    for (int i = 0; i < MAX_FIELDS; i++)
        free(x.sums[i]);
    return status;
}
