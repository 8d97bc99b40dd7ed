/* Which request of a cache has which slot. Each step takes constant time, however many there are:
 * live slots hang in a hash table by their requests' ids, and free ones in a list. */
#include "core/serving/cache.h"

#include <inttypes.h>
#include <stdlib.h>

lr_status slots_create(slot_table *table, int64_t count) {
    const int64_t buckets = double_up(count, 1);
    *table = (slot_table){.count = count, .bucket_mask = (uint64_t)buckets - 1};
    table->entries = calloc((size_t)count, sizeof *table->entries);
    table->buckets = calloc((size_t)buckets, sizeof *table->buckets);
    if (!table->entries || !table->buckets)
        return FAIL(LR_ERROR_MEMORY, "no memory for %" PRId64 " slots", count);
    for (int64_t slot = 0; slot < count; slot++)
        table->entries[slot].next = slot + 1 < count ? (int32_t)slot + 1 : NO_SLOT;
    for (int64_t bucket = 0; bucket < buckets; bucket++)
        table->buckets[bucket] = NO_SLOT;
    return LR_OK;
}

void slots_destroy(slot_table *table) {
    free(table->entries);
    free(table->buckets);
}

/* The link that leads to the request's slot, or else the one that ends its bucket. Ids may be
 * counters or addresses, so all their bits are mixed into the hash. */
static int32_t *link_to(const slot_table *table, uint64_t id) {
    int32_t *link = &table->buckets[checksum(&id, sizeof id) & table->bucket_mask];
    while (*link != NO_SLOT && table->entries[*link].id != id)
        link = &table->entries[*link].next;
    return link;
}

int32_t slots_find(const slot_table *table, uint64_t id) {
    return *link_to(table, id);
}

void slots_admit(slot_table *table, uint64_t id) {
    const int32_t slot = table->first_free;
    table->first_free = table->entries[slot].next;
    table->entries[slot].id = id;
    table->entries[slot].next = NO_SLOT;
    *link_to(table, id) = slot;
    table->live++;
}

void slots_release(slot_table *table, uint64_t id) {
    int32_t *link = link_to(table, id);
    const int32_t slot = *link;
    *link = table->entries[slot].next;
    table->entries[slot].next = table->first_free;
    table->first_free = slot;
    table->live--;
}
