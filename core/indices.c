#include "core/indices.h"
#include "core/element.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    int64_t slot;
    int64_t sequence;
} store;

typedef struct {
    int64_t sequences;
    int64_t *offsets; /* [sequences + 1] */
    int64_t *slots_in;
    int64_t *slots_out;
    store *stores;
} indices;

/* An absent tensor reads as 0, 1, 2, ... */
static lr_status read_back(lr_context *context, const lr_call *call, const lr_tensor *view,
                           int64_t count, int64_t *values) {
    if (!view->dtype) {
        for (int64_t i = 0; i < count; i++)
            values[i] = i;
        return LR_OK;
    }
    if (view->memory == LR_MEMORY_HOST) {
        for (int64_t i = 0; i < count; i++)
            values[i] = load_index(view_start(view), view->dtype, i * view->strides[0]);
        return LR_OK;
    }
    lr_tensor host;
    TRY(lr_tensor_wrap(values, LR_MEMORY_HOST, LR_I64, 1, &count, &host));
    return lr_tensor_copy(context, &host, view, call);
}

static lr_status check_offsets(const indices *x, int64_t time) {
    for (int64_t i = 0; i <= x->sequences; i++) {
        const int64_t low = i ? x->offsets[i - 1] : 0;
        if (x->offsets[i] < low || x->offsets[i] > time)
            return FAIL(LR_ERROR_INVALID,
                        "seq_offsets[%" PRId64 "] is %" PRId64 ", but must be from %" PRId64
                        "%s to %" PRId64 " (time)",
                        i, x->offsets[i], low, i ? " (the offset before it)" : "", time);
    }
    return LR_OK;
}

static lr_status check_slots(const indices *x, const field *f, const lr_tensor *pool) {
    const int64_t *slots = f->role & OUT ? x->slots_out : x->slots_in;
    for (int64_t i = 0; i < x->sequences; i++)
        if (slots[i] >= pool->shape[0])
            return FAIL(
                LR_ERROR_INVALID, "%s[%" PRId64 "] is %" PRId64 ", but %s has %" PRId64 " slots",
                f->role & OUT ? "slots_out" : "slots_in", i, slots[i], f->name, pool->shape[0]);
    return LR_OK;
}

static int by_slot(const void *a, const void *b) {
    const int64_t left = ((const store *)a)->slot;
    const int64_t right = ((const store *)b)->slot;
    return (left > right) - (left < right);
}

static lr_status check_conflicts(const indices *x, bool in_place) {
    size_t count = 0;
    for (int64_t i = 0; i < x->sequences; i++)
        if (x->slots_out[i] >= 0)
            x->stores[count++] = (store){x->slots_out[i], i};
    qsort(x->stores, count, sizeof(store), by_slot);
    for (size_t i = 1; i < count; i++) {
        const store *a = &x->stores[i - 1];
        const store *b = &x->stores[i];
        if (a->slot == b->slot)
            return FAIL(LR_ERROR_INVALID,
                        "slots_out[%" PRId64 "] and slots_out[%" PRId64 "] are both %" PRId64,
                        min64(a->sequence, b->sequence), max64(a->sequence, b->sequence), a->slot);
    }
    for (int64_t i = 0; in_place && i < x->sequences; i++) {
        const store key = {x->slots_in[i], i};
        const store *writer = bsearch(&key, x->stores, count, sizeof(store), by_slot);
        if (writer && writer->sequence != i)
            return FAIL(LR_ERROR_INVALID,
                        "slots_in[%" PRId64 "] is %" PRId64 ", which slots_out[%" PRId64
                        "] overwrites in place",
                        i, key.slot, writer->sequence);
    }
    return LR_OK;
}

static lr_status check_all(lr_context *context, const job *j, const lr_call *call,
                           const indices *x) {
    TRY(read_back(context, call, j->sequences.offsets, x->sequences + 1, x->offsets));
    TRY(read_back(context, call, j->sequences.slots_in, x->sequences, x->slots_in));
    TRY(read_back(context, call, j->sequences.slots_out, x->sequences, x->slots_out));
    if (j->sequences.offsets->dtype)
        TRY(check_offsets(x, j->size.of[TIME]));
    for (int i = 0; i < j->op->field_count; i++) {
        const field *f = &j->op->fields[i];
        if (!(f->role & POOL) || !job_tensor(j, i)->dtype)
            continue;
        TRY(check_slots(x, f, job_tensor(j, i)));
        if (f->role & OUT)
            TRY(check_conflicts(x, views_equal(job_tensor(j, i), job_tensor(j, i - 1))));
    }
    return LR_OK;
}

static bool is_checked(const lr_context *context, const job *j, const lr_call *call) {
    const sequence_fields *s = &j->sequences;
    const backend *b = context->backend;
    if (!s->offsets || !(s->offsets->dtype || s->slots_in->dtype || s->slots_out->dtype))
        return false;
    return b->memory == LR_MEMORY_HOST ||
           ((context->check_indices || call->flags & LR_CHECK_INDICES) &&
            !(b->capturing && b->capturing(j->device, j->queue)));
}

lr_status check_indices(lr_context *context, const job *j, const lr_call *call) {
    if (!is_checked(context, j, call))
        return LR_OK;
    const int64_t sequences = j->size.of[SEQUENCES];
    int64_t *values = calloc(3 * (size_t)sequences + 1, sizeof *values);
    store *stores = calloc((size_t)sequences + 1, sizeof *stores);
    lr_status status;
    if (values && stores) {
        const indices x = {sequences, values + 2 * sequences, values, values + sequences, stores};
        status = check_all(context, j, call, &x);
    } else {
        status = FAIL(LR_ERROR_MEMORY, "no memory to check %" PRId64 " sequences", sequences);
    }
    free(values);
    free(stores);
    return status;
}
