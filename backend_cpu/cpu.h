/* The cpu backend's services to its kernels: threads, the sequences of a job, and folds. */
#ifndef BACKEND_CPU_CPU_H
#define BACKEND_CPU_CPU_H

#include "core/backend.h"

enum { CACHE_LINE = 64 };

/* ---- cpu.c ---- */

/* Whether the job's matrix products may round both sides to bf16, for simd/pairs.h. */
bool multiplies_pairs(const job *j);

/* ---- threads.c ---- */

int default_threads(void);

/* Runs task(shared, index, thread) for each index below `count`, in a floating-point mode of its
 * own. `thread` is below both `threads` and `count`. When tasks are `even` in cost, each keeps its
 * thread from call to call, and so its cache. */
typedef void task_function(const void *shared, int64_t index, int thread);
void parallel_for(int threads, int64_t count, bool even, task_function *task, const void *shared);

/* ---- deputy.c ---- */

/* Calls a function that opens a parallel region, on a thread that can. False if there is none. */
typedef void region_function(const void *shared);
bool lead_team(region_function *region, const void *shared);

/* ---- sequences.c ---- */

typedef struct {
    int64_t row; /* in the batch */
    int64_t begin;
    int64_t end;
} span;

/* Reserves the room that resolve_offsets needs, and returns its offset. */
int64_t plan_offsets(const job *j, plan *p);

/* Writes the job's offsets, bounded, to `bounds`, and zeroes the pass's outputs outside every
 * sequence. */
void resolve_offsets(const job *j, int64_t *bounds);

/* For LINREC_LOG: the forms that the job's sequences may take, if those from `shortest` are
 * chunked. */
const char *name_forms(const job *j, int64_t shortest);

/* How many tasks should share the `units` of each of a sequence's `groups`, at `most` to a task.
 * Wide tasks repeat less work, and narrow ones go round the threads more evenly. */
int64_t count_tasks(const job *j, int64_t groups, int64_t units, int64_t most);

span sequence_span(const job *j, const int64_t *bounds, int64_t sequence);

typedef struct {
    span tokens;
    int64_t sequence;
    int64_t number; /* of its first token, through the whole batch */
    bool exists;    /* its id is not in a gap */
    bool first;
    bool last;
} segment;

/* core/segments.h explains the ids. */
segment find_segment(const job *j, const int64_t *bounds, const segmentation *split, int64_t id);

/* The first element of a sequence's row of a pool, or NULL if it has none. */
void *sequence_state(const lr_tensor *pool, const lr_tensor *slots, int64_t sequence);

/* ---- fold.c: gradients that are sums of partial ones. An absent one is skipped. ---- */

/* A parameter [channels] or [channels, rows], from parts [count][rows][channels], `pitch` apart. */
void fold_parameter(const job *j, const lr_tensor *to, const float *parts, int64_t count,
                    int64_t pitch);

/* A tensor [batch, time, groups, rows] within the sequences, from [groups][count][rows][tokens]. */
void fold_tokens(const job *j, const int64_t *bounds, const lr_tensor *to, const float *parts,
                 int64_t count, int64_t pitch);

/* Element [a, b, c, 0, ...] of a view. */
static inline void *element_at(const lr_tensor *view, int64_t a, int64_t b, int64_t c) {
    const int64_t index = a * view->strides[0] + b * view->strides[1] + c * view->strides[2];
    return (char *)view_start(view) + index * float_size(view->dtype);
}

#endif
