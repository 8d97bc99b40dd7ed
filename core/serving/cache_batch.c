/* The cache's batch: checking it, giving its new requests slots, and writing its indices to the
 * device. */
#include "core/serving/cache.h"

#include <inttypes.h>
#include <stdlib.h>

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
    const int64_t place = cache->table.entries[slot].place;
    if (!place || cache->staged[place] != slot)
        return LR_OK;
    cache->staged[place] = NO_SLOT;
    const lr_status status = upload(cache, queue, place, 1);
    if (status != LR_OK)
        cache->staged[place] = slot;
    return status;
}

/* Returns the count of a row's snapshot i, or 0 if it names none. */
static int64_t snapshot_count(const lr_cache *cache, const lr_batch *batch, int64_t row,
                              int64_t i) {
    if (row >= batch->count || !batch->snapshot_ids)
        return 0;
    if (batch->snapshot_tokens)
        return batch->snapshot_tokens[row * cache->max_snapshots + i];
    return !batch->lengths || i < batch->lengths[row] ? i + 1 : 0;
}

/* ---- Checking ---- */

static int ascending(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static lr_status check_lengths(const lr_batch *batch, cache_batch *checked) {
    for (int64_t i = 0; batch->lengths && i < batch->count; i++) {
        const int64_t length = batch->lengths[i];
        if (length < 0 || length >= MAX_BYTES - checked->tokens)
            return FAIL(LR_ERROR_INVALID, "batch.lengths[%" PRId64 "] is %" PRId64 ", which is %s",
                        i, length, length < 0 ? "negative" : "too many tokens");
        checked->tokens += length;
    }
    return LR_OK;
}

/* An op would skip a bad count, and leave its request with a state that is not the snapshot. */
static lr_status check_counts(const lr_cache *cache, const lr_batch *batch, int64_t row,
                              cache_batch *checked) {
    const int64_t length = batch->lengths ? batch->lengths[row] : MAX_BYTES;
    for (int64_t i = 0, before = 0; i < cache->max_snapshots; i++) {
        const int64_t count = snapshot_count(cache, batch, row, i);
        if (count && (count <= before || count > length))
            return FAIL(LR_ERROR_INVALID,
                        "batch.snapshot_tokens[%" PRId64 ", %" PRId64 "] is %" PRId64
                        ", but must be 0 or %s %" PRId64,
                        row, i, count, count > length ? "at most the length," : "above",
                        count > length ? length : before);
        before = max64(before, count);
        checked->fewest_time = max64(checked->fewest_time, count);
    }
    return LR_OK;
}

static lr_status check_ids(const lr_cache *cache, const lr_batch *batch) {
    uint64_t *ids = cache->sorted_ids;
    int64_t count = 0;
    for (int64_t row = 0; row < batch->count; row++) {
        ids[count++] = batch->ids[row];
        for (int64_t i = 0; i < cache->max_snapshots; i++)
            if (snapshot_count(cache, batch, row, i))
                ids[count++] = batch->snapshot_ids[row * cache->max_snapshots + i];
    }
    qsort(ids, (size_t)count, sizeof *ids, ascending);
    int64_t newcomers = 0;
    for (int64_t i = 0; i < count; i++) {
        if (i && ids[i] == ids[i - 1])
            return FAIL(LR_ERROR_INVALID, "request %" PRIu64 " is in the batch twice", ids[i]);
        newcomers += !lr_cache_has(cache, ids[i]);
    }
    return cache_check_room(cache, newcomers);
}

static lr_status check_batch(const lr_cache *cache, const lr_batch *batch, cache_batch *checked) {
    *checked = (cache_batch){.rows = batch->rows ? batch->rows : batch->count,
                             .count = batch->count,
                             .packed = batch->lengths,
                             .has_snapshots = batch->snapshot_ids,
                             .has_counts = batch->snapshot_tokens};
    TRY(cache_check_count("batch.count", batch->count, 0, cache->max_rows));
    TRY(cache_check_count("batch.rows", checked->rows, batch->count, cache->max_rows));
    if (batch->count && !batch->ids)
        return FAIL(LR_ERROR_INVALID, "batch.ids is null");
    if (batch->snapshot_tokens && !batch->snapshot_ids)
        return FAIL(LR_ERROR_INVALID, "batch.snapshot_tokens is set, but snapshot_ids is null");
    if (batch->snapshot_ids && !cache->max_snapshots)
        return FAIL(LR_ERROR_INVALID,
                    "batch.snapshot_ids is set, but the cache's options.max_snapshots is 0");
    TRY(check_lengths(batch, checked));
    for (int64_t row = 0; row < batch->count; row++)
        TRY(check_counts(cache, batch, row, checked));
    return check_ids(cache, batch);
}

/* ---- Preparing ---- */

/* Lists a request's slot at a place among the indices. A newcomer gets the slot that slots_admit
 * will give it, which is `vacant`. That slot is cleared, where it could have been given a negative
 * slots_in: that would leave it another's state if its first batch never ran. */
static lr_status list_request(lr_cache *cache, void *queue, uint64_t id, int64_t place,
                              int32_t *vacant) {
    int32_t slot = slots_find(&cache->table, id);
    if (slot == NO_SLOT) {
        slot = *vacant;
        *vacant = cache->table.entries[slot].next;
        TRY(cache_copy_slot(cache, queue, slot, NO_SLOT));
    }
    cache->staged[place] = slot;
    cache->table.entries[slot].place = place;
    return LR_OK;
}

static lr_status stage_row(lr_cache *cache, const lr_batch *batch, void *queue, int64_t row,
                           int32_t *vacant) {
    const bool is_request = row < batch->count;
    int64_t *staged = cache->staged;
    staged[row + 1] = staged[row] + (is_request && batch->lengths ? batch->lengths[row] : 0);
    staged[cache_part(cache, ROW_SLOTS) + row] = NO_SLOT;
    if (is_request)
        TRY(list_request(cache, queue, batch->ids[row], cache_part(cache, ROW_SLOTS) + row,
                         vacant));
    for (int64_t i = 0, at = row * cache->max_snapshots; i < cache->max_snapshots; i++, at++) {
        const int64_t count = snapshot_count(cache, batch, row, i);
        const int64_t place = cache_part(cache, SNAPSHOT_SLOTS) + at;
        staged[cache_part(cache, SNAPSHOT_COUNTS) + at] = count;
        staged[place] = NO_SLOT;
        if (count)
            TRY(list_request(cache, queue, batch->snapshot_ids[at], place, vacant));
    }
    return LR_OK;
}

/* Rows past the requests are padding, as far as any descriptor has been bound. */
static lr_status write_indices(lr_cache *cache, const lr_batch *batch, int64_t rows, void *queue) {
    rows = max64(rows, cache->most_bound_rows);
    const int64_t snapshots =
        batch->snapshot_ids || cache->has_bound_snapshots ? rows * cache->max_snapshots : 0;
    int32_t vacant = cache->table.first_free;
    for (int64_t row = 0; row < rows; row++)
        TRY(stage_row(cache, batch, queue, row, &vacant));
    if (batch->lengths || cache->has_bound_offsets)
        TRY(upload(cache, queue, cache_part(cache, OFFSETS), rows + 1));
    TRY(upload(cache, queue, cache_part(cache, SNAPSHOT_SLOTS), snapshots));
    TRY(upload(cache, queue, cache_part(cache, SNAPSHOT_COUNTS), snapshots));
    return upload(cache, queue, cache_part(cache, ROW_SLOTS), rows);
}

static void admit(lr_cache *cache, uint64_t id) {
    if (!lr_cache_has(cache, id))
        slots_admit(&cache->table, id);
}

static lr_status prepare_batch(lr_cache *cache, const lr_batch *theirs, const lr_call *their_call) {
    lr_call call;
    lr_batch batch;
    cache_batch checked;
    TRY(cache_accept_call(cache, their_call, &call));
    TRY(struct_read("batch", theirs, &batch, sizeof batch, SIZE_THROUGH(lr_batch, rows)));
    TRY(check_batch(cache, &batch, &checked));
    cache->batch = (cache_batch){.rows = -1}; /* as it stays if the device fails */
    TRY(write_indices(cache, &batch, checked.rows, call.queue));
    for (int64_t row = 0; row < batch.count; row++) {
        admit(cache, batch.ids[row]);
        for (int64_t i = 0; i < cache->max_snapshots; i++)
            if (snapshot_count(cache, &batch, row, i))
                admit(cache, batch.snapshot_ids[row * cache->max_snapshots + i]);
    }
    cache->batch = checked;
    return LR_OK;
}

lr_status lr_cache_prepare(lr_cache *cache, const lr_batch *batch, const lr_call *call) {
    return cache ? cache_status(prepare_batch(cache, batch, call)) : cache_refuse_null();
}
