/* The state cache's insides, which its requests and its exports share. */
#ifndef CORE_CACHE_H
#define CORE_CACHE_H

#include "core/context.h"

#include <linrec/serving.h>

typedef struct {
    const lr_op *op;
    int32_t layer;
    lr_tensor tensor; /* dense */
} cache_pool;

typedef struct {
    uint64_t id;
    int64_t slot;
} cache_entry;

struct lr_cache {
    lr_context *context;
    int64_t slots;
    int64_t max_rows;
    cache_pool *pools; /* in the order of their layers */
    int32_t pool_count;
    int32_t layers;
    cache_entry
        *entries; /* [slots]: the live requests in the order of their ids, then the free slots */
    int64_t live;

    /* The batch: [max_rows + 1] offsets, then [max_rows] slots. */
    lr_tensor indices;
    int64_t *staged;      /* the same on the host */
    uint64_t *sorted_ids; /* [max_rows] */
    int64_t rows;         /* negative if there is no batch to run */
    bool packed;
};

/* Fails if the request is not live. */
lr_status cache_find(const lr_cache *cache, uint64_t id, int64_t *slot);

/* The slot that a new request would get. Fails if it is live already, or there is no room. */
lr_status cache_offer(const lr_cache *cache, uint64_t id, int64_t *slot);

/* Makes it live, in that slot. */
void cache_admit(lr_cache *cache, uint64_t id);

/* Puts "cache: " before the message of a failure. */
lr_status cache_status(lr_status status);

int64_t cache_export_bytes(const lr_cache *cache);

#endif
