/* The state cache: its pools, which request has which slot, and batches. */
#include "core/cache.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SLOTS = 1 << 30 };

lr_status cache_status(lr_status status) {
    return status == LR_OK ? LR_OK : FAIL(status, "cache: %s", lr_last_error());
}

static lr_status refuse_null(void) {
    return FAIL(LR_ERROR_INVALID, "the cache is null");
}

/* ---- Pools ---- */

static lr_status check_count(const char *name, int64_t value, int64_t lowest, int64_t highest) {
    if (value >= lowest && value <= highest)
        return LR_OK;
    return FAIL(LR_ERROR_INVALID, "%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64,
                name, value, lowest, highest);
}

static lr_status set_up(lr_cache *cache, const lr_cache_options *theirs) {
    lr_cache_options options;
    TRY(struct_read("options", theirs, &options, sizeof options,
                    SIZE_THROUGH(lr_cache_options, max_rows)));
    TRY(check_count("options.slots", options.slots, 1, MAX_SLOTS));
    TRY(check_count("options.max_rows", options.max_rows, 0, MAX_SLOTS));
    cache->slots = options.slots;
    cache->max_rows = options.max_rows ? options.max_rows : options.slots;
    cache->rows = -1;
    const int64_t indices = 2 * cache->max_rows + 1;
    cache->entries = calloc((size_t)cache->slots, sizeof *cache->entries);
    cache->staged = calloc((size_t)indices, sizeof *cache->staged);
    cache->sorted_ids = calloc((size_t)cache->max_rows, sizeof *cache->sorted_ids);
    if (!cache->entries || !cache->staged || !cache->sorted_ids)
        return FAIL(LR_ERROR_MEMORY, "no memory for %" PRId64 " slots", cache->slots);
    for (int64_t slot = 0; slot < cache->slots; slot++)
        cache->entries[slot].slot = slot;
    return lr_tensor_alloc(cache->context, LR_I64, 1, &indices, &cache->indices);
}

lr_status lr_cache_create(lr_context *context, const lr_cache_options *options, lr_cache **cache) {
    if (!context || !cache)
        return FAIL(LR_ERROR_INVALID, "cache: the context or the place for the cache is null");
    *cache = calloc(1, sizeof **cache);
    if (!*cache)
        return FAIL(LR_ERROR_MEMORY, "cache: no memory");
    (*cache)->context = context;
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
    drop_pools(cache, 0);
    lr_tensor_free(cache->context, &cache->indices);
    free(cache->pools);
    free(cache->entries);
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
    pool->tensor.shape[0] = cache->slots;
    TRY(lr_tensor_alloc(cache->context, dtype, pool->tensor.rank, pool->tensor.shape,
                        &pool->tensor));
    cache->pool_count++;
    return LR_OK;
}

static lr_status add_pools(lr_cache *cache, const lr_op *op, const void *args,
                           const int32_t *dtypes) {
    if (cache->live)
        return FAIL(LR_ERROR_INVALID,
                    "%" PRId64 " requests are live, but layers must be added first", cache->live);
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

lr_status lr_cache_describe(const lr_cache *cache, lr_cache_info *info) {
    if (!cache)
        return refuse_null();
    const lr_cache_info ours = {.slots = cache->slots,
                                .live = cache->live,
                                .layers = cache->layers,
                                .state_bytes = (uint64_t)cache_export_bytes(cache)};
    return cache_status(
        struct_write("info", info, &ours, sizeof ours, SIZE_THROUGH(lr_cache_info, state_bytes)));
}

/* ---- Requests ---- */

/* Where a request's entry is, or would go. */
static int64_t place_of(const lr_cache *cache, uint64_t id) {
    int64_t low = 0;
    for (int64_t high = cache->live; low < high;) {
        const int64_t middle = (low + high) / 2;
        if (cache->entries[middle].id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int32_t lr_cache_has(const lr_cache *cache, uint64_t id) {
    const int64_t place = cache ? place_of(cache, id) : 0;
    return cache && place < cache->live && cache->entries[place].id == id;
}

lr_status cache_find(const lr_cache *cache, uint64_t id, int64_t *slot) {
    if (!lr_cache_has(cache, id))
        return FAIL(LR_ERROR_INVALID, "request %" PRIu64 " is unknown", id);
    *slot = cache->entries[place_of(cache, id)].slot;
    return LR_OK;
}

static lr_status check_room(const lr_cache *cache, int64_t wanted) {
    if (cache->live + wanted <= cache->slots)
        return LR_OK;
    return FAIL(LR_ERROR_FULL,
                "the pool is full: %" PRId64 " of its %" PRId64
                " slots are live, and this needs %" PRId64 " more",
                cache->live, cache->slots, wanted);
}

lr_status cache_offer(const lr_cache *cache, uint64_t id, int64_t *slot) {
    if (lr_cache_has(cache, id))
        return FAIL(LR_ERROR_INVALID, "request %" PRIu64 " is live already", id);
    TRY(check_room(cache, 1));
    *slot = cache->entries[cache->live].slot;
    return LR_OK;
}

void cache_admit(lr_cache *cache, uint64_t id) {
    const cache_entry entry = {id, cache->entries[cache->live].slot};
    const int64_t place = place_of(cache, id);
    cache_entry *at = &cache->entries[place];
    memmove(at + 1, at, (size_t)(cache->live++ - place) * sizeof *at);
    *at = entry;
    /* A batch whose request was released would now write this one's state. */
    for (int64_t row = 0; row < cache->rows; row++)
        if (cache->staged[cache->max_rows + 1 + row] == entry.slot)
            cache->rows = -1;
}

lr_status lr_cache_release(lr_cache *cache, uint64_t id) {
    int64_t slot;
    if (!cache)
        return refuse_null();
    TRY(cache_status(cache_find(cache, id, &slot)));
    const int64_t place = place_of(cache, id);
    cache_entry *at = &cache->entries[place];
    memmove(at, at + 1, (size_t)(--cache->live - place) * sizeof *at);
    cache->entries[cache->live].slot = slot;
    return LR_OK;
}

/* In every pool. A negative `from` gives the empty state. */
static lr_status copy_slot(const lr_cache *cache, void *queue, int64_t to, int64_t from) {
    const lr_context *context = cache->context;
    for (int32_t i = 0; i < cache->pool_count; i++) {
        const lr_tensor target = slot_view(&cache->pools[i], to);
        const lr_tensor source = from < 0 ? (lr_tensor){0} : slot_view(&cache->pools[i], from);
        if (lr_tensor_elements(&target))
            TRY(context->backend->copy(context->device, queue, &target, &source));
    }
    return LR_OK;
}

/* Who has which slot changes now, and not when a graph replays. */
static lr_status accept_queue_now(const lr_cache *cache, const lr_call *theirs, lr_call *call) {
    const backend *b = cache->context->backend;
    TRY(accept_call(cache->context, theirs, call));
    if (b->capturing && b->capturing(cache->context->device, call->queue))
        return FAIL(LR_ERROR_INVALID,
                    "the stream is being captured, but requests change outside a graph");
    return LR_OK;
}

static lr_status fork_request(lr_cache *cache, uint64_t from, uint64_t to,
                              const lr_call *their_call) {
    lr_call call;
    int64_t source;
    int64_t target;
    TRY(accept_queue_now(cache, their_call, &call));
    TRY(cache_find(cache, from, &source));
    TRY(cache_offer(cache, to, &target));
    TRY(copy_slot(cache, call.queue, target, source));
    cache_admit(cache, to);
    return LR_OK;
}

lr_status lr_cache_fork(lr_cache *cache, uint64_t from, uint64_t to, const lr_call *call) {
    return cache ? cache_status(fork_request(cache, from, to, call)) : refuse_null();
}

/* ---- Batches ---- */

static int ascending(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static lr_status check_batch(const lr_cache *cache, lr_batch *batch) {
    TRY(check_count("batch.count", batch->count, 0, cache->max_rows));
    batch->rows = batch->rows ? batch->rows : batch->count;
    TRY(check_count("batch.rows", batch->rows, batch->count, cache->max_rows));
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
    return check_room(cache, newcomers);
}

/* A newcomer's slot is cleared, where it could have been given a negative slots_in: that would
 * leave it another's state if its first batch never ran. Every row past the requests is padding,
 * however many a descriptor was bound with. */
static lr_status write_indices(const lr_cache *cache, const lr_batch *batch,
                               const lr_call *their_call, void *queue) {
    int64_t *offsets = cache->staged;
    int64_t *slots = offsets + cache->max_rows + 1;
    const cache_entry *vacant = cache->entries + cache->live;
    for (int64_t i = 0; i < cache->max_rows; i++) {
        const bool is_request = i < batch->count;
        offsets[i + 1] = offsets[i] + (is_request && batch->lengths ? batch->lengths[i] : 0);
        slots[i] = -1;
        if (is_request && lr_cache_has(cache, batch->ids[i])) {
            TRY(cache_find(cache, batch->ids[i], &slots[i]));
        } else if (is_request) {
            slots[i] = vacant++->slot;
            TRY(copy_slot(cache, queue, slots[i], -1));
        }
    }
    lr_tensor host = cache->indices;
    host.memory = LR_MEMORY_HOST;
    host.data = cache->staged;
    return lr_tensor_copy(cache->context, &cache->indices, &host, their_call);
}

static lr_status prepare_batch(lr_cache *cache, const lr_batch *theirs, const lr_call *their_call) {
    lr_call call;
    lr_batch batch;
    TRY(accept_queue_now(cache, their_call, &call));
    TRY(struct_read("batch", theirs, &batch, sizeof batch, SIZE_THROUGH(lr_batch, rows)));
    TRY(check_batch(cache, &batch));
    TRY(write_indices(cache, &batch, their_call, call.queue));
    cache->rows = -1;
    for (int64_t i = 0; i < batch.count; i++)
        if (!lr_cache_has(cache, batch.ids[i]))
            cache_admit(cache, batch.ids[i]);
    cache->rows = batch.rows;
    cache->packed = batch.lengths != NULL;
    return LR_OK;
}

lr_status lr_cache_prepare(lr_cache *cache, const lr_batch *batch, const lr_call *call) {
    return cache ? cache_status(prepare_batch(cache, batch, call)) : refuse_null();
}

static lr_status bind_layer(const lr_cache *cache, int32_t layer, char *args) {
    if (layer < 0 || layer >= cache->layers)
        return FAIL(LR_ERROR_INVALID, "layer is %d, but there are %d layers", layer, cache->layers);
    if (cache->rows < 0)
        return FAIL(LR_ERROR_INVALID,
                    "no batch is prepared, or a slot of the last has a new owner");
    const cache_pool *pool = cache->pools;
    while (pool->layer < layer)
        pool++;
    const lr_op *op = pool->op;
    any_args checked;
    TRY(struct_read("args", args, &checked, op->args_size, op->first_args_size));

    const lr_tensor offsets =
        cache->packed ? view_slab(&cache->indices, 0, cache->rows + 1) : (lr_tensor){0};
    const lr_tensor slots = view_slab(&cache->indices, cache->max_rows + 1, cache->rows);
    for (const field *f = op->fields; f < op->fields + op->field_count; f++) {
        lr_tensor *view = (lr_tensor *)(args + f->offset);
        if (f->role & POOL)
            *view = (f->role & OUT ? pool++ : pool)->tensor;
        else if (f->type == LR_TYPE_INDEX)
            *view = f->axes[0] == BOUNDARIES ? offsets : slots;
    }
    return LR_OK;
}

lr_status lr_cache_bind(const lr_cache *cache, int32_t layer, void *args) {
    return cache ? cache_status(bind_layer(cache, layer, args)) : refuse_null();
}
