/* A request's state as bytes. docs/serving.md has the format: a header, a description of each pool,
 * and then each pool's slot. Every later release must import every version that has been written.
 */
#include "core/serving/cache.h"

#include <inttypes.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format is little-endian");

enum { FORMAT_VERSION = 2 };

static const char MAGIC[8] = "LRSTATE";

typedef struct {
    char magic[sizeof MAGIC];
    uint32_t version;
    uint32_t pools;
    /* From version 2 on: */
    uint64_t checksum; /* of every byte after it */
    char model_tag[MODEL_TAG_BYTES];
} header;

enum { FIRST_CHECKED = offsetof(header, model_tag) };

typedef struct {
    char op[24];
    uint32_t layer;
    uint32_t dtype;
    int64_t shape[LR_MAX_RANK - 1]; /* of a slot; -1 past its rank */
} description;

_Static_assert(sizeof(header) == 152 && sizeof(description) == 72, "the format has no padding");

static size_t header_bytes(uint32_t version) {
    return version == 1 ? offsetof(header, checksum) : sizeof(header);
}

static description describe(const cache_pool *pool) {
    description d = {.layer = (uint32_t)pool->layer, .dtype = (uint32_t)pool->tensor.dtype};
    append_text(d.op, sizeof d.op, "%s", pool->op->name);
    for (int axis = 1; axis < LR_MAX_RANK; axis++)
        d.shape[axis - 1] = axis < pool->tensor.rank ? pool->tensor.shape[axis] : -1;
    return d;
}

/* Where description `index` is; after the last, the data. */
static size_t description_at(uint32_t version, int32_t index) {
    return header_bytes(version) + (size_t)index * sizeof(description);
}

static int64_t slot_bytes(const cache_pool *pool) {
    return view_bytes(&pool->tensor) / pool->tensor.shape[0];
}

static uint64_t state_bytes(const lr_cache *cache, uint32_t version) {
    uint64_t bytes = description_at(version, cache->pool_count);
    for (int32_t i = 0; i < cache->pool_count; i++)
        bytes += (uint64_t)slot_bytes(&cache->pools[i]);
    return bytes;
}

static int64_t cache_export_bytes(const lr_cache *cache) {
    return (int64_t)state_bytes(cache, FORMAT_VERSION);
}

lr_status lr_cache_describe(const lr_cache *cache, lr_cache_info *info) {
    if (!cache)
        return cache_refuse_null();
    const lr_cache_info ours = {.slots = cache->table.count,
                                .live = cache->table.live,
                                .layers = cache->layers,
                                .state_bytes = (uint64_t)cache_export_bytes(cache)};
    return cache_status(
        struct_write("info", info, &ours, sizeof ours, SIZE_THROUGH(lr_cache_info, state_bytes)));
}

/* Moves a slot as bytes, so that they need no alignment and keep every bit. */
static lr_status move_slot(const lr_cache *cache, int64_t slot, void *bytes, uint32_t version,
                           bool exports, const lr_call *call) {
    uint64_t offset = description_at(version, cache->pool_count);
    for (const cache_pool *pool = cache->pools; pool < cache->pools + cache->pool_count; pool++) {
        const int64_t length = slot_bytes(pool);
        lr_tensor ours = view_dense(pool->tensor.memory, LR_BYTE, 1, &length);
        lr_tensor theirs = view_dense(LR_MEMORY_HOST, LR_BYTE, 1, &length);
        ours.data = pool->tensor.data;
        ours.offset = (uint64_t)(slot * length);
        theirs.data = bytes;
        theirs.offset = offset;
        TRY(lr_tensor_copy(cache->context, exports ? &theirs : &ours, exports ? &ours : &theirs,
                           call));
        offset += (uint64_t)length;
    }
    return LR_OK;
}

static lr_status export_state(const lr_cache *cache, uint64_t id, char *bytes, uint64_t capacity,
                              const lr_call *call) {
    int64_t slot;
    if (!cache || !bytes)
        return FAIL(LR_ERROR_INVALID, "the cache or the bytes are null");
    TRY(cache_find(cache, id, &slot));
    if (capacity < (uint64_t)cache_export_bytes(cache))
        return FAIL(LR_ERROR_INVALID,
                    "there is room for %" PRIu64 " bytes, but a state needs %" PRId64, capacity,
                    cache_export_bytes(cache));
    TRY(move_slot(cache, slot, bytes, FORMAT_VERSION, true, call));
    for (int32_t i = 0; i < cache->pool_count; i++) {
        const description d = describe(&cache->pools[i]);
        memcpy(bytes + description_at(FORMAT_VERSION, i), &d, sizeof d);
    }
    header h = {.version = FORMAT_VERSION, .pools = (uint32_t)cache->pool_count};
    memcpy(h.magic, MAGIC, sizeof MAGIC);
    memcpy(bytes + FIRST_CHECKED, cache->model_tag, sizeof cache->model_tag);
    h.checksum = checksum(bytes + FIRST_CHECKED, state_bytes(cache, h.version) - FIRST_CHECKED);
    memcpy(bytes, &h, FIRST_CHECKED);
    return LR_OK;
}

lr_status lr_cache_export(const lr_cache *cache, uint64_t id, void *bytes, uint64_t capacity,
                          const lr_call *call) {
    return cache_status(export_state(cache, id, bytes, capacity, call));
}

typedef struct {
    char text[192];
} phrase;

static phrase in_words(const description *d) {
    const char *type = lr_dtype_name((int32_t)d->dtype);
    phrase p = {""};
    append_text(p.text, sizeof p.text, "layer %" PRIu32 ", %.*s, %s [", d->layer, (int)sizeof d->op,
                d->op, type ? type : "no type");
    for (int axis = 0; axis < COUNT_OF(d->shape) && d->shape[axis] != -1; axis++)
        append_text(p.text, sizeof p.text, "%s%" PRId64, axis ? ", " : "", d->shape[axis]);
    append_text(p.text, sizeof p.text, "]");
    return p;
}

static lr_status check_length(const lr_cache *cache, uint32_t version, uint64_t length) {
    const uint64_t wanted = state_bytes(cache, version);
    if (length == wanted)
        return LR_OK;
    return FAIL(LR_ERROR_INVALID,
                "the state is %s: it has %" PRIu64 " bytes, but this cache's have %" PRIu64
                " in format version %" PRIu32,
                length < wanted ? "truncated" : "too long", length, wanted, version);
}

/* What a version lacks is left zero. */
static lr_status read_header(const lr_cache *cache, const char *bytes, uint64_t length, header *h) {
    *h = (header){0};
    if (length < header_bytes(1))
        return check_length(cache, FORMAT_VERSION, length);
    memcpy(h, bytes, header_bytes(1));
    if (memcmp(h->magic, MAGIC, sizeof MAGIC) != 0)
        return FAIL(LR_ERROR_INVALID, "these bytes are not an exported state");
    if (h->version < 1 || h->version > FORMAT_VERSION)
        return FAIL(LR_ERROR_UNSUPPORTED,
                    "the state has format version %" PRIu32
                    ", but this library reads versions 1 to %d",
                    h->version, FORMAT_VERSION);
    if (length < header_bytes(h->version))
        return check_length(cache, h->version, length);
    memcpy(h, bytes, header_bytes(h->version));
    return LR_OK;
}

static lr_status check_pools(const lr_cache *cache, const header *h, const char *bytes,
                             uint64_t length) {
    if (h->pools != (uint32_t)cache->pool_count)
        return FAIL(LR_ERROR_INVALID, "the state has %" PRIu32 " pools, but this cache has %d",
                    h->pools, cache->pool_count);
    for (int32_t i = 0; i < cache->pool_count && length >= description_at(h->version, i + 1); i++) {
        const description wanted = describe(&cache->pools[i]);
        description given;
        memcpy(&given, bytes + description_at(h->version, i), sizeof given);
        if (memcmp(&given, &wanted, sizeof given) != 0) {
            const phrase phrases[] = {in_words(&given), in_words(&wanted)};
            return FAIL(LR_ERROR_INVALID, "the state's pool %d is (%s), but this cache's is (%s)",
                        i, phrases[0].text, phrases[1].text);
        }
    }
    return LR_OK;
}

static lr_status check_state(const lr_cache *cache, const char *bytes, uint64_t length, header *h) {
    TRY(read_header(cache, bytes, length, h));
    TRY(check_pools(cache, h, bytes, length));
    TRY(check_length(cache, h->version, length));
    if (h->version > 1 && h->checksum != checksum(bytes + FIRST_CHECKED, length - FIRST_CHECKED))
        return FAIL(LR_ERROR_INVALID, "the state is damaged: its checksum does not match");
    if (*h->model_tag && strncmp(h->model_tag, cache->model_tag, sizeof h->model_tag) != 0)
        return FAIL(LR_ERROR_INVALID,
                    "the state is of the model \"%.*s\", but this cache's model_tag is \"%s\"",
                    (int)sizeof h->model_tag, h->model_tag, cache->model_tag);
    return LR_OK;
}

static lr_status import_state(lr_cache *cache, uint64_t id, const void *bytes, uint64_t length,
                              const lr_call *their_call) {
    int64_t slot;
    header h;
    lr_call call;
    if (!cache || !bytes)
        return FAIL(LR_ERROR_INVALID, "the cache or the bytes are null");
    TRY(cache_accept_call(cache, their_call, &call));
    TRY(check_state(cache, bytes, length, &h));
    TRY(cache_offer(cache, call.queue, id, &slot));
    TRY(move_slot(cache, slot, (void *)bytes, h.version, false, their_call));
    slots_admit(&cache->table, id);
    return LR_OK;
}

lr_status lr_cache_import(lr_cache *cache, uint64_t id, const void *bytes, uint64_t length,
                          const lr_call *call) {
    return cache_status(import_state(cache, id, bytes, length, call));
}
