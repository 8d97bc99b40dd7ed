/* The second descriptor of a backward call. It needs no schema of its own, because each float field
 * has a gradient of the same shape, with IN and OUT swapped. */
#include "core/gradients.h"
#include "core/validate.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    char text[48];
} gradient_name;

static gradient_name name_of(const field *f) {
    gradient_name name = {"grads."};
    memcpy(name.text + strlen(name.text), f->name, strlen(f->name));
    return name;
}

static bool has_gradient(const field *f) {
    return !(f->role & LR_FIELD_OPTION) && f->type != LR_TYPE_INDEX;
}

static lr_status check_unused(const field *f, const void *value) {
    const bool set = f->role & LR_FIELD_OPTION ? memcmp(value, &(int32_t){0}, 4) != 0
                                               : ((const lr_tensor *)value)->dtype != 0;
    return set ? FAIL(LR_ERROR_INVALID, "grads.%s is set, but %s has no gradient", f->name, f->name)
               : LR_OK;
}

/* Where a pool is absent, its gradient may have any number of rows from `sequences` up. */
static lr_status check_shape(const job *j, int index, const char *name) {
    const field *whole = &j->op->fields[index];
    const field f = j->size.shared >> index & 1 ? without_shared_axis(whole) : *whole;
    const lr_tensor *gradient = job_gradient(j, index);
    if (gradient->rank != field_rank(&f))
        return FAIL(LR_ERROR_INVALID, "%s has rank %d, but %s has rank %d", name, gradient->rank,
                    f.name, field_rank(&f));
    for (int axis = 0; axis < gradient->rank; axis++) {
        int64_t extent = j->size.of[f.axes[axis]];
        if (f.axes[axis] == SLOTS)
            extent = job_tensor(j, index)->dtype ? job_tensor(j, index)->shape[0]
                                                 : max64(j->size.of[SEQUENCES], gradient->shape[0]);
        if (gradient->shape[axis] != extent)
            return FAIL(LR_ERROR_INVALID, "%s.shape[%d] is %" PRId64 ", but %s is %" PRId64, name,
                        axis, gradient->shape[axis], size_name(f.axes[axis]), extent);
    }
    return LR_OK;
}

static lr_status check_gradient(lr_context *context, job *j, int index, bool query) {
    const field *f = &j->op->fields[index];
    const gradient_name name = name_of(f);
    lr_tensor *gradient = (lr_tensor *)job_gradient(j, index);
    TRY(view_accept(name.text, gradient));
    if (!gradient->dtype)
        return LR_OK;
    if (!job_tensor(j, index)->dtype && !(f->role & (OUT | POOL)))
        return FAIL(LR_ERROR_INVALID, "%s is set, but %s is absent", name.text, f->name);
    if (!is_float(gradient->dtype))
        return FAIL(LR_ERROR_INVALID, "%s is %s, but must be f32, f16 or bf16", name.text,
                    lr_dtype_name(gradient->dtype));
    TRY(check_shape(j, index, name.text));
    if (query)
        return LR_OK;
    TRY(accept_memory(context, name.text, gradient));
    return accept_data(context, name.text, gradient);
}

static lr_status check_outgoing(const job *j, int index) {
    const gradient_name name = name_of(&j->op->fields[index]);
    const lr_tensor *gradient = job_gradient(j, index);
    if (view_overlaps_itself(gradient))
        return FAIL(LR_ERROR_INVALID, "%s overlaps itself", name.text);
    return refuse_overlap(j, name.text, gradient, NULL);
}

lr_status validate_gradients(lr_context *context, job *j, bool query) {
    const field *fields = j->op->fields;
    TRY(check_reserved(j->op, "grads", &j->grads));
    for (int i = 0; i < j->op->field_count; i++) {
        if (!has_gradient(&fields[i]))
            TRY(check_unused(&fields[i], job_gradient(j, i)));
        else
            TRY(check_gradient(context, j, i, query));
        if (fields[i].role & OUT)
            *(lr_tensor *)job_tensor(j, i) = (lr_tensor){0};
    }
    for (int i = 0; i < j->op->field_count && !query; i++)
        if (fields[i].role & IN && job_gradient(j, i)->dtype)
            TRY(check_outgoing(j, i));
    return LR_OK;
}

lr_status clear_unused_gradients(const lr_context *context, const job *j) {
    const int64_t sequences = job_sequences(j);
    for (int i = 0; i < j->op->field_count; i++) {
        const int32_t role = j->op->fields[i].role;
        if (!(role & IN) || !job_gradient(j, i)->dtype || (sequences && !(role & POOL)))
            continue;
        lr_tensor unused = *job_gradient(j, i);
        if (role & POOL)
            TRY(lr_tensor_slice(&unused, 0, sequences, unused.shape[0], &unused));
        if (lr_tensor_elements(&unused))
            TRY(context->backend->copy(j->device, j->queue, &unused, &(lr_tensor){0}));
    }
    return LR_OK;
}

/* The host cannot see which sequences are empty, so it copies every row, and the kernel overwrites
 * those of the others. */
lr_status pass_empty_sequences(const lr_context *context, const job *j) {
    const bool may_be_empty = j->sequences.offsets->dtype || !j->size.of[TIME];
    for (int i = 0; i < j->op->field_count && may_be_empty && j->size.of[SEQUENCES]; i++) {
        if (j->op->fields[i].purpose != LR_PURPOSE_STATE_IN || !job_gradient(j, i)->dtype)
            continue;
        lr_tensor to = *job_gradient(j, i);
        lr_tensor from = *job_gradient(j, i + 1);
        to.shape[0] = j->size.of[SEQUENCES];
        from.shape[0] = from.dtype ? to.shape[0] : 0;
        TRY(context->backend->copy(j->device, j->queue, &to, &from));
    }
    return LR_OK;
}
