#include "core/portion.h"

#include <stdlib.h>

/* Returns whether a portion finds its rows of a pool by slots. */
static bool has_slots(const lr_op *op, portion *p, const field *pool) {
    const int32_t usual = pool->role & IN ? LR_PURPOSE_SLOTS_IN : LR_PURPOSE_SLOTS_OUT;
    const int32_t own = pool->role & IN ? LR_PURPOSE_CONV_SLOTS_IN : LR_PURPOSE_CONV_SLOTS_OUT;
    EACH_TENSOR (f, op)
        if ((f->purpose == usual || (f->purpose == own && is_history(pool))) &&
            tensor_in(&p->args, f)->dtype)
            return true;
    return false;
}

static void narrow(portion *p, const field *f, int axis, int64_t first, int64_t count) {
    lr_tensor *const views[] = {tensor_in(&p->args, f), tensor_in(&p->grads, f)};
    for (int i = 0; i < COUNT_OF(views); i++)
        if (views[i]->dtype)
            lr_tensor_slice(views[i], axis, first, first + count, views[i]);
}

portion take_sequences(const job *j, portion p, int64_t first, int64_t count) {
    const bool packed = j->sequences.offsets && j->sequences.offsets->dtype;
    EACH_TENSOR (f, j->op) {
        if (f->purpose == LR_PURPOSE_SEQ_OFFSETS)
            narrow(&p, f, 0, first, count + 1);
        else if (f->role & POOL ? !has_slots(j->op, &p, f)
                                : f->axes[0] == SEQUENCES || (f->axes[0] == BATCH && !packed))
            narrow(&p, f, 0, first, count);
    }
    p.first_sequence += first;
    p.sequences = count;
    return p;
}

portion take_tokens(const job *j, portion p, int64_t first, int64_t count) {
    EACH_TENSOR (f, j->op)
        if (f->axes[1] == TIME)
            narrow(&p, f, 1, first, count);
    p.first_token += first;
    p.tokens = count;
    return p;
}

lr_status new_buffer(const portion_runner *x, portion_buffers *b, const lr_tensor *like,
                     lr_tensor *made) {
    TRY(lr_tensor_alloc(x->context, like->dtype, like->rank, like->shape, made));
    b->of[b->count++] = *made;
    return LR_OK;
}

lr_tensor on_host(const lr_tensor *like, int32_t dtype, void *data) {
    lr_tensor host = view_dense(LR_MEMORY_HOST, dtype, like->rank, like->shape);
    host.data = data;
    return host;
}

lr_status shift_indices(const portion_runner *x, portion_buffers *b, const lr_tensor *like,
                        index_shift by, lr_tensor *view) {
    const int64_t count = lr_tensor_elements(like);
    int64_t *values = calloc((size_t)count + 1, sizeof *values);
    if (!values)
        return FAIL(LR_ERROR_MEMORY, "no memory for the indices of a portion");
    const lr_tensor host = on_host(like, LR_I64, values);
    lr_status status = view->dtype ? lr_tensor_copy(x->context, &host, view, x->call) : LR_OK;
    for (int64_t i = 0; i < count; i++) {
        const int64_t given = view->dtype ? values[i] : i % host.shape[host.rank - 1];
        values[i] = clamped(given, by.lowest + by.shift, by.highest + by.shift) - by.shift;
    }
    if (status == LR_OK)
        status = new_buffer(x, b, &host, view);
    if (status == LR_OK)
        status = lr_tensor_copy(x->context, view, &host, x->call);
    free(values);
    return status;
}
