/* Turns offsets and slots into ranges of tokens and rows of pools, for every op. */
#include "backend_cpu/common/sequences.h"

#include "core/host.h"

int64_t plan_offsets(const job *j, plan *p) {
    return plan_reserve(p, j->sequences.offsets->shape[0], sizeof(int64_t));
}

void resolve_offsets(const job *j, int64_t *bounds) {
    const lr_tensor *offsets = j->sequences.offsets;
    if (!offsets->dtype)
        return;
    int64_t reached = 0;
    for (int64_t i = 0; i < offsets->shape[0]; i++) {
        reached = min64(max64(reached, host_index(offsets, i)), j->size.of[TIME]);
        bounds[i] = reached;
    }
    host_clear_outside(j);
}

int64_t count_tasks(const job *j, int64_t groups, int64_t units, int64_t most) {
    /* On this scale, a task's own overhead is `most`. */
    enum { UNIT_COST = 16 };
    const int64_t threads = j->device->threads;
    const int64_t fewest = ceil_div(units, most);
    /* A packed call's tokens may all be in one sequence. */
    if (!j->sequences.offsets->dtype || is_decode_step(j))
        groups = capped_product(groups, j->size.of[SEQUENCES]);
    groups = min64(groups, 1 << 20); /* More than this divide evenly enough. */
    int64_t best = fewest;
    int64_t shortest = INT64_MAX;
    for (int64_t tasks = fewest; tasks < fewest + threads && tasks <= units; tasks++) {
        const int64_t time =
            ceil_div(groups * tasks, threads) * (ceil_div(units, tasks) * UNIT_COST + most);
        if (time < shortest) {
            shortest = time;
            best = tasks;
        }
    }
    return best;
}

span sequence_span(const job *j, const int64_t *bounds, int64_t sequence) {
    if (j->round.ends.dtype)
        return (span){0, bounds[sequence], host_index(&j->round.ends, sequence)};
    if (j->sequences.offsets->dtype)
        return (span){0, bounds[sequence], bounds[sequence + 1]};
    return (span){sequence, 0, j->size.of[TIME]};
}

/* Returns the last packed sequence whose first id is at most `id`. */
static int64_t sequence_of_id(const int64_t *bounds, int64_t count, int64_t length, int64_t id) {
    int64_t low = 0;
    for (int64_t high = count - 1; low < high;) {
        const int64_t middle = (low + high + 1) / 2;
        if (bounds[middle] / length + middle <= id)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

segment find_segment(const job *j, const int64_t *bounds, const segmentation *split, int64_t id) {
    int64_t sequence = id / split->row_parts;
    int64_t part = id % split->row_parts;
    if (j->sequences.offsets->dtype && split->row_parts > 1) {
        sequence = sequence_of_id(bounds, j->size.of[SEQUENCES], split->length, id);
        part = id - sequence - bounds[sequence] / split->length;
    }
    span tokens = sequence_span(j, bounds, sequence);
    const int64_t parts = parts_of(split, tokens.end - tokens.begin);
    tokens.begin += part * split->length;
    if (part + 1 < parts)
        tokens.end = tokens.begin + split->length;
    return (segment){tokens,
                     sequence,
                     tokens.row * j->size.of[TIME] + tokens.begin,
                     part >= 0 && part < parts,
                     part == 0,
                     part + 1 == parts};
}

void *sequence_state(const lr_tensor *pool, const lr_tensor *slots, int64_t sequence) {
    const int64_t slot = slots->dtype ? host_index(slots, sequence) : sequence;
    return slot >= 0 && slot < pool->shape[0] ? element_at(pool, slot, 0, 0) : NULL;
}
