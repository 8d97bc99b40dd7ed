/* Admitting, releasing, forking and moving the cache's requests. */
#include "core/serving/cache.h"

#include <inttypes.h>

lr_status cache_offer(lr_cache *cache, void *queue, uint64_t id, int64_t *slot) {
    if (lr_cache_has(cache, id))
        return FAIL(LR_ERROR_INVALID, "request %" PRIu64 " is live already", id);
    TRY(cache_check_room(cache, 1));
    *slot = cache->table.first_free;
    return cache_detach_slot(cache, queue, *slot);
}

lr_status lr_cache_release(lr_cache *cache, uint64_t id) {
    int64_t slot;
    if (!cache)
        return cache_refuse_null();
    TRY(cache_status(cache_find(cache, id, &slot)));
    slots_release(&cache->table, id);
    return LR_OK;
}

static lr_status fork_request(lr_cache *cache, uint64_t from, uint64_t to,
                              const lr_call *their_call) {
    lr_call call;
    int64_t source;
    int64_t target;
    TRY(cache_accept_call(cache, their_call, &call));
    TRY(cache_find(cache, from, &source));
    TRY(cache_offer(cache, call.queue, to, &target));
    TRY(cache_copy_slot(cache, call.queue, target, source));
    slots_admit(&cache->table, to);
    return LR_OK;
}

lr_status lr_cache_fork(lr_cache *cache, uint64_t from, uint64_t to, const lr_call *call) {
    return cache ? cache_status(fork_request(cache, from, to, call)) : cache_refuse_null();
}

/* The free slots are a stack, so `to` is admitted to the one that `from` has just left. */
lr_status lr_cache_move(lr_cache *cache, uint64_t from, uint64_t to) {
    int64_t slot;
    if (!cache)
        return cache_refuse_null();
    TRY(cache_status(cache_find(cache, from, &slot)));
    if (to != from && lr_cache_has(cache, to))
        slots_release(&cache->table, to);
    slots_release(&cache->table, from);
    slots_admit(&cache->table, to);
    return LR_OK;
}
