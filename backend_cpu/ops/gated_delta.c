/* The gated delta rule on the CPU: shares out sequences, heads and value columns, and gives each
 * task to the form that suits its length. */
#include "backend_cpu/ops/gated_delta.h"

#include "backend_cpu/ops/recurrence.h"

enum { BOUNDS, SCRATCH };

/* A chunk costs about as much as this many recurrent steps, loading and storing the state. */
enum { BREAK_EVEN = 12 };

typedef struct {
    const job *job;
    const int64_t *bounds;
    float *scratch;
    int64_t columns; /* of a task */
    int64_t slices;  /* tasks in a head */
    int64_t shortest_chunked;
} delta_call;

static int64_t padded_keys(const job *j) {
    return round_up(j->size.of[KEY_DIM], KEY_MULTIPLE);
}

static int64_t widest_task(const job *j) {
    return least(round_up(j->size.of[VALUE_DIM], PANEL), MAX_COLUMNS);
}

static int64_t scratch_floats(const job *j) {
    return round_up(padded_keys(j) * (widest_task(j) + 3 * CHUNK + PANEL / 2), WORKSPACE_ALIGNMENT);
}

lr_status FOR_ISA(gated_delta_plan)(const job *j, plan *p) {
    if (j->backward)
        return FOR_ISA(recurrence_plan)(j, p);
    const int64_t most_tasks = capped_product(
        j->size.of[SEQUENCES], j->size.of[HEADS] * divide_up(j->size.of[VALUE_DIM], PANEL));
    p->name = name_forms(j, shortest_chunked(j->args.gated_delta.algorithm, BREAK_EVEN));
    plan_dense_rows(j, j->act, p);
    p->region[BOUNDS] = plan_offsets(j, p);
    p->region[SCRATCH] = plan_reserve(p, least(j->device->threads, most_tasks),
                                      scratch_floats(j) * (int64_t)sizeof(float));
    return LR_OK;
}

static matrix task_state(const delta_task *task, const lr_tensor *pool, const lr_tensor *slots,
                         int64_t sequence) {
    char *row = sequence_state(pool, slots, sequence);
    const int64_t corner = task->head * pool->strides[1] + task->first_column * pool->strides[3];
    return (matrix){
        .data = row ? row + corner * float_size(pool->dtype) : NULL,
        .dtype = pool->dtype,
        .rows = task->args->k.shape[3],
        .columns = task->columns,
        .row_step = pool->strides[2],
        .column_step = pool->strides[3],
    };
}

static void run_task(const void *shared, int64_t index, int thread) {
    const delta_call *call = shared;
    const job *j = call->job;
    const lr_gated_delta_args *a = &j->args.gated_delta;
    const int64_t sequence = index / call->slices / j->size.of[HEADS];
    delta_task task = {
        .args = a,
        .tokens = sequence_span(j, call->bounds, sequence),
        .head = index / call->slices % j->size.of[HEADS],
        .first_column = index % call->slices * call->columns,
        .keys = padded_keys(j),
        .state = call->scratch + thread * scratch_floats(j),
    };
    task.key_head = task.head / (j->size.of[HEADS] / j->size.of[KEY_HEADS]);
    task.columns = least(call->columns, j->size.of[VALUE_DIM] - task.first_column);
    task.state_in = task_state(&task, &a->state_in, &a->slots_in, sequence);
    task.state_out = task_state(&task, &a->state_out, &a->slots_out, sequence);
    task.k_and_q = task.state + task.keys * widest_task(j);
    task.k_t = task.k_and_q + 2 * CHUNK * task.keys;
    task.pairs = task.k_t + CHUNK * task.keys;
    task.paired = multiplies_pairs(j);

    if (task.tokens.end - task.tokens.begin >= call->shortest_chunked)
        FOR_ISA(gated_delta_chunked)(&task);
    else
        FOR_ISA(gated_delta_recurrent)(&task);
}

lr_status FOR_ISA(gated_delta_forward)(const job *j, const plan *p) {
    const lr_gated_delta_args *a = &j->args.gated_delta;
    int64_t *bounds = job_region(j, p, BOUNDS);
    resolve_offsets(j, bounds);
    const int64_t heads = j->size.of[SEQUENCES] * j->size.of[HEADS];
    if (!heads)
        return LR_OK;

    /* Narrower tasks repeat the work on q and k, so split a head only to use every thread. */
    const int64_t share = divide_up(j->size.of[VALUE_DIM], divide_up(j->device->threads, heads));
    const int64_t columns = least(round_up(share, PANEL), MAX_COLUMNS);
    const delta_call call = {
        .job = j,
        .bounds = bounds,
        .scratch = job_region(j, p, SCRATCH),
        .columns = columns,
        .slices = divide_up(j->size.of[VALUE_DIM], columns),
        .shortest_chunked = shortest_chunked(a->algorithm, BREAK_EVEN),
    };
    parallel_for(j->device->threads, heads * call.slices, is_decode_step(j), run_task, &call);
    return LR_OK;
}

lr_status FOR_ISA(gated_delta_backward)(const job *j, const plan *p) {
    return FOR_ISA(recurrence_backward)(j, p);
}
