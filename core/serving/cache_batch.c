/* The cache's batch: writing its indices to the device, binding descriptors to them, and refusing
 * a call that does not fit them. */
#include "core/serving/cache.h"

#include <inttypes.h>
#include <stdlib.h>

static int64_t first_slot(const lr_cache *cache) {
    return cache->max_rows + 1;
}

/* Enqueues a part of the indices as the host has them. */
static lr_status upload(const lr_cache *cache, void *queue, int64_t first, int64_t count) {
    const lr_context *context = cache->context;
    const lr_tensor to = view_slab(&cache->indices, first, count);
    lr_tensor from = to;
    from.memory = LR_MEMORY_HOST;
    from.data = cache->staged;
    if (!count)
        return LR_OK;
    return (context->backend->upload ? context->backend->upload
                                     : context->backend->copy)(context->device, queue, &to, &from);
}

lr_status cache_detach_slot(lr_cache *cache, void *queue, int64_t slot) {
    const int64_t row = cache->table.entries[slot].row;
    int64_t *listed = &cache->staged[first_slot(cache) + row];
    if (row >= cache->batch.count || *listed != slot)
        return LR_OK;
    *listed = NO_SLOT;
    const lr_status status = upload(cache, queue, first_slot(cache) + row, 1);
    if (status != LR_OK)
        *listed = slot;
    return status;
}

/* ---- Preparing ---- */

static int ascending(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static lr_status check_batch(const lr_cache *cache, lr_batch *batch) {
    TRY(cache_check_count("batch.count", batch->count, 0, cache->max_rows));
    batch->rows = batch->rows ? batch->rows : batch->count;
    TRY(cache_check_count("batch.rows", batch->rows, batch->count, cache->max_rows));
    if (batch->count && !batch->ids)
        return FAIL(LR_ERROR_INVALID, "batch.ids is null");
    int64_t newcomers = 0;
    int64_t tokens = 0;
    for (int64_t i = 0; i < batch->count; i++) {
        const int64_t length = batch->lengths ? batch->lengths[i] : 0;
        if (length < 0 || length >= MAX_BYTES - tokens)
            return FAIL(LR_ERROR_INVALID, "batch.lengths[%" PRId64 "] is %" PRId64 ", which is %s",
                        i, length, length < 0 ? "negative" : "too many tokens");
        tokens += length;
        newcomers += !lr_cache_has(cache, batch->ids[i]);
        cache->sorted_ids[i] = batch->ids[i];
    }
    qsort(cache->sorted_ids, (size_t)batch->count, sizeof *cache->sorted_ids, ascending);
    for (int64_t i = 1; i < batch->count; i++)
        if (cache->sorted_ids[i] == cache->sorted_ids[i - 1])
            return FAIL(LR_ERROR_INVALID, "request %" PRIu64 " is in the batch twice",
                        cache->sorted_ids[i]);
    return cache_check_room(cache, newcomers);
}

/* A newcomer's slot is cleared, where it could have been given a negative slots_in: that would
 * leave it another's state if its first batch never ran. Rows past the requests are padding, as far
 * as any descriptor has been bound. */
static lr_status write_indices(lr_cache *cache, const lr_batch *batch, void *queue) {
    const int64_t rows = max64(batch->rows, cache->most_bound_rows);
    int64_t *offsets = cache->staged;
    int64_t *slots = offsets + first_slot(cache);
    int32_t vacant = cache->table.first_free;
    for (int64_t i = 0; i < rows; i++) {
        const bool is_request = i < batch->count;
        offsets[i + 1] = offsets[i] + (is_request && batch->lengths ? batch->lengths[i] : 0);
        slots[i] = is_request ? slots_find(&cache->table, batch->ids[i]) : NO_SLOT;
        if (is_request && slots[i] == NO_SLOT) {
            slots[i] = vacant;
            vacant = cache->table.entries[vacant].next;
            TRY(cache_copy_slot(cache, queue, slots[i], NO_SLOT));
        }
        if (is_request)
            cache->table.entries[slots[i]].row = (int32_t)i;
    }
    if (batch->lengths || cache->has_bound_offsets)
        TRY(upload(cache, queue, 0, rows + 1));
    return upload(cache, queue, first_slot(cache), rows);
}

static lr_status prepare_batch(lr_cache *cache, const lr_batch *theirs, const lr_call *their_call) {
    lr_call call;
    lr_batch batch;
    TRY(cache_accept_call(cache, their_call, &call));
    TRY(struct_read("batch", theirs, &batch, sizeof batch, SIZE_THROUGH(lr_batch, rows)));
    TRY(check_batch(cache, &batch));
    cache->batch = (cache_batch){.rows = -1}; /* as it stays if the device fails */
    TRY(write_indices(cache, &batch, call.queue));
    for (int64_t i = 0; i < batch.count; i++)
        if (!lr_cache_has(cache, batch.ids[i]))
            slots_admit(&cache->table, batch.ids[i]);
    cache->batch =
        (cache_batch){batch.rows, batch.count, cache->staged[batch.count], batch.lengths != NULL};
    return LR_OK;
}

lr_status lr_cache_prepare(lr_cache *cache, const lr_batch *batch, const lr_call *call) {
    return cache ? cache_status(prepare_batch(cache, batch, call)) : cache_refuse_null();
}

/* ---- Descriptors ---- */

static lr_status require_batch(const lr_cache *cache) {
    return cache->batch.rows < 0 ? FAIL(LR_ERROR_INVALID, "no batch is prepared") : LR_OK;
}

static lr_status bind_layer(lr_cache *cache, int32_t layer, char *args) {
    if (layer < 0 || layer >= cache->layers)
        return FAIL(LR_ERROR_INVALID, "layer is %d, but there are %d layers", layer, cache->layers);
    TRY(require_batch(cache));
    const cache_pool *pool = cache->pools;
    while (pool->layer < layer)
        pool++;
    const lr_op *op = pool->op;
    any_args checked;
    TRY(struct_read("args", args, &checked, op->args_size, op->first_args_size));

    const cache_batch *batch = &cache->batch;
    const lr_tensor offsets =
        batch->packed ? view_slab(&cache->indices, 0, batch->rows + 1) : (lr_tensor){0};
    const lr_tensor slots = view_slab(&cache->indices, first_slot(cache), batch->rows);
    for (const field *f = op->fields; f < op->fields + op->field_count; f++) {
        lr_tensor *view = (lr_tensor *)(args + f->offset);
        if (f->purpose == LR_PURPOSE_STATE_IN)
            *view = pool->tensor;
        else if (f->purpose == LR_PURPOSE_STATE_OUT)
            *view = pool++->tensor;
        else if (f->purpose == LR_PURPOSE_SEQ_OFFSETS)
            *view = offsets;
        else if (f->purpose == LR_PURPOSE_SLOTS_IN || f->purpose == LR_PURPOSE_SLOTS_OUT)
            *view = slots;
    }
    cache->most_bound_rows = max64(cache->most_bound_rows, batch->rows);
    cache->has_bound_offsets |= batch->packed;
    return LR_OK;
}

/* No request changes, but the cache notes how far later batches have to pad. */
lr_status lr_cache_bind(const lr_cache *cache, int32_t layer, void *args) {
    return cache ? cache_status(bind_layer((lr_cache *)cache, layer, args)) : cache_refuse_null();
}

static lr_status check_fit(const lr_cache *cache, const job *j) {
    const cache_batch *batch = &cache->batch;
    const lr_tensor *offsets = j->sequences.offsets;
    const bool packed = offsets->dtype && offsets->data == cache->indices.data;
    TRY(require_batch(cache));
    if (j->size.of[SEQUENCES] < batch->count)
        return FAIL(LR_ERROR_INVALID,
                    "the descriptor was bound for %" PRId64
                    " rows, but the prepared batch has %" PRId64 " requests; bind it again",
                    j->size.of[SEQUENCES], batch->count);
    if (batch->count && packed != batch->packed)
        return FAIL(LR_ERROR_INVALID,
                    "the descriptor was bound %s lengths, but the prepared batch has %s; bind it "
                    "again",
                    packed ? "with" : "without", packed ? "none" : "them");
    if (j->size.of[TIME] < batch->tokens)
        return FAIL(LR_ERROR_INVALID,
                    "time is %" PRId64 ", but the prepared batch has %" PRId64 " tokens",
                    j->size.of[TIME], batch->tokens);
    return LR_OK;
}

/* A call that is being captured will run with later batches, so this one does not matter to it. */
lr_status check_cached_batch(const lr_context *context, const job *j) {
    const lr_tensor *slots = j->sequences.slots_in;
    const lr_cache *cache = slots && slots->dtype ? context->caches : NULL;
    while (cache && cache->indices.data != slots->data)
        cache = cache->next;
    const backend *b = context->backend;
    if (!cache || check_fit(cache, j) == LR_OK ||
        (b->capturing && b->capturing(j->device, j->queue)))
        return LR_OK;
    return cache_status(check_fit(cache, j));
}
