/* The forward pass of linear attention on the CPU. This file divides sequences, heads and
 * columns into tasks, and gives each task to the form that suits its length. */
#include "backend_cpu/common/sequences.h"
#include "backend_cpu/linear_attention/forward_task.h"
#include "backend_cpu/linear_attention/passes.h"
#include "backend_cpu/runtime/threads.h"

enum { BOUNDS, SCRATCH };

/* A chunk, with loading and storing the state, costs about as much as this many recurrent steps. */
enum { BREAK_EVEN = 12 };

/* The delta rule passes over its state twice in a chunk, so its tasks hold less of it. */
enum { DELTA_UNIT_COLUMNS = 128, DELTA_TASK_FLOATS = 1 << 16 };

/* How a sequence's columns are divided. Each head is cut into units, which are numbered through all
 * heads. Those fall into groups, and a task takes consecutive units of one group. */
typedef struct {
    int64_t unit_columns;
    int64_t head_units;
    int64_t groups;
    int64_t group_units;
    int64_t group_tasks;
    int64_t keys;           /* key_dim, padded to KEY_MULTIPLE */
    int64_t chunk;          /* in tokens */
    int64_t scratch_floats; /* for each thread */
    int64_t shortest_chunked;
} layout;

typedef struct {
    const job *job;
    recurrence r;
    layout layout;
    const int64_t *bounds;
    float *scratch;
    index_tables tables;
} forward_call;

/* Returns whether each head has its own work on q and k. In ssd, a group's heads share it. */
static bool works_by_head(const recurrence *r) {
    return r->delta_rule || r->keyed;
}

static int64_t chunk_floats(const recurrence *r, const layout *l) {
    return r->keyed ? keyed_chunk_floats(l->chunk, l->keys) : l->keys * (3 * l->chunk + PANEL / 2);
}

/* Narrow units repeat a head's own work, so such a head is cut only to use every thread. ssd takes
 * its columns a panel at a time. */
static int64_t unit_columns(const job *j, const recurrence *r) {
    if (!works_by_head(r))
        return PANEL;
    const int64_t heads = max64(capped_product(j->size.of[SEQUENCES], r->heads), 1);
    const int64_t share = ceil_div(r->value_dim, ceil_div(j->device->threads, heads));
    return min64(round_up(share, PANEL), DELTA_UNIT_COLUMNS);
}

static layout choose_layout(const job *j, const recurrence *r) {
    layout l = {
        .unit_columns = unit_columns(j, r),
        .groups = works_by_head(r) ? 1 : r->heads / r->group,
        .keys = round_up(r->key_dim, KEY_MULTIPLE),
        .chunk = is_amx(chunk_unit(j, r)) ? AMX_CHUNK : VECTOR_CHUNK,
        .shortest_chunked = shortest_chunked(r->algorithm, BREAK_EVEN),
    };
    l.head_units = ceil_div(r->value_dim, l.unit_columns);
    l.group_units = r->heads / l.groups * l.head_units;

    /* This width depends on neither threads nor sequences, so the workspace never shrinks. */
    const int64_t fitting =
        works_by_head(r) ? max64(DELTA_TASK_FLOATS / l.keys, DELTA_UNIT_COLUMNS) : TASK_COLUMNS;
    const int64_t widest =
        min64(min64(fitting, TASK_COLUMNS), r->heads / l.groups * round_up(r->value_dim, PANEL));
    l.group_tasks = count_tasks(j, l.groups, l.group_units, widest / l.unit_columns);
    l.scratch_floats = round_up(chunk_floats(r, &l) + l.keys * widest, WORKSPACE_ALIGNMENT);
    return l;
}

static const char *name_forms(const job *j, int64_t shortest) {
    if (shortest > j->size.of[TIME])
        return "recurrent";
    return shortest == 1 || !j->sequences.offsets->dtype ? "chunked"
                                                         : "chunked or recurrent, by length";
}

lr_status FOR_ISA(attention_plan_forward)(const job *j, plan *p) {
    const recurrence r = describe_recurrence(j);
    const layout l = choose_layout(j, &r);
    const int64_t most_tasks =
        capped_product(j->size.of[SEQUENCES], r.heads * ceil_div(r.value_dim, PANEL));
    p->name = name_forms(j, l.shortest_chunked);
    plan_dense_rows(j, j->act, p);
    p->region[BOUNDS] = plan_offsets(j, p);
    p->region[SCRATCH] = plan_reserve(p, min64(j->device->threads, most_tasks),
                                      l.scratch_floats * (int64_t)sizeof(float));
    STORE_CHOICE(p, l);
    return LR_OK;
}

/* Joins units [first, end) into one slice for each head. */
static void list_slices(const layout *l, forward_task *task, int64_t first, int64_t end,
                        float *panels) {
    while (first < end) {
        const int64_t head = first / l->head_units;
        const int64_t within = first % l->head_units;
        const int64_t units = min64(end - first, l->head_units - within);
        const int64_t first_column = within * l->unit_columns;
        const int64_t columns = min64(units * l->unit_columns, task->r->value_dim - first_column);
        task->slices[task->slice_count++] =
            (slice){head, head / task->r->group, first_column, columns, panels};
        panels += round_up(columns, PANEL) * task->keys;
        first += units;
    }
}

static void run_chunks(const forward_task *task) {
    if (task->r->keyed)
        FOR_ISA(chunked_keyed)(task);
    else if (is_amx(task->unit))
        (task->r->delta_rule ? cpu_chunked_delta_amx : cpu_chunked_ssd_amx)(task);
    else
        (task->r->delta_rule ? FOR_ISA(chunked_delta) : FOR_ISA(chunked_ssd))(task);
}

/* The recurrent form takes the tokens from `remainder` on. */
static void run_chunked(forward_task *task, int64_t remainder) {
    const recurrence_tensors *a = &task->r->args;
    const span rest = {task->tokens.row, remainder, task->tokens.end};
    task->tokens.end = remainder;
    EACH_SLICE (s, task) {
        const matrix in = slice_state(task, s, &a->state_in, task->state_in);
        FOR_ISA(load_panels)(s->panels, task->keys, &in);
    }
    amx_configuration own;
    acquire_unit(task->unit, &own);
    run_chunks(task);
    release_unit(task->unit, &own);
    if (rest.begin < rest.end) {
        task->tokens = rest;
        task->resumes = true;
        FOR_ISA(attention_recurrent)(task);
        return;
    }
    EACH_SLICE (s, task) {
        const matrix out = slice_state(task, s, &a->state_out, task->state_out);
        FOR_ISA(store_panels)(&out, s->panels, task->keys);
    }
}

static void run_task(const void *shared, int64_t index, int thread) {
    const forward_call *call = shared;
    const job *j = call->job;
    const layout *l = &call->layout;
    const int64_t sequence = index / l->group_tasks / l->groups;
    const int64_t first = index / l->group_tasks % l->groups * l->group_units;
    const int64_t part = index % l->group_tasks;

    forward_task task = {
        .r = &call->r,
        .tokens = sequence_span(j, call->bounds, sequence),
        .state_in = sequence_state(&call->r.args.state_in, j->sequences.slots_in, sequence),
        .state_out = sequence_state(&call->r.args.state_out, j->sequences.slots_out, sequence),
        .drafts = call->r.snapshot_pool.dtype ? &call->tables : NULL,
        .sequence = sequence,
        .keys = l->keys,
        .unit = chunk_unit(j, &call->r),
        .k = call->scratch + thread * l->scratch_floats,
    };
    task.q = task.k + l->chunk * task.keys;
    task.k_t = task.q + l->chunk * task.keys;
    task.spare = task.k_t + l->chunk * task.keys;
    list_slices(l, &task, first + part * l->group_units / l->group_tasks,
                first + (part + 1) * l->group_units / l->group_tasks,
                task.k + chunk_floats(&call->r, l));

    const int64_t length = task.tokens.end - task.tokens.begin;
    const bool invariant = call->r.algorithm == LR_ALGORITHM_INVARIANT;
    if (length >= l->shortest_chunked)
        run_chunked(&task,
                    task.tokens.begin + (invariant ? invariant_chunked_tokens(length) : length));
    else
        FOR_ISA(attention_recurrent)(&task);
}

lr_status FOR_ISA(attention_forward)(const job *j, const plan *p) {
    int64_t *bounds = job_region(j, p, BOUNDS);
    forward_call call = {j, describe_recurrence(j), .bounds = bounds,
                         .scratch = job_region(j, p, SCRATCH), .tables = describe_indices(j, -1)};
    LOAD_CHOICE(p, call.layout);
    resolve_offsets(j, bounds);
    parallel_for(j->device->threads,
                 j->size.of[SEQUENCES] * call.layout.groups * call.layout.group_tasks,
                 is_decode_step(j), run_task, &call);
    return LR_OK;
}
