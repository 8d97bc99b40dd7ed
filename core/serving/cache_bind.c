/* Binding descriptors to the cache's batch, and refusing a call that does not fit it. */
#include "core/serving/cache.h"

#include <inttypes.h>

static lr_status require_batch(const lr_cache *cache) {
    return cache->batch.rows < 0 ? FAIL(LR_ERROR_INVALID, "no batch is prepared") : LR_OK;
}

static bool comes_from_batch(const field *f) {
    return f->purpose == LR_PURPOSE_SEQ_OFFSETS || f->purpose == LR_PURPOSE_SLOTS_IN ||
           f->purpose == LR_PURPOSE_SLOTS_OUT || f->axes[1] == SNAPSHOTS;
}

/* Returns what such a field gets from the batch, which may be absent. */
static lr_tensor index_view(const lr_cache *cache, int32_t purpose) {
    const cache_batch *batch = &cache->batch;
    const int64_t snapshots = cache->max_snapshots;
    if (purpose == LR_PURPOSE_SEQ_OFFSETS && batch->packed)
        return view_slab(&cache->indices, cache_part(cache, OFFSETS), batch->rows + 1);
    if (purpose == LR_PURPOSE_SLOTS_IN || purpose == LR_PURPOSE_SLOTS_OUT)
        return view_slab(&cache->indices, cache_part(cache, ROW_SLOTS), batch->rows);
    if (purpose == LR_PURPOSE_SNAPSHOT_SLOTS && batch->has_snapshots)
        return view_rows(cache->indices, cache_part(cache, SNAPSHOT_SLOTS), batch->rows, snapshots);
    if (purpose == LR_PURPOSE_SNAPSHOT_TOKENS && batch->has_counts)
        return view_rows(cache->indices, cache_part(cache, SNAPSHOT_COUNTS), batch->rows,
                         snapshots);
    return (lr_tensor){0};
}

static lr_status bind_layer(lr_cache *cache, int32_t layer, void *args) {
    if (layer < 0 || layer >= cache->layers)
        return FAIL(LR_ERROR_INVALID, "layer is %d, but there are %d layers", layer, cache->layers);
    TRY(require_batch(cache));
    const cache_pool *pool = cache->pools;
    while (pool->layer < layer)
        pool++;
    const lr_op *op = pool->op;
    any_args bound;
    uint64_t size;
    TRY(struct_read("args", args, &bound, op->args_size, op->first_args_size));
    memcpy(&size, args, sizeof size);

    EACH_TENSOR (f, op) {
        lr_tensor *view = tensor_in(&bound, f);
        if (f->purpose == LR_PURPOSE_STATE_IN)
            *view = pool->tensor;
        else if (f->purpose == LR_PURPOSE_STATE_OUT)
            *view = pool++->tensor;
        else if (comes_from_batch(f))
            *view = index_view(cache, f->purpose);
        if (view->dtype && f->offset + sizeof *view > size)
            return FAIL(LR_ERROR_INVALID,
                        "the batch needs %s, but args.size is %" PRIu64 ", which ends before it",
                        f->name, size);
    }
    memcpy((char *)args + sizeof size, (char *)&bound + sizeof size,
           (size_t)min64((int64_t)size, (int64_t)op->args_size) - sizeof size);
    cache->most_bound_rows = max64(cache->most_bound_rows, cache->batch.rows);
    cache->has_bound_offsets |= cache->batch.packed;
    cache->has_bound_snapshots |= cache->batch.has_snapshots;
    return LR_OK;
}

/* No request changes, but the cache notes how far later batches have to pad. */
lr_status lr_cache_bind(const lr_cache *cache, int32_t layer, void *args) {
    return cache ? cache_status(bind_layer((lr_cache *)cache, layer, args)) : cache_refuse_null();
}

static lr_status check_member(const lr_cache *cache, const lr_tensor *view, const char *name,
                              bool in_batch) {
    const bool bound = view->dtype && view->data == cache->indices.data;
    if (!cache->batch.count || bound == in_batch)
        return LR_OK;
    return FAIL(LR_ERROR_INVALID,
                "the descriptor was bound %s %s, but the prepared batch has %s; bind it again",
                bound ? "with" : "without", name, bound ? "none" : "them");
}

static lr_status check_fit(const lr_cache *cache, const job *j) {
    const cache_batch *batch = &cache->batch;
    const sequence_fields *s = &j->sequences;
    TRY(require_batch(cache));
    if (j->size.of[SEQUENCES] < batch->count)
        return FAIL(LR_ERROR_INVALID,
                    "the descriptor was bound for %" PRId64
                    " rows, but the prepared batch has %" PRId64 " requests; bind it again",
                    j->size.of[SEQUENCES], batch->count);
    TRY(check_member(cache, s->offsets, "lengths", batch->packed));
    TRY(check_member(cache, s->snapshot_slots, "snapshot_ids", batch->has_snapshots));
    TRY(check_member(cache, s->snapshot_tokens, "snapshot_tokens", batch->has_counts));
    if (j->size.of[TIME] < batch->tokens)
        return FAIL(LR_ERROR_INVALID,
                    "time is %" PRId64 ", but the prepared batch has %" PRId64 " tokens",
                    j->size.of[TIME], batch->tokens);
    if (j->size.of[TIME] < batch->fewest_time)
        return FAIL(LR_ERROR_INVALID,
                    "time is %" PRId64 ", but the prepared batch has a snapshot after %" PRId64
                    " tokens",
                    j->size.of[TIME], batch->fewest_time);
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
