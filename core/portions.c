#include "core/portions.h"

#include "core/execute.h"
#include "core/validate.h"
#include "core/workspace.h"

#include <inttypes.h>
#include <stdlib.h>

/* A call of its own: some sequences of the whole, over some of its time. */
typedef struct {
    any_args args;
    any_args grads;
    bool backward;
    int64_t first_sequence;
    int64_t sequences;
    int64_t first_token; /* along the time axis */
    int64_t tokens;
} portion;

typedef struct {
    lr_context *context;
    const job *whole;
    const lr_call *call;
    int64_t room;     /* for a portion's workspace */
    int64_t *offsets; /* the whole call's, or NULL if it is not packed */
    /* Each wanted gradient of a parameter, and then room for a portion's. */
    float *sums[MAX_FIELDS];
} runner;

#define EACH_TENSOR(f, op)                                                                         \
    for (const field *f = (op)->fields; f < (op)->fields + (op)->field_count; f++)                 \
        if (f->role & (IN | OUT))

static lr_tensor *tensor_in(any_args *descriptor, const field *f) {
    return (lr_tensor *)((char *)descriptor + f->offset);
}

static bool is_parameter(const field *f) {
    return f->axes[1] != TIME && !(f->role & POOL) && f->type != LR_TYPE_INDEX;
}

static bool has_slots(const job *j, const field *pool) {
    return (pool->role & IN ? j->sequences.slots_in : j->sequences.slots_out)->dtype;
}

static void narrow(portion *p, const field *f, int axis, int64_t first, int64_t count) {
    lr_tensor *const views[] = {tensor_in(&p->args, f), tensor_in(&p->grads, f)};
    for (int i = 0; i < COUNT_OF(views); i++)
        if (views[i]->dtype)
            lr_tensor_slice(views[i], axis, first, first + count, views[i]);
}

/* Returns `count` of a portion's sequences, from its `first`. If they are packed, it keeps its
 * time. */
static portion take_sequences(const job *j, portion p, int64_t first, int64_t count) {
    const bool packed = j->sequences.offsets && j->sequences.offsets->dtype;
    EACH_TENSOR (f, j->op) {
        if (f->purpose == LR_PURPOSE_SEQ_OFFSETS)
            narrow(&p, f, 0, first, count + 1);
        else if (f->role & POOL ? !has_slots(j, f)
                                : f->axes[0] == SEQUENCES || (f->axes[0] == BATCH && !packed))
            narrow(&p, f, 0, first, count);
    }
    p.first_sequence += first;
    p.sequences = count;
    return p;
}

static portion take_tokens(const job *j, portion p, int64_t first, int64_t count) {
    EACH_TENSOR (f, j->op)
        if (f->axes[1] == TIME)
            narrow(&p, f, 1, first, count);
    p.first_token += first;
    p.tokens = count;
    return p;
}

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
    *r = (request){.job = {.op = whole->op, .backward = p->backward, .queue = whole->queue}};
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
    least = take_tokens(j, least, 0, min64(least.tokens, 1));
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

/* Buffers that last as long as one step of the recursion. */
typedef struct {
    lr_tensor of[2 * MAX_FIELDS];
    int count;
} buffers;

static lr_status new_buffer(const runner *x, buffers *b, const lr_tensor *like, lr_tensor *made) {
    TRY(lr_tensor_alloc(x->context, like->dtype, like->rank, like->shape, made));
    b->of[b->count++] = *made;
    return LR_OK;
}

static lr_tensor on_host(const lr_tensor *like, int32_t dtype, void *data) {
    lr_tensor host = view_dense(LR_MEMORY_HOST, dtype, like->rank, like->shape);
    host.data = data;
    return host;
}

/* Gives a portion offsets that count from its own first token. */
static lr_status shift_offsets(const runner *x, buffers *b, const portion *p, lr_tensor *view) {
    int64_t *shifted = malloc((size_t)(p->sequences + 1) * sizeof *shifted);
    if (!shifted)
        return FAIL(LR_ERROR_MEMORY, "no memory for the offsets of a portion");
    for (int64_t i = 0; i <= p->sequences; i++)
        shifted[i] = min64(max64(x->offsets[p->first_sequence + i] - p->first_token, 0), p->tokens);
    const lr_tensor host = on_host(view, LR_I64, shifted);
    lr_status status = new_buffer(x, b, &host, view);
    if (status == LR_OK)
        status = lr_tensor_copy(x->context, view, &host, x->call);
    free(shifted);
    return status;
}

static lr_status add_to_sum(const runner *x, float *sum, const lr_tensor *gradient) {
    const int64_t count = lr_tensor_elements(gradient);
    const lr_tensor host = on_host(gradient, LR_F32, sum + count);
    TRY(lr_tensor_copy(x->context, &host, gradient, x->call));
    for (int64_t i = 0; i < count; i++)
        sum[i] += sum[count + i];
    return LR_OK;
}

static float *sum_of(const runner *x, const portion *p, const field *f) {
    return p->backward ? x->sums[f - x->whole->op->fields] : NULL;
}

static lr_status run_at_once(const runner *x, buffers *b, portion p, request *r) {
    const lr_op *op = x->whole->op;
    EACH_TENSOR (f, op) {
        lr_tensor *gradient = tensor_in(&p.grads, f);
        const lr_tensor wide = on_host(gradient, LR_F32, NULL);
        if (f->purpose == LR_PURPOSE_SEQ_OFFSETS && x->offsets)
            TRY(shift_offsets(x, b, &p, tensor_in(&p.args, f)));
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

static lr_status run_portion(const runner *x, const portion *p);

static lr_status halve_sequences(const runner *x, const portion *p) {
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

/* Makes a state for each pool, which `before` ends in and `after` starts from. */
static lr_status carry_states(const runner *x, buffers *b, any_args *before, any_args *after) {
    EACH_TENSOR (f, x->whole->op) {
        if (f->purpose == LR_PURPOSE_SLOTS_IN)
            *tensor_in(after, f) = (lr_tensor){0};
        if (f->purpose == LR_PURPOSE_SLOTS_OUT)
            *tensor_in(before, f) = (lr_tensor){0};
        if (f->purpose != LR_PURPOSE_STATE_OUT)
            continue;
        lr_tensor state = output_view(x->whole, LR_MEMORY_HOST, (int)(f - x->whole->op->fields));
        state.dtype = LR_F32;
        state.shape[0] = 1;
        TRY(new_buffer(x, b, &state, tensor_in(before, f)));
        *tensor_in(after, f - 1) = *tensor_in(before, f);
    }
    return LR_OK;
}

/* Runs the first half forwards, into an `out` that is thrown away, for the states of the second. */
static lr_status find_states(const runner *x, buffers *b, portion first, portion *second) {
    first.backward = false;
    TRY(carry_states(x, b, &first.args, &second->args));
    EACH_TENSOR (f, x->whole->op)
        if (f->purpose == LR_PURPOSE_RESULT) {
            lr_tensor out = output_view(x->whole, LR_MEMORY_HOST, (int)(f - x->whole->op->fields));
            out.shape[0] = 1;
            out.shape[1] = first.tokens;
            TRY(new_buffer(x, b, &out, tensor_in(&first.args, f)));
        }
    return run_portion(x, &first);
}

static lr_status halve_time(const runner *x, buffers *b, const portion *p) {
    const int64_t half = p->tokens / 2;
    portion first = take_tokens(x->whole, *p, 0, half);
    portion second = take_tokens(x->whole, *p, half, p->tokens - half);
    if (p->backward && x->whole->sequences.offsets)
        TRY(find_states(x, b, first, &second));
    TRY(p->backward ? carry_states(x, b, &first.grads, &second.grads)
                    : carry_states(x, b, &first.args, &second.args));
    TRY(run_portion(x, p->backward ? &second : &first));
    return run_portion(x, p->backward ? &first : &second);
}

/* These are on the heap, since the recursion may go 50 deep. */
typedef struct {
    request request;
    buffers buffers;
} step;

static lr_status run_portion(const runner *x, const portion *p) {
    step *s = calloc(1, sizeof *s);
    if (!s)
        return FAIL(LR_ERROR_MEMORY, "no memory for a portion");
    lr_status status = plan_portion(x->context, x->whole, p, &s->request);
    if (status == LR_OK)
        status =
            workspace_needed(&s->request.plan) <= x->room || (p->sequences < 2 && p->tokens < 2)
                ? run_at_once(x, &s->buffers, *p, &s->request)
            : p->sequences > 1 ? halve_sequences(x, p)
                               : halve_time(x, &s->buffers, p);
    for (int i = 0; i < s->buffers.count; i++)
        lr_tensor_free(x->context, &s->buffers.of[i]);
    free(s);
    return status;
}

static lr_status run_whole(runner *x, portion *p) {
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
    runner x = {context, &whole->job, call, .room = room_for_a_portion(whole)};
    portion p = whole_portion(&whole->job, args, grads);
    const lr_status status = run_whole(&x, &p);
    free(x.offsets);
    for (int i = 0; i < MAX_FIELDS; i++)
        free(x.sums[i]);
    return status;
}
