/* The gated delta rule on the CPU: shares out sequences, heads and value columns, and gives each
 * task to the form that suits its length. */
#include "backend_cpu/ops/gated_delta.h"

#include "backend_cpu/ops/recurrence.h"

enum { BOUNDS, SCRATCH };

/* A chunk costs about as much as this many recurrent steps, loading and storing the state. */
enum { BREAK_EVEN = 12 };

/* A task's states stay in the second-level cache. */
enum { TASK_FLOATS = 1 << 16 };

typedef struct {
    const job *job;
    const int64_t *bounds;
    float *scratch;
    int64_t columns; /* of a piece */
    int64_t slices;  /* pieces in a head */
    int64_t tasks;   /* in a sequence */
} delta_call;

static int64_t padded_keys(const job *j) {
    return round_up(j->size.of[KEY_DIM], KEY_MULTIPLE);
}

static int64_t widest_piece(const job *j) {
    return min64(round_up(j->size.of[VALUE_DIM], PANEL), MAX_COLUMNS);
}

static int64_t most_pieces(const job *j) {
    const int64_t fitting = max64(TASK_FLOATS / (padded_keys(j) * widest_piece(j)), 1);
    return min64(min64(fitting, MAX_PIECES),
                 j->size.of[HEADS] * ceil_div(j->size.of[VALUE_DIM], MAX_COLUMNS));
}

static int64_t scratch_floats(const job *j) {
    return round_up(padded_keys(j) * (most_pieces(j) * widest_piece(j) + 3 * CHUNK + PANEL / 2),
                    WORKSPACE_ALIGNMENT);
}

lr_status FOR_ISA(gated_delta_plan)(const job *j, plan *p) {
    if (j->backward)
        return FOR_ISA(recurrence_plan)(j, p);
    const int64_t most_tasks = capped_product(
        j->size.of[SEQUENCES], j->size.of[HEADS] * ceil_div(j->size.of[VALUE_DIM], PANEL));
    p->name = name_forms(j, shortest_chunked(j->args.gated_delta.algorithm, BREAK_EVEN));
    plan_dense_rows(j, j->act, p);
    p->region[BOUNDS] = plan_offsets(j, p);
    p->region[SCRATCH] = plan_reserve(p, min64(j->device->threads, most_tasks),
                                      scratch_floats(j) * (int64_t)sizeof(float));
    return LR_OK;
}

static matrix piece_state(const job *j, const piece *p, const lr_tensor *pool,
                          const lr_tensor *slots, int64_t sequence) {
    char *row = sequence_state(pool, slots, sequence);
    const int64_t corner = p->head * pool->strides[1] + p->first_column * pool->strides[3];
    return (matrix){
        .data = row ? row + corner * float_size(pool->dtype) : NULL,
        .dtype = pool->dtype,
        .rows = j->size.of[KEY_DIM],
        .columns = p->columns,
        .row_step = pool->strides[2],
        .column_step = pool->strides[3],
    };
}

/* Pieces are numbered through all heads. */
static piece find_piece(const delta_call *call, int64_t sequence, int64_t number) {
    const job *j = call->job;
    const lr_gated_delta_args *a = &j->args.gated_delta;
    piece p = {.head = number / call->slices,
               .first_column = number % call->slices * call->columns};
    p.key_head = p.head / (j->size.of[HEADS] / j->size.of[KEY_HEADS]);
    p.columns = min64(call->columns, j->size.of[VALUE_DIM] - p.first_column);
    p.state_in = piece_state(j, &p, &a->state_in, &a->slots_in, sequence);
    p.state_out = piece_state(j, &p, &a->state_out, &a->slots_out, sequence);
    return p;
}

static void run_task(const void *shared, int64_t index, int thread) {
    const delta_call *call = shared;
    const job *j = call->job;
    const int64_t sequence = index / call->tasks;
    const int64_t pieces = j->size.of[HEADS] * call->slices;
    const int64_t first = index % call->tasks * pieces / call->tasks;
    delta_task task = {
        .args = &j->args.gated_delta,
        .tokens = sequence_span(j, call->bounds, sequence),
        .keys = padded_keys(j),
        .k_and_q = call->scratch + thread * scratch_floats(j),
        .paired = multiplies_pairs(j),
        .piece_count = (int)((index % call->tasks + 1) * pieces / call->tasks - first),
    };
    task.k_t = task.k_and_q + 2 * CHUNK * task.keys;
    task.pairs = task.k_t + CHUNK * task.keys;
    for (int i = 0; i < task.piece_count; i++) {
        task.pieces[i] = find_piece(call, sequence, first + i);
        task.pieces[i].panels = task.pairs + (PANEL / 2 + i * call->columns) * task.keys;
    }

    if (task.tokens.end - task.tokens.begin >= shortest_chunked(task.args->algorithm, BREAK_EVEN))
        FOR_ISA(gated_delta_chunked)(&task);
    else
        FOR_ISA(gated_delta_recurrent)(&task);
}

lr_status FOR_ISA(gated_delta_forward)(const job *j, const plan *p) {
    int64_t *bounds = job_region(j, p, BOUNDS);
    resolve_offsets(j, bounds);
    const int64_t heads = j->size.of[SEQUENCES] * j->size.of[HEADS];
    if (!heads)
        return LR_OK;

    /* Narrower pieces repeat the work on q and k, so split a head only to use every thread. */
    const int64_t share = ceil_div(j->size.of[VALUE_DIM], ceil_div(j->device->threads, heads));
    const int64_t columns = min64(round_up(share, PANEL), MAX_COLUMNS);
    const int64_t slices = ceil_div(j->size.of[VALUE_DIM], columns);
    const int64_t pieces = j->size.of[HEADS] * slices;
    const int64_t tasks = count_tasks(j, 1, pieces, most_pieces(j));
    const delta_call call = {j, bounds, job_region(j, p, SCRATCH), columns, slices, tasks};
    parallel_for(j->device->threads, j->size.of[SEQUENCES] * tasks, is_decode_step(j), run_task,
                 &call);
    return LR_OK;
}

lr_status FOR_ISA(gated_delta_backward)(const job *j, const plan *p) {
    return FOR_ISA(recurrence_backward)(j, p);
}
