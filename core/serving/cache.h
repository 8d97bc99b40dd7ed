/* The state cache's insides, which its requests, batches and exports share. */
#ifndef CORE_SERVING_CACHE_H
#define CORE_SERVING_CACHE_H

#include "core/context.h"
#include "core/serving/checksum.h"

#include <linrec/serving.h>

typedef struct {
    const lr_op *op;
    int32_t layer;
    lr_tensor tensor; /* dense */
} cache_pool;

/* ---- cache_slots.c ---- */

enum { NO_SLOT = -1 };

typedef struct {
    uint64_t id;
    int32_t next;  /* in its bucket, or among the free slots */
    int64_t place; /* among the indices of the last batch that had it */
} slot_entry;

typedef struct {
    int64_t count;
    int64_t live;
    slot_entry *entries;
    int32_t *buckets;
    uint64_t bucket_mask;
    int32_t first_free;
} slot_table;

/* Call slots_destroy whether or not it succeeds. */
lr_status slots_create(slot_table *table, int64_t count);
void slots_destroy(slot_table *table);

/* NO_SLOT if the request is not live. */
int32_t slots_find(const slot_table *table, uint64_t id);

/* Gives the first free slot to a request that is not live. */
void slots_admit(slot_table *table, uint64_t id);
void slots_release(slot_table *table, uint64_t id);

/* ---- cache.c ---- */

typedef struct {
    int64_t rows; /* negative if there is no batch to run */
    int64_t count;
    int64_t tokens; /* 0 unless it is packed */
    bool packed;
    bool has_snapshots;
    bool has_counts;     /* snapshot_tokens */
    int64_t fewest_time; /* that a row must have for its snapshots, unless it is packed */
} cache_batch;

enum { MODEL_TAG_BYTES = 128 };

struct lr_cache {
    lr_context *context;
    lr_cache *next; /* of that context */
    int64_t max_rows;
    int64_t max_snapshots;
    char model_tag[MODEL_TAG_BYTES]; /* padded with zeros */
    cache_pool *pools;               /* in the order of their layers */
    int32_t pool_count;
    int32_t layers;
    slot_table table;

    cache_batch batch;
    lr_tensor indices;    /* the parts that index_part names */
    int64_t *staged;      /* the same on the host */
    uint64_t *sorted_ids; /* [max_rows, 1 + max_snapshots] */
    /* What descriptors and graphs may read of the indices: */
    int64_t most_bound_rows;
    bool has_bound_offsets;
    bool has_bound_snapshots;
};

/* The offsets are [max_rows + 1], the slots [max_rows], and the rest [max_rows, max_snapshots]. */
typedef enum { OFFSETS, ROW_SLOTS, SNAPSHOT_SLOTS, SNAPSHOT_COUNTS, INDEX_PARTS } index_part;

/* Returns where a part starts among the indices. */
static inline int64_t cache_part(const lr_cache *cache, index_part part) {
    const int64_t rows = cache->max_rows;
    return part == OFFSETS ? 0
           : part == ROW_SLOTS
               ? rows + 1
               : 2 * rows + 1 + (part - SNAPSHOT_SLOTS) * rows * cache->max_snapshots;
}

/* Puts "cache: " before the message of a failure. */
lr_status cache_status(lr_status status);
lr_status cache_refuse_null(void);
lr_status cache_check_count(const char *name, int64_t value, int64_t lowest, int64_t highest);
lr_status cache_check_room(const lr_cache *cache, int64_t wanted);

/* Refuses a queue that is being captured: who has which slot changes now, not at a replay. */
lr_status cache_accept_call(const lr_cache *cache, const lr_call *theirs, lr_call *call);

/* Fails if the request is not live. */
lr_status cache_find(const lr_cache *cache, uint64_t id, int64_t *slot);

/* Copies a slot in every pool. NO_SLOT as `from` gives the empty state. */
lr_status cache_copy_slot(const lr_cache *cache, void *queue, int64_t to, int64_t from);

/* ---- cache_batch.c ---- */

/* If the batch still names this slot for a released request, makes that entry name none. */
lr_status cache_detach_slot(lr_cache *cache, void *queue, int64_t slot);

/* ---- cache_bind.c ---- */

/* Fails if the job is bound to a cache, but does not fit its prepared batch. */
lr_status check_cached_batch(const lr_context *context, const job *j);

/* ---- cache_requests.c ---- */

/* Finds the slot that slots_admit will give a new request, and makes sure that no bound layer
 * reaches it any longer. Fails if the request is live already, or if there is no room. */
lr_status cache_offer(lr_cache *cache, void *queue, uint64_t id, int64_t *slot);

#endif
