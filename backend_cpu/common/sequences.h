/* The sequences and segments of a job, and their states. */
#ifndef BACKEND_CPU_COMMON_SEQUENCES_H
#define BACKEND_CPU_COMMON_SEQUENCES_H

#include "backend_cpu/runtime/view.h"
#include "core/backend.h"

/* Reserves the workspace that resolve_offsets needs, and returns its offset. */
int64_t plan_offsets(const job *j, plan *p);

/* Writes the job's offsets to `bounds`, clamped so that they never decrease or pass the end. It
 * also zeroes the pass's outputs for the tokens that lie outside every sequence. */
void resolve_offsets(const job *j, int64_t *bounds);

/* Each sequence has `groups` groups of `units` units of work. Returns the number of tasks that
 * should share one group, with at most `most` units in a task. Wide tasks repeat less work, and
 * narrow ones divide more evenly among the threads. */
int64_t count_tasks(const job *j, int64_t groups, int64_t units, int64_t most);

span sequence_span(const job *j, const int64_t *bounds, int64_t sequence);

typedef struct {
    span tokens;
    int64_t sequence;
    int64_t number; /* its first token, numbered through the whole batch */
    bool exists;    /* false for an id in a gap */
    bool first;
    bool last;
} segment;

/* core/families/segments.h explains the ids. */
segment find_segment(const job *j, const int64_t *bounds, const segmentation *split, int64_t id);

/* Returns the first element of a sequence's row of a pool, or NULL if it has no row. */
void *sequence_state(const lr_tensor *pool, const lr_tensor *slots, int64_t sequence);

#endif
