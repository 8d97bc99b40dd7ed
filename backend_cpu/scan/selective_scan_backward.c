/* The selective scan's backward pass on the CPU. A task takes its runs from the last to the first.
 * It recomputes each from its checkpoint, and then goes back through it with g, the gradient of h:
 *
 *     g += d_y C;   d_input += g B;   d_B += g input;   d_C += d_y h
 *     g *= decay;   d_step += g h_before A;   d_A += g h_before step
 *
 * Sums over channels and sequences are left as partial sums, and reduced afterwards. Their order
 * follows from a slice's width, which is fixed, so neither threads nor strides change it. Each
 * tensor is read or written once. */
#include "backend_cpu/common/partial_sums.h"
#include "backend_cpu/scan/selective_scan.h"

/* Returns the slice's gradients of A, D and dt_bias, as [states + SCALARS] rows. */
INLINE tile_row *partial(const task *t) {
    return t->g + t->states;
}

INLINE void block_back(task *t, column *c, int64_t n, int count) {
    const float *b = (const float *)(t->b + n);
    const float *read = (const float *)(t->c + n);
    const vec *rate = &t->rate[n][c->v];
    vec(*d_b)[RUN] = t->d_b + n;
    vec g[BLOCK];
    vec d_rate[BLOCK] = {0};
    run_forward(t, c, n, count, true);
    prefetch_share(&t->next);
    UNROLLED (k, count)
        g[k] = t->g[n + k][c->v];
    for (int64_t i = c->tokens - 1; i >= 0; i--) {
        vec d_input = c->d_input[i];
        vec d_step = c->d_step[i];
        UNROLLED (k, count) {
            g[k] = vec_fma(c->d_y[i], vec_splat(read[k * TILE_CHANNELS + i]), g[k]);
            d_b[k][i] = vec_fma(g[k], c->input[i], d_b[k][i]);
            d_input = vec_fma(g[k], vec_splat(b[k * TILE_CHANNELS + i]), d_input);
            g[k] *= c->decay[i][k];
            const vec d_log_decay = g[k] * c->before[i][k];
            d_step = vec_fma(d_log_decay, rate[k * TILE_VECTORS], d_step);
            d_rate[k] = vec_fma(d_log_decay, c->step[i], d_rate[k]);
        }
        c->d_input[i] = d_input;
        c->d_step[i] = d_step;
    }
    UNROLLED (k, count) {
        t->g[n + k][c->v] = g[k];
        partial(t)[n + k][c->v] += d_rate[k];
    }
}

/* Takes one vector of channels back through the run, and overwrites x, dt and z with their
 * gradients. */
static void column_back(task *t, int v, int64_t tokens) {
    column c;
    open_column(t, v, tokens, &c);
    for (int64_t i = 0; i < tokens; i++) {
        const vec open = t->args->z.dtype ? vec_sigmoid(t->run[Z][i][v]) : vec_splat(1);
        const vec d_open = t->run[OUTPUT][i][v] * open;
        c.d_y[i] = t->args->z.dtype ? d_open * t->run[Z][i][v] : d_open;
        c.d_input[i] = c.d_step[i] = (vec){0};
        t->run[Z][i][v] = vec_fma(c.d_y[i], 1 - open, d_open);
    }
    int64_t n = 0;
    for (; n + BLOCK <= t->states; n += BLOCK)
        block_back(t, &c, n, BLOCK);
    for (; n < t->states; n++)
        block_back(t, &c, n, 1);

    vec d_skip = {0};
    vec d_bias = {0};
    for (int64_t i = 0; i < tokens; i++) {
        vec d_dt = vec_fma(c.d_input[i], t->run[X][i][v], c.d_step[i] * LN_2);
        if (t->args->dt_softplus)
            d_dt *= vec_sigmoid(t->run[DT][i][v] + t->scalars[BIAS][v]);
        d_skip = vec_fma(c.d_y[i], t->run[X][i][v], d_skip);
        d_bias += d_dt;
        t->run[X][i][v] = vec_fma(c.d_input[i], c.step[i], c.d_y[i] * t->scalars[SKIP][v]);
        t->run[DT][i][v] = d_dt;
        t->run[Z][i][v] *= c.y[i];
    }
    partial(t)[t->states + SKIP][v] += d_skip;
    partial(t)[t->states + BIAS][v] += d_bias;
}

/* Sums a run's d_b and d_c over the lanes. `parts` is [2][states][tokens], and points at the run's
 * first token. */
static void store_projections(const task *t, int64_t tokens, float *parts) {
    for (int64_t row = 0; row < 2 * t->states; row++, parts += token_count(t->job))
        for (int64_t first = 0; first < tokens; first += LANES) {
            vec square[LANES];
            UNROLLED (i, LANES)
                square[i] = t->d_b[row][first + i];
            vec_transpose(square);
            UNROLLED (i, LANES - 1)
                square[0] += square[i + 1];
            vec_scatter(parts, LR_F32, first, 1, tokens - first, square[0]);
        }
}

static void run_back(task *t, int64_t run, int64_t tokens) {
    const lr_selective_scan_args *g = &t->job->grads.selective_scan;
    load_tile(run ? checkpoint_tile(t, run) : state_tile(t, &t->args->state_in, &t->args->slots_in),
              t->h);
    load_run(t, run, run - 1, &g->out);
    memset(t->d_b, 0, (size_t)(2 * t->states) * sizeof *t->d_b);
    for (int v = 0; v < slice_vectors(t->channels); v++)
        column_back(t, v, tokens);
    store_tile(run_tile(&g->x, t->tokens, run, t->channels), t->run[X]);
    store_tile(run_tile(&g->dt, t->tokens, run, t->channels), t->run[DT]);
    store_tile(run_tile(&g->z, t->tokens, run, t->channels), t->run[Z]);
}

/* Returns the partial sums of the task's slice i, at the sequence's first token. */
static float *projection_parts(const task *t, int64_t i) {
    const job *j = t->job;
    const int64_t part = t->group * t->call->layout.group_slices + t->first_slice + i;
    return (float *)job_region(j, t->call->plan, PROJECTIONS) +
           part * 2 * t->states * token_count(j) + t->tokens.row * j->size.of[TIME] +
           t->tokens.begin;
}

static void backward_task(const void *shared, int64_t index, int thread) {
    const scan_call *call = shared;
    const job *j = call->job;
    const lr_selective_scan_args *g = &j->grads.selective_scan;
    task t;
    open_task(call, index, thread, &t);
    if (j->recomputes)
        FOR_ISA(scan_task_forward)(&t);
    EACH_SLICE (i, &t) {
        memset(partial(&t), 0, (size_t)(t.states + SCALARS) * sizeof(tile_row));
        load_tile(state_tile(&t, &g->state_out, &g->slots_out), t.g);
    }
    const lr_tensor *const views[] = {&t.args->x, &t.args->dt, &t.args->z, &g->out,
                                      &g->x,      &g->dt,      &g->z};
    list_streams(&t, views, COUNT_OF(views));
    for (int64_t run = runs_of(&t) - 1; run >= 0; run--) {
        const int64_t tokens = open_run(&t, run, run - 1);
        EACH_SLICE (i, &t) {
            run_back(&t, run, tokens);
            if (wants_projections(j))
                store_projections(&t, tokens, projection_parts(&t, i) + run * RUN);
        }
    }
    EACH_SLICE (i, &t) {
        store_tile(state_tile(&t, &g->state_in, &g->slots_in), t.g);
        store_tile(array_tile(job_region(j, call->plan, PARAMETERS), t.sequence, t.states + SCALARS,
                              j->size.of[CHANNELS], t.channels),
                   partial(&t));
    }
}

lr_status FOR_ISA(selective_scan_backward)(const job *j, const plan *p) {
    const lr_selective_scan_args *g = &j->grads.selective_scan;
    const int64_t *size = j->size.of;
    int64_t *bounds = job_region(j, p, BOUNDS);
    resolve_offsets(j, bounds);
    const scan_call call = run_tasks(j, p, backward_task);

    const float *projections = job_region(j, p, PROJECTIONS);
    const int64_t each = size[STATE_DIM] * token_count(j);
    if (wants_projections(j)) {
        reduce_tokens(j, bounds, &g->B, projections, call.layout.group_slices, 2 * each);
        reduce_tokens(j, bounds, &g->C, projections + each, call.layout.group_slices, 2 * each);
    }
    const float *parameters = job_region(j, p, PARAMETERS);
    const float *scalars = parameters + size[STATE_DIM] * size[CHANNELS];
    const int64_t pitch = (size[STATE_DIM] + SCALARS) * size[CHANNELS];
    reduce_parameter(j, &g->A, parameters, size[SEQUENCES], pitch);
    reduce_parameter(j, &g->D, scalars + SKIP * size[CHANNELS], size[SEQUENCES], pitch);
    reduce_parameter(j, &g->dt_bias, scalars + BIAS * size[CHANNELS], size[SEQUENCES], pitch);
    return LR_OK;
}
