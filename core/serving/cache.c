/* The state cache: its pools, and the slots in them. */
#include "core/serving/cache.h"

#include "core/validate.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SLOTS = 1 << 30 };

lr_status cache_status(lr_status status) {
    return status == LR_OK ? LR_OK : FAIL(status, "cache: %s", lr_last_error());
}

lr_status cache_refuse_null(void) {
    return FAIL(LR_ERROR_INVALID, "the cache is null");
}

/* ---- Pools ---- */

lr_status cache_check_count(const char *name, int64_t value, int64_t lowest, int64_t highest) {
    if (value >= lowest && value <= highest)
        return LR_OK;
    return FAIL(LR_ERROR_INVALID, "%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64,
                name, value, lowest, highest);
}

static lr_status set_up(lr_cache *cache, const lr_cache_options *theirs) {
    lr_cache_options options;
    TRY(struct_read("options", theirs, &options, sizeof options,
                    SIZE_THROUGH(lr_cache_options, max_rows)));
    TRY(cache_check_count("options.slots", options.slots, 1, MAX_SLOTS));
    TRY(cache_check_count("options.max_rows", options.max_rows, 0, MAX_SLOTS));
    TRY(cache_check_count("options.max_snapshots", options.max_snapshots, 0, MAX_SNAPSHOTS));
    const char *tag = options.model_tag ? options.model_tag : "";
    if (strlen(tag) >= sizeof cache->model_tag)
        return FAIL(LR_ERROR_INVALID, "options.model_tag has %zu bytes, but may have only %zu",
                    strlen(tag), sizeof cache->model_tag - 1);
    memcpy(cache->model_tag, tag, strlen(tag));
    TRY(slots_create(&cache->table, options.slots));
    cache->max_rows = options.max_rows ? options.max_rows : options.slots;
    cache->batch.rows = -1;
    cache->max_snapshots = options.max_snapshots;
    const int64_t indices = cache_part(cache, INDEX_PARTS);
    cache->staged = calloc((size_t)indices, sizeof *cache->staged);
    cache->sorted_ids =
        calloc((size_t)(cache->max_rows * (1 + cache->max_snapshots)), sizeof *cache->sorted_ids);
    if (!cache->staged || !cache->sorted_ids)
        return FAIL(LR_ERROR_MEMORY, "no memory for %" PRId64 " rows", cache->max_rows);
    return lr_tensor_alloc(cache->context, LR_I64, 1, &indices, &cache->indices);
}

lr_status lr_cache_create(lr_context *context, const lr_cache_options *options, lr_cache **cache) {
    if (!context || !cache)
        return FAIL(LR_ERROR_INVALID, "cache: the context or the place for the cache is null");
    *cache = calloc(1, sizeof **cache);
    if (!*cache)
        return FAIL(LR_ERROR_MEMORY, "cache: no memory");
    (*cache)->context = context;
    (*cache)->next = context->caches;
    context->caches = *cache;
    const lr_status status = set_up(*cache, options);
    if (status != LR_OK) {
        lr_cache_destroy(*cache);
        *cache = NULL;
    }
    return cache_status(status);
}

static void drop_pools(lr_cache *cache, int32_t kept) {
    while (cache->pool_count > kept)
        lr_tensor_free(cache->context, &cache->pools[--cache->pool_count].tensor);
}

void lr_cache_destroy(lr_cache *cache) {
    if (!cache)
        return;
    lr_cache **link = &cache->context->caches;
    while (*link != cache)
        link = &(*link)->next;
    *link = cache->next;
    drop_pools(cache, 0);
    lr_tensor_free(cache->context, &cache->indices);
    free(cache->pools);
    slots_destroy(&cache->table);
    free(cache->staged);
    free(cache->sorted_ids);
    free(cache);
}

static lr_status add_pool(lr_cache *cache, const job *j, int index, int32_t dtype) {
    const field *f = &j->op->fields[index];
    if (f->type == LR_TYPE_F32 ? dtype != LR_F32 : !is_float(dtype))
        return FAIL(LR_ERROR_INVALID, "%s cannot be %s, but must be %s", f->name,
                    lr_dtype_size(dtype) ? lr_dtype_name(dtype) : "of an unknown type",
                    f->type == LR_TYPE_F32 ? "f32" : "f32, f16 or bf16");
    cache_pool *pools = realloc(cache->pools, ((size_t)cache->pool_count + 1) * sizeof *pools);
    if (!pools)
        return FAIL(LR_ERROR_MEMORY, "no memory for another pool");
    cache->pools = pools;
    cache_pool *pool = &pools[cache->pool_count];
    *pool = (cache_pool){j->op, cache->layers, output_view(j, LR_MEMORY_HOST, index)};
    pool->tensor.shape[0] = cache->table.count;
    TRY(lr_tensor_alloc(cache->context, dtype, pool->tensor.rank, pool->tensor.shape,
                        &pool->tensor));
    cache->pool_count++;
    return LR_OK;
}

static lr_status add_pools(lr_cache *cache, const lr_op *op, const void *args,
                           const int32_t *dtypes) {
    if (cache->table.live)
        return FAIL(LR_ERROR_INVALID,
                    "%" PRId64 " requests are live, but layers must be added first",
                    cache->table.live);
    job j = {.op = op};
    TRY(struct_read("args", args, &j.args, op->args_size, op->first_args_size));
    TRY(validate(cache->context, &j, true));
    if (!j.sequences.offsets)
        return FAIL(LR_ERROR_INVALID, "%s has no state", op->name);
    for (int i = 0; i < op->field_count; i++)
        if (op->fields[i].role & POOL && op->fields[i].role & OUT)
            TRY(add_pool(cache, &j, i, dtypes ? *dtypes++ : LR_F32));
    cache->layers++;
    return LR_OK;
}

lr_status lr_cache_add_layer(lr_cache *cache, const lr_op *op, const void *args,
                             const int32_t *dtypes) {
    if (!cache || !op)
        return FAIL(LR_ERROR_INVALID, "cache: the cache or the op is null");
    const int32_t before = cache->pool_count;
    const lr_status status = add_pools(cache, op, args, dtypes);
    if (status != LR_OK)
        drop_pools(cache, before);
    return cache_status(status);
}

/* [1, ...] */
static lr_tensor slot_view(const cache_pool *pool, int64_t slot) {
    lr_tensor view = pool->tensor;
    view.shape[0] = 1;
    view.offset = (uint64_t)(slot * view_bytes(&view));
    view_accept("pool", &view);
    return view;
}

/* ---- Slots ---- */

int32_t lr_cache_has(const lr_cache *cache, uint64_t id) {
    return cache && slots_find(&cache->table, id) != NO_SLOT;
}

lr_status cache_find(const lr_cache *cache, uint64_t id, int64_t *slot) {
    *slot = slots_find(&cache->table, id);
    return *slot == NO_SLOT ? FAIL(LR_ERROR_INVALID, "request %" PRIu64 " is unknown", id) : LR_OK;
}

lr_status cache_check_room(const lr_cache *cache, int64_t wanted) {
    if (cache->table.live + wanted <= cache->table.count)
        return LR_OK;
    return FAIL(LR_ERROR_FULL,
                "the pool is full: %" PRId64 " of its %" PRId64
                " slots are live, and this needs %" PRId64 " more",
                cache->table.live, cache->table.count, wanted);
}

lr_status cache_copy_slot(const lr_cache *cache, void *queue, int64_t to, int64_t from) {
    const lr_context *context = cache->context;
    for (int32_t i = 0; i < cache->pool_count; i++) {
        const lr_tensor target = slot_view(&cache->pools[i], to);
        const lr_tensor source =
            from == NO_SLOT ? (lr_tensor){0} : slot_view(&cache->pools[i], from);
        if (lr_tensor_elements(&target))
            TRY(context->backend->copy(context->device, queue, &target, &source));
    }
    return LR_OK;
}

lr_status cache_accept_call(const lr_cache *cache, const lr_call *theirs, lr_call *call) {
    const backend *b = cache->context->backend;
    TRY(accept_call(cache->context, theirs, call));
    if (b->capturing && b->capturing(cache->context->device, call->queue))
        return FAIL(LR_ERROR_INVALID,
                    "the stream is being captured, but requests change outside a graph");
    return report_index_fault(cache->context, call->queue, false);
}
