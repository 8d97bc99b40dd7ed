#include "core/validate.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

const char *const algorithm_names[] = {"auto", "recurrent", "chunked", "invariant", NULL};

static lr_status check_option(const field *f, const void *value) {
    if (f->type == LR_TYPE_NUMBER) {
        const float number = *(const float *)value;
        return isfinite(number)
                   ? LR_OK
                   : FAIL(LR_ERROR_INVALID, "%s is %g, but must be finite", f->name, number);
    }
    if (f->type == LR_TYPE_COUNT) {
        const int32_t count = *(const int32_t *)value;
        return count >= 0
                   ? LR_OK
                   : FAIL(LR_ERROR_INVALID, "%s is %d, but must not be negative", f->name, count);
    }
    int count = f->type == LR_TYPE_FLAG ? 2 : 0;
    while (f->choices && f->choices[count])
        count++;
    const int32_t choice = *(const int32_t *)value;
    if (choice < 0 || choice >= count)
        return FAIL(LR_ERROR_INVALID, "%s is %d, but must be from 0 to %d", f->name, choice,
                    count - 1);
    return LR_OK;
}

/* The first activation sets the call's type, and its name is kept in `act_source`. */
static lr_status check_type(job *j, const field *f, int32_t dtype, const char **act_source) {
    const char *name = lr_dtype_name(dtype);
    if (f->type == LR_TYPE_INDEX)
        return is_index(dtype)
                   ? LR_OK
                   : FAIL(LR_ERROR_INVALID, "%s is %s, but must be i32 or i64", f->name, name);
    if (f->type == LR_TYPE_F32)
        return dtype == LR_F32 ? LR_OK
                               : FAIL(LR_ERROR_INVALID, "%s is %s, but must be f32", f->name, name);
    const bool is_weight = f->purpose == LR_PURPOSE_WEIGHT;
    if (is_weight && is_quantised(dtype))
        return LR_OK;
    if (!is_float(dtype))
        return FAIL(LR_ERROR_INVALID, "%s is %s, but must be f32, f16%s", f->name, name,
                    is_weight ? ", bf16, f8_e4m3 or i8" : " or bf16");
    if (f->type == LR_TYPE_ACT && !j->act) {
        j->act = dtype;
        *act_source = f->name;
    }
    const bool may_be_f32 = f->type == LR_TYPE_ACT_OR_F32;
    if (f->type == LR_TYPE_FLOAT || dtype == j->act || (may_be_f32 && dtype == LR_F32))
        return LR_OK;
    return FAIL(LR_ERROR_INVALID, "%s is %s, but must be %sthe activation type, %s (from %s)",
                f->name, name, may_be_f32 ? "f32 or " : "", lr_dtype_name(j->act), *act_source);
}

static void list_axes(const field *f, const char *before, char *text, size_t size) {
    append_text(text, size, "%s[", before);
    for (int axis = 0; axis < field_rank(f); axis++)
        append_text(text, size, "%s%s", axis ? ", " : "", size_name(f->axes[axis]));
    append_text(text, size, "]");
}

/* Gives a view the axis that it left out, with a stride of 0. An earlier field has given its
 * size. */
static void restore_shared_axis(const sizes *s, const field *f, lr_tensor *view) {
    const lr_tensor brief = *view;
    view->rank++;
    for (int axis = 0, given = 0; axis < view->rank; axis++) {
        const bool shared = f->axes[axis] == f->shared_by;
        view->shape[axis] = s->of[f->axes[axis]];
        view->strides[axis] = shared ? 0 : brief.strides[given++];
    }
}

static lr_status check_shape(sizes *s, const field *f, lr_tensor *view) {
    const field brief = without_shared_axis(f);
    const field *given = view->rank == field_rank(f) ? f : &brief;
    if (view->rank != field_rank(given)) {
        char axes[128] = "";
        list_axes(f, "", axes, sizeof axes);
        if (f->shared_by)
            list_axes(&brief, " or ", axes, sizeof axes);
        return FAIL(LR_ERROR_INVALID, "%s has rank %d, but must be %s", f->name, view->rank, axes);
    }
    for (int axis = 0; axis < view->rank; axis++)
        TRY(bind_size(s, given, axis, view->shape[axis]));
    if (given == &brief)
        restore_shared_axis(s, f, view);
    return LR_OK;
}

/* seq_offsets comes before the slot fields, so that they meet a known number of sequences. */
static lr_status count_sequences(sizes *s, const lr_tensor *offsets) {
    const size_id from = offsets->dtype ? BOUNDARIES : BATCH;
    s->of[SEQUENCES] = s->of[from] - (from == BOUNDARIES);
    s->source[SEQUENCES] = s->source[from];
    if (offsets->dtype && s->of[BATCH] != 1)
        return FAIL(LR_ERROR_INVALID,
                    "seq_offsets needs a batch of 1, but batch is %" PRId64 " (from %s)",
                    s->of[BATCH], s->source[BATCH]);
    return LR_OK;
}

static lr_status check_tensor(lr_context *context, job *j, int index, bool query,
                              const char **act_source) {
    const field *f = &j->op->fields[index];
    lr_tensor *view = (lr_tensor *)job_tensor(j, index);
    if (j->summarises && f->purpose == LR_PURPOSE_RESULT)
        *view = (lr_tensor){0};
    const bool required =
        !(f->role & OPTIONAL) && !((j->backward || j->summarises) && f->role & OUT);
    if (!view->dtype && required && query && f->role & OUT)
        *view = output_view(j, context->backend->memory, index);
    TRY(view_accept(f->name, view));
    if (!view->dtype)
        return required ? FAIL(LR_ERROR_INVALID, "%s is required, but absent", f->name) : LR_OK;
    TRY(check_type(j, f, view->dtype, act_source));
    if (view->rank < field_rank(f))
        j->size.shared |= UINT64_C(1) << index;
    TRY(check_shape(&j->size, f, view));
    if (query || (j->backward && f->role & OUT))
        return LR_OK;
    TRY(accept_memory(context, f->name, view));
    return accept_data(context, f->name, view);
}

lr_status check_reserved(const lr_op *op, const char *name, const any_args *descriptor) {
    for (const field *f = op->fields, *last = f + op->field_count - 1; f <= last; f++) {
        const size_t end = f->offset + (f->role & LR_FIELD_OPTION ? 4 : sizeof(lr_tensor));
        for (size_t at = end; at < (f < last ? f[1].offset : op->args_size); at++)
            if (((const char *)descriptor)[at])
                return FAIL(LR_ERROR_INVALID, "%s.reserved is not zero", name);
    }
    return LR_OK;
}

static lr_status check_fields(lr_context *context, job *j, bool query) {
    const char *act_source = "";
    j->size.of[THREE] = 3;
    link_sequences(j);
    for (int i = 0; i < j->op->field_count; i++) {
        const field *f = &j->op->fields[i];
        if (f->role & LR_FIELD_OPTION) {
            TRY(check_option(f, (const char *)&j->args + f->offset));
            continue;
        }
        TRY(check_tensor(context, j, i, query, &act_source));
        if (f->purpose == LR_PURPOSE_SEQ_OFFSETS)
            TRY(count_sequences(&j->size, j->sequences.offsets));
    }
    return check_reserved(j->op, "args", &j->args);
}

static bool updates_in_place(const job *j, int index) {
    return j->op->fields[index].purpose == LR_PURPOSE_STATE_OUT &&
           views_equal(job_tensor(j, index), job_tensor(j, index - 1));
}

const char *name_of_tensor(const job *j, const lr_tensor *tensor) {
    int index = 0;
    while (job_tensor(j, index) != tensor)
        index++;
    return j->op->fields[index].name;
}

/* The backward pass takes only sequences that start from their own rows, and end there. */
static lr_status refuse_serving_fields(const job *j) {
    for (int i = 0; i < j->op->field_count; i++) {
        const field *f = &j->op->fields[i];
        const bool is_slots =
            f->purpose == LR_PURPOSE_SLOTS_IN || f->purpose == LR_PURPOSE_SLOTS_OUT;
        if (f->axes[0] == SEQUENCES && job_tensor(j, i)->dtype)
            return FAIL(LR_ERROR_INVALID, "%s is set, but backward takes no %s", f->name,
                        is_slots                  ? "slots"
                        : f->axes[1] == SNAPSHOTS ? "snapshots"
                                                  : "history");
    }
    if (j->size.source[HISTORY] && j->size.of[HISTORY] >= j->size.of[TAPS])
        return FAIL(LR_ERROR_INVALID,
                    "%s.shape[2] is %" PRId64 ", but backward needs width - 1, which is %" PRId64,
                    j->size.source[HISTORY], j->size.of[HISTORY], j->size.of[TAPS] - 1);
    return LR_OK;
}

/* A table without columns names no snapshots, and so counts as absent. */
static lr_status check_snapshot_tables(job *j) {
    const sequence_fields *s = &j->sequences;
    if (s->snapshot_tokens->dtype && !s->snapshot_slots->dtype)
        return FAIL(LR_ERROR_INVALID,
                    "snapshot_tokens is set, but it needs snapshot_slots, which is absent");
    if (s->snapshot_slots->dtype && !j->size.of[SNAPSHOTS])
        *(lr_tensor *)s->snapshot_slots = *(lr_tensor *)s->snapshot_tokens = (lr_tensor){0};
    return LR_OK;
}

static lr_status check_pool(const lr_context *context, job *j, int index, bool query) {
    const field *f = &j->op->fields[index];
    const sequence_fields s = pool_sequences(j, index);
    const lr_tensor *slots = f->role & OUT ? s.slots_out : s.slots_in;
    lr_tensor *pool = tensor_in(&j->args, f);
    if (f->role & OUT && s.snapshot_slots->dtype && !pool->dtype) {
        if (!query)
            return FAIL(LR_ERROR_INVALID, "snapshot_slots is set, but it needs %s, which is absent",
                        f->name);
        *pool = output_view(j, context->backend->memory, index);
    }
    if (j->backward && updates_in_place(j, index))
        return FAIL(LR_ERROR_INVALID, "%s is updated in place, but backward needs %s as it was",
                    f->name, f[-1].name);
    if (updates_in_place(j, index) && !s.slots_in->dtype != !s.slots_out->dtype)
        return FAIL(LR_ERROR_INVALID,
                    "%s is updated in place, so give both slots_in and slots_out, or neither",
                    f->name);
    if (pool->dtype && !slots->dtype && pool->shape[0] < j->size.of[SEQUENCES])
        return FAIL(LR_ERROR_INVALID,
                    "%s.shape[0] is %" PRId64 ", but without %s it needs a row for each of %" PRId64
                    " sequences",
                    f->name, pool->shape[0], name_of_tensor(j, slots), j->size.of[SEQUENCES]);
    return LR_OK;
}

lr_status refuse_overlap(const job *j, const char *name, const lr_tensor *view,
                         const lr_tensor *except) {
    for (int i = 0; i < j->op->field_count; i++)
        for (int gradient = 0; gradient <= j->backward; gradient++) {
            const field *f = &j->op->fields[i];
            const lr_tensor *other = gradient ? job_gradient(j, i) : job_tensor(j, i);
            if (!(f->role & LR_FIELD_OPTION) && other != view && other != except &&
                views_overlap(view, other))
                return FAIL(LR_ERROR_INVALID, "%s overlaps %s%s", name, gradient ? "grads." : "",
                            f->name);
        }
    return LR_OK;
}

static lr_status check_output(const job *j, int index) {
    const field *f = &j->op->fields[index];
    const lr_tensor *output = job_tensor(j, index);
    const lr_tensor *own_pool = f->role & POOL ? job_tensor(j, index - 1) : NULL;
    if (view_overlaps_itself(output))
        return FAIL(LR_ERROR_INVALID, "%s overlaps itself", f->name);
    if (own_pool && views_overlap(output, own_pool) && !updates_in_place(j, index))
        return FAIL(LR_ERROR_INVALID, "%s overlaps %s without being the same view", f->name,
                    f[-1].name);
    return refuse_overlap(j, f->name, output, own_pool);
}

lr_status validate(lr_context *context, job *j, bool query) {
    TRY(check_fields(context, j, query));
    if (j->op->relate)
        TRY(j->op->relate(&j->size, &j->args));
    if (j->backward)
        TRY(refuse_serving_fields(j));
    TRY(check_snapshot_tables(j));
    for (int i = 0; i < j->op->field_count; i++) {
        if (j->op->fields[i].role & POOL)
            TRY(check_pool(context, j, i, query));
        if (j->op->fields[i].role & OUT && !query && !j->backward)
            TRY(check_output(j, i));
    }
    return LR_OK;
}
