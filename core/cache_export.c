/* A request's state as bytes. docs/serving.md has the format: a header, a description of each pool,
 * and then each pool's slot. Every later release must import every version that has been written.
 */
#include "core/cache.h"

#include <inttypes.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format is little-endian");

enum { FORMAT_VERSION = 1 };

typedef struct {
    char magic[8];
    uint32_t version;
    uint32_t pools;
} header;

typedef struct {
    char op[24];
    uint32_t layer;
    uint32_t dtype;
    int64_t shape[LR_MAX_RANK - 1]; /* of a slot; -1 past its rank */
} description;

_Static_assert(sizeof(header) == 16 && sizeof(description) == 72, "the format has no padding");

static header own_header(const lr_cache *cache) {
    return (header){
        {'L', 'R', 'S', 'T', 'A', 'T', 'E', 0}, FORMAT_VERSION, (uint32_t)cache->pool_count};
}

static description describe(const cache_pool *pool) {
    description d = {.layer = (uint32_t)pool->layer, .dtype = (uint32_t)pool->tensor.dtype};
    append_text(d.op, sizeof d.op, "%s", pool->op->name);
    for (int axis = 1; axis < LR_MAX_RANK; axis++)
        d.shape[axis - 1] = axis < pool->tensor.rank ? pool->tensor.shape[axis] : -1;
    return d;
}

/* Where description `index` is; after the last, the data. */
static size_t description_at(int32_t index) {
    return sizeof(header) + (size_t)index * sizeof(description);
}

static int64_t slot_bytes(const cache_pool *pool) {
    return view_bytes(&pool->tensor) / pool->tensor.shape[0];
}

int64_t cache_export_bytes(const lr_cache *cache) {
    int64_t bytes = (int64_t)description_at(cache->pool_count);
    for (int32_t i = 0; i < cache->pool_count; i++)
        bytes += slot_bytes(&cache->pools[i]);
    return bytes;
}

/* As bytes, so that they need no alignment and keep every bit. */
static lr_status move_slot(const lr_cache *cache, int64_t slot, void *bytes, bool exports,
                           const lr_call *call) {
    uint64_t offset = description_at(cache->pool_count);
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
    TRY(move_slot(cache, slot, bytes, true, call));
    const header h = own_header(cache);
    memcpy(bytes, &h, sizeof h);
    for (int32_t i = 0; i < cache->pool_count; i++) {
        const description d = describe(&cache->pools[i]);
        memcpy(bytes + description_at(i), &d, sizeof d);
    }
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

static lr_status refuse_length(const lr_cache *cache, uint64_t length) {
    const int64_t wanted = cache_export_bytes(cache);
    return FAIL(LR_ERROR_INVALID,
                "the state is %s: it has %" PRIu64 " bytes, but this cache's have %" PRId64,
                length < (uint64_t)wanted ? "truncated" : "too long", length, wanted);
}

static lr_status check_state(const lr_cache *cache, const char *bytes, uint64_t length) {
    const header ours = own_header(cache);
    header theirs;
    if (length < sizeof theirs)
        return refuse_length(cache, length);
    memcpy(&theirs, bytes, sizeof theirs);
    if (memcmp(theirs.magic, ours.magic, sizeof ours.magic) != 0)
        return FAIL(LR_ERROR_INVALID, "these bytes are not an exported state");
    if (theirs.version != FORMAT_VERSION)
        return FAIL(LR_ERROR_UNSUPPORTED,
                    "the state has format version %" PRIu32 ", but this library reads version %d",
                    theirs.version, FORMAT_VERSION);
    if (theirs.pools != ours.pools)
        return FAIL(LR_ERROR_INVALID,
                    "the state has %" PRIu32 " pools, but this cache has %" PRIu32, theirs.pools,
                    ours.pools);
    for (int32_t i = 0; i < cache->pool_count && length >= description_at(i + 1); i++) {
        const description wanted = describe(&cache->pools[i]);
        description given;
        memcpy(&given, bytes + description_at(i), sizeof given);
        if (memcmp(&given, &wanted, sizeof given) != 0) {
            const phrase phrases[] = {in_words(&given), in_words(&wanted)};
            return FAIL(LR_ERROR_INVALID, "the state's pool %d is (%s), but this cache's is (%s)",
                        i, phrases[0].text, phrases[1].text);
        }
    }
    return length == (uint64_t)cache_export_bytes(cache) ? LR_OK : refuse_length(cache, length);
}

static lr_status import_state(lr_cache *cache, uint64_t id, const void *bytes, uint64_t length,
                              const lr_call *call) {
    int64_t slot;
    if (!cache || !bytes)
        return FAIL(LR_ERROR_INVALID, "the cache or the bytes are null");
    TRY(check_state(cache, bytes, length));
    TRY(cache_offer(cache, id, &slot));
    TRY(move_slot(cache, slot, (void *)bytes, false, call));
    cache_admit(cache, id);
    return LR_OK;
}

lr_status lr_cache_import(lr_cache *cache, uint64_t id, const void *bytes, uint64_t length,
                          const lr_call *call) {
    return cache_status(import_state(cache, id, bytes, length, call));
}
