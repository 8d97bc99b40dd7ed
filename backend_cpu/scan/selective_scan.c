/* The selective scan's plan and forward pass on the CPU. The pass reads each tensor once. In
 * training it also stores a checkpoint before each run. */
#include "backend_cpu/scan/selective_scan.h"

/* The backward pass sums over channels, so its slices always have the same width. */
static scan_layout choose_layout(const job *j) {
    const lr_tensor *x = &j->args.selective_scan.x;
    const int64_t groups = max64(capped_product(j->size.of[SEQUENCES], j->size.of[GROUPS]), 1);
    const int64_t width =
        j->backward ? TILE_CHANNELS : slice_width(j, x, group_channels(j), groups);
    const int64_t slices = ceil_div(group_channels(j), width);
    const int64_t most = view_has_dense_rows(x) ? most_slices(j) : 1;
    return (scan_layout){width, slices, count_tasks(j, j->size.of[GROUPS], slices, most)};
}

lr_status FOR_ISA(selective_scan_plan)(const job *j, plan *p) {
    const scan_layout layout = choose_layout(j);
    STORE_CHOICE(p, layout);
    const int64_t *size = j->size.of;
    const int64_t row = size[CHANNELS] * (int64_t)sizeof(float);
    const int64_t slices = size[GROUPS] * ceil_div(group_channels(j), TILE_CHANNELS);
    const int64_t most_tasks = capped_product(size[SEQUENCES], size[CHANNELS]);
    p->name = "runs";
    p->saved_bytes = capped_product(token_count(j) / RUN, size[STATE_DIM] * row);
    p->region[BOUNDS] = plan_offsets(j, p);
    p->region[SCRATCH] = plan_reserve(p, min64(j->device->threads, most_tasks), scratch_bytes(j));
    p->region[PARAMETERS] =
        plan_reserve(p, j->backward ? size[SEQUENCES] : 0, (size[STATE_DIM] + SCALARS) * row);
    p->region[PROJECTIONS] = plan_reserve(p, wants_projections(j) ? token_count(j) : 0,
                                          2 * slices * size[STATE_DIM] * (int64_t)sizeof(float));
    return LR_OK;
}

static void column_forward(task *t, int v, int64_t tokens) {
    column c;
    open_column(t, v, tokens, &c);
    int64_t n = 0;
    for (; n + BLOCK <= t->states; n += BLOCK)
        run_forward(t, &c, n, BLOCK, false);
    for (; n < t->states; n++)
        run_forward(t, &c, n, 1, false);
    for (int64_t i = 0; i < tokens; i++)
        t->run[OUTPUT][i][v] =
            t->args->z.dtype ? c.y[i] * t->run[Z][i][v] * vec_sigmoid(t->run[Z][i][v]) : c.y[i];
}

void FOR_ISA(scan_task_forward)(task *t) {
    const lr_selective_scan_args *a = t->args;
    EACH_SLICE (i, t)
        load_tile(state_tile(t, &a->state_in, &a->slots_in), t->h);
    const lr_tensor *const views[] = {&a->x, &a->dt, &a->z, &a->out};
    list_streams(t, views, COUNT_OF(views));
    for (int64_t run = 0; run < runs_of(t); run++) {
        const int64_t tokens = open_run(t, run, run + 1);
        EACH_SLICE (i, t) {
            if (run && t->job->saved.dtype)
                store_tile(checkpoint_tile(t, run), t->h);
            load_run(t, run, run + 1, &a->out);
            for (int v = 0; v < slice_vectors(t->channels); v++)
                column_forward(t, v, tokens);
            store_tile(run_tile(&a->out, t->tokens, run, t->channels), t->run[OUTPUT]);
        }
    }
    EACH_SLICE (i, t)
        store_tile(state_tile(t, &a->state_out, &a->slots_out), t->h);
}

static void forward_task(const void *shared, int64_t index, int thread) {
    task t;
    open_task(shared, index, thread, &t);
    FOR_ISA(scan_task_forward)(&t);
}

lr_status FOR_ISA(selective_scan_forward)(const job *j, const plan *p) {
    resolve_offsets(j, job_region(j, p, BOUNDS));
    run_tasks(j, p, forward_task);
    return LR_OK;
}
