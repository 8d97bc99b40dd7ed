/* The Mamba-2 scan on the CPU: shares out each group's columns a panel at a time, and gives each
 * task to the form that suits its length. */
#include "backend_cpu/ops/ssd.h"

#include "backend_cpu/ops/recurrence.h"

enum { BOUNDS, SCRATCH };

/* A chunk costs about as much as this many recurrent steps, loading and storing the state. */
enum { BREAK_EVEN = 12 };

typedef struct {
    const job *job;
    const int64_t *bounds;
    float *scratch;
    int64_t slices; /* tasks in a group */
} ssd_call;

static int64_t padded_keys(const job *j) {
    return round_up(j->size.of[STATE_DIM], KEY_MULTIPLE);
}

static int64_t head_panels(const job *j) {
    return ceil_div(j->size.of[HEAD_DIM], PANEL);
}

static int64_t group_panels(const job *j) {
    return j->size.of[HEADS] / j->size.of[GROUPS] * head_panels(j);
}

static int64_t scratch_floats(const job *j) {
    const int64_t columns = min64(group_panels(j) * PANEL, TASK_COLUMNS);
    return round_up(padded_keys(j) * (3 * CHUNK + PANEL / 2 + columns), WORKSPACE_ALIGNMENT);
}

lr_status FOR_ISA(ssd_plan)(const job *j, plan *p) {
    if (j->backward)
        return FOR_ISA(recurrence_plan)(j, p);
    const int64_t most_tasks =
        capped_product(j->size.of[SEQUENCES], j->size.of[HEADS] * head_panels(j));
    p->name = name_forms(j, shortest_chunked(j->args.ssd.algorithm, BREAK_EVEN));
    plan_dense_rows(j, j->act, p);
    p->region[BOUNDS] = plan_offsets(j, p);
    p->region[SCRATCH] = plan_reserve(p, min64(j->device->threads, most_tasks),
                                      scratch_floats(j) * (int64_t)sizeof(float));
    return LR_OK;
}

/* Panels [first, end), which are numbered through all heads. */
static void list_pieces(const job *j, ssd_task *task, int64_t first, int64_t end, float *panels) {
    while (first < end) {
        const int64_t within = first % head_panels(j);
        const int64_t count = min64(end - first, head_panels(j) - within);
        task->pieces[task->piece_count++] = (piece){
            .head = first / head_panels(j),
            .first_column = within * PANEL,
            .columns = min64(count * PANEL, j->size.of[HEAD_DIM] - within * PANEL),
            .panels = panels,
        };
        panels += count * PANEL * task->keys;
        first += count;
    }
}

static void run_task(const void *shared, int64_t index, int thread) {
    const ssd_call *call = shared;
    const job *j = call->job;
    const int64_t slice = index % call->slices;
    const int64_t panels = group_panels(j);
    ssd_task task = {
        .args = &j->args.ssd,
        .sequence = index / call->slices / j->size.of[GROUPS],
        .group = index / call->slices % j->size.of[GROUPS],
        .keys = padded_keys(j),
        .B = call->scratch + thread * scratch_floats(j),
    };
    task.tokens = sequence_span(j, call->bounds, task.sequence);
    task.C = task.B + CHUNK * task.keys;
    task.B_t = task.C + CHUNK * task.keys;
    task.pairs = task.B_t + CHUNK * task.keys;
    task.paired = multiplies_pairs(j);
    list_pieces(j, &task, task.group * panels + slice * panels / call->slices,
                task.group * panels + (slice + 1) * panels / call->slices,
                task.pairs + PANEL / 2 * task.keys);

    if (task.tokens.end - task.tokens.begin >= shortest_chunked(task.args->algorithm, BREAK_EVEN))
        FOR_ISA(ssd_chunked)(&task);
    else
        FOR_ISA(ssd_recurrent)(&task);
}

lr_status FOR_ISA(ssd_forward)(const job *j, const plan *p) {
    int64_t *bounds = job_region(j, p, BOUNDS);
    resolve_offsets(j, bounds);
    const int64_t groups = j->size.of[SEQUENCES] * j->size.of[GROUPS];
    if (!groups)
        return LR_OK;

    const int64_t slices = count_tasks(j, j->size.of[GROUPS], group_panels(j), MAX_PIECES);
    const ssd_call call = {j, bounds, job_region(j, p, SCRATCH), slices};
    parallel_for(j->device->threads, groups * call.slices, is_decode_step(j), run_task, &call);
    return LR_OK;
}

lr_status FOR_ISA(ssd_backward)(const job *j, const plan *p) {
    return FOR_ISA(recurrence_backward)(j, p);
}
