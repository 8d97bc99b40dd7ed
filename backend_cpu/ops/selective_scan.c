/* The selective scan on the CPU. A task owns a slice of one group's channels over one sequence, a
 * channel to a lane, and keeps their state in the first-level cache:
 *
 *     h = exp2(step rate) h + step x B;   y += h C
 *
 * Backward takes the runs from the last. It recomputes each from its checkpoint, a vector of
 * channels at a time, and goes back through it with g, the gradient of h:
 *
 *     g += d_y C;   d_input += g B;   d_B += g input;   d_C += d_y h
 *     g *= decay;   d_step += g h_before A;   d_A += g h_before step
 *
 * Sums over channels and sequences are left in parts for a fold. Tensors are read once a pass. */
#include "backend_cpu/strips.h"

enum { BOUNDS, SCRATCH, PARAMETERS, PROJECTIONS };
enum { X, DT, Z, OUTPUT, TENSORS }; /* backward has the gradient of out, and then of the others */
enum { SKIP, BIAS, SCALARS };

typedef struct {
    const job *job;
    const plan *plan;
    int64_t width; /* of a slice */
    int64_t group_slices;
} scan_call;

typedef struct {
    const job *job;
    const lr_selective_scan_args *args;
    int64_t sequence;
    int64_t group;
    int64_t states;
    span tokens;
    slice channels;
    strip_row scalars[SCALARS];
    strip_row run[TENSORS][RUN];
    strip upcoming[TENSORS];
    /* In the thread's scratch: */
    strip_row *rate; /* [states]: A log2(e) */
    strip_row *h;    /* [states] */
    float *b;        /* [RUN][padded states] */
    float *c;
    vec *rest;
} task;

/* What backward keeps of one element at one token, for the vector of channels in hand. */
typedef struct {
    vec before;
    vec decay;
    vec d_b; /* these two add up over the slice's vectors */
    vec d_c;
} trace;

static int64_t scratch_bytes(const job *j) {
    const int64_t states = j->size.of[STATE_DIM];
    int64_t vectors = 2 * states * STRIP_VECTORS + 2 * divide_up(states, LANES) * RUN;
    if (j->backward)
        vectors += (2 * states + SCALARS) * STRIP_VECTORS + (4 * RUN + 1) * states;
    return round_up(vectors * (int64_t)sizeof(vec), WORKSPACE_ALIGNMENT);
}

static int64_t group_channels(const job *j) {
    return j->size.of[CHANNELS] / j->size.of[GROUPS];
}

static int64_t token_count(const job *j) {
    return j->size.of[BATCH] * j->size.of[TIME];
}

static bool wants_projections(const job *j) {
    return j->grads.selective_scan.B.dtype || j->grads.selective_scan.C.dtype;
}

lr_status FOR_ISA(selective_scan_plan)(const job *j, plan *p) {
    const int64_t *size = j->size.of;
    const int64_t row = size[CHANNELS] * (int64_t)sizeof(float);
    const int64_t slices = size[GROUPS] * divide_up(group_channels(j), STRIP_CHANNELS);
    const int64_t most_tasks = capped_product(size[SEQUENCES], size[CHANNELS]);
    p->name = "runs";
    p->saved_bytes = capped_product(token_count(j) / RUN, size[STATE_DIM] * row);
    p->region[BOUNDS] = plan_offsets(j, p);
    p->region[SCRATCH] = plan_reserve(p, least(j->device->threads, most_tasks), scratch_bytes(j));
    p->region[PARAMETERS] =
        plan_reserve(p, j->backward ? size[SEQUENCES] : 0, (size[STATE_DIM] + SCALARS) * row);
    p->region[PROJECTIONS] = plan_reserve(p, wants_projections(j) ? token_count(j) : 0,
                                          2 * slices * size[STATE_DIM] * (int64_t)sizeof(float));
    return LR_OK;
}

static void open_task(const scan_call *call, int64_t index, int thread, task *t) {
    const job *j = call->job;
    const int64_t within = index % call->group_slices * call->width;
    t->job = j;
    t->args = &j->args.selective_scan;
    t->sequence = index / call->group_slices / j->size.of[GROUPS];
    t->group = index / call->group_slices % j->size.of[GROUPS];
    t->states = j->size.of[STATE_DIM];
    t->tokens = sequence_span(j, job_region(j, call->plan, BOUNDS), t->sequence);
    t->channels = (slice){t->group * group_channels(j) + within,
                          least(group_channels(j) - within, call->width)};
    t->rate = (strip_row *)((char *)job_region(j, call->plan, SCRATCH) + thread * scratch_bytes(j));
    t->h = t->rate + t->states;
    t->b = (float *)(t->h + t->states);
    t->c = t->b + RUN * round_up(t->states, LANES);
    t->rest = (vec *)(t->c + RUN * round_up(t->states, LANES));

    load_strip(parameter_strip(&t->args->D, t->channels), &t->scalars[SKIP]);
    load_strip(parameter_strip(&t->args->dt_bias, t->channels), &t->scalars[BIAS]);
    load_strip(parameter_strip(&t->args->A, t->channels), t->rate);
    for (int64_t n = 0; n < t->states; n++)
        for (int v = 0; v < slice_vectors(t->channels); v++)
            t->rate[n][v] = vec_finite_decay(t->rate[n][v] * LOG2_E);
}

static strip state_strip(const task *t, const lr_tensor *pool, const lr_tensor *slots) {
    return make_strip(sequence_state(pool, slots, t->sequence), pool->dtype, t->states,
                      pool->strides[2], t->channels, pool->strides[1]);
}

/* The state before a run that is not the first. */
static strip checkpoint_strip(const task *t, int64_t run) {
    const int64_t number = t->tokens.row * t->job->size.of[TIME] + t->tokens.begin;
    return array_strip(view_start(&t->job->saved), number / RUN + run - 1, t->states,
                       t->job->size.of[CHANNELS], t->channels);
}

static int64_t runs_of(const task *t) {
    return divide_up(t->tokens.end - t->tokens.begin, RUN);
}

static void load_projection(const task *t, const lr_tensor *view, int64_t first, int64_t tokens,
                            float *to) {
    for (int64_t i = 0; i < tokens; i++) {
        const void *from = element_at(view, t->tokens.row, first + i, t->group);
        for (int64_t n = 0; n < t->states; n += LANES, to += LANES)
            vec_store(to, vec_gather(from, view->dtype, n * view->strides[3], view->strides[3],
                                     t->states - n));
    }
}

/* Loads a run's inputs, notes where run `next` lies, and returns the tokens. */
static int64_t load_run(task *t, int64_t run, int64_t next, const lr_tensor *output) {
    const lr_tensor *tensors[TENSORS] = {&t->args->x, &t->args->dt, &t->args->z, output};
    const int64_t first = t->tokens.begin + run * RUN;
    const int64_t tokens = least(t->tokens.end - first, RUN);
    for (int i = 0; i < TENSORS; i++) {
        if (i != OUTPUT || t->job->backward)
            load_strip(run_strip(tensors[i], t->tokens, run, t->channels), t->run[i]);
        t->upcoming[i] = run_strip(tensors[i], t->tokens, next, t->channels);
    }
    load_projection(t, &t->args->B, first, tokens, t->b);
    load_projection(t, &t->args->C, first, tokens, t->c);
    return tokens;
}

INLINE vec step_at(const task *t, int64_t i, int v) {
    const vec raw = t->run[DT][i][v] + t->scalars[BIAS][v];
    return t->args->dt_softplus ? vec_softplus(raw) : raw;
}

static void forward_token(task *t, int64_t i) {
    const int vectors = slice_vectors(t->channels);
    const int64_t states = t->states;
    const float *b = t->b + i * round_up(states, LANES);
    const float *c = t->c + i * round_up(states, LANES);
    strip_row *restrict h = t->h;
    const strip_row *restrict rate = t->rate;
    strip_row step;
    for (int v = 0; v < vectors; v++)
        step[v] = step_at(t, i, v);
    for (int v = 0; v < vectors; v++) {
        const vec input = step[v] * t->run[X][i][v];
        vec y = t->scalars[SKIP][v] * t->run[X][i][v];
        for (int64_t n = 0; n < states; n++) {
            h[n][v] = vec_fma(vec_exp2(step[v] * rate[n][v]), h[n][v], input * b[n]);
            y = vec_fma(h[n][v], vec_splat(c[n]), y);
        }
        t->run[OUTPUT][i][v] = y;
    }
    for (int v = 0; v < vectors && t->args->z.dtype; v++)
        t->run[OUTPUT][i][v] *= t->run[Z][i][v] * vec_sigmoid(t->run[Z][i][v]);
}

/* In a backward call the outputs are absent, and this fills the checkpoints alone. */
static void walk_forward(task *t) {
    const lr_selective_scan_args *a = t->args;
    load_strip(state_strip(t, &a->state_in, &a->slots_in), t->h);
    for (int64_t run = 0; run < runs_of(t); run++) {
        if (run && t->job->saved.dtype)
            store_strip(checkpoint_strip(t, run), t->h);
        const int64_t tokens = load_run(t, run, run + 1, &a->out);
        for (int64_t i = 0; i < tokens; i++) {
            UNROLLED (tensor, TENSORS)
                prefetch_part(&t->upcoming[tensor], i);
            forward_token(t, i);
        }
        store_strip(run_strip(&a->out, t->tokens, run, t->channels), t->run[OUTPUT]);
    }
    store_strip(state_strip(t, &a->state_out, &a->slots_out), t->h);
}

static void forward_task(const void *shared, int64_t index, int thread) {
    task t;
    open_task(shared, index, thread, &t);
    walk_forward(&t);
}

typedef struct {
    strip_row *g;       /* [states] */
    strip_row *partial; /* [states + SCALARS]: the gradients of A, D and dt_bias */
    trace *traces;      /* [RUN][states] */
    vec *of_run;        /* [states]: A's, so that a long sum adds few terms to a large one */
} tape;

/* Takes one vector of channels through a token, and returns its output before the gate. */
INLINE vec trace_token(task *t, const tape *w, int64_t i, int v, vec step, vec d_y) {
    const float *b = t->b + i * round_up(t->states, LANES);
    const float *c = t->c + i * round_up(t->states, LANES);
    trace *restrict at = w->traces + i * t->states;
    const vec input = step * t->run[X][i][v];
    vec y = t->scalars[SKIP][v] * t->run[X][i][v];
    for (int64_t n = 0, states = t->states; n < states; n++) {
        at[n].before = t->h[n][v];
        at[n].decay = vec_exp2(step * t->rate[n][v]);
        const vec h = vec_fma(at[n].decay, at[n].before, input * b[n]);
        at[n].d_c = vec_fma(d_y, h, at[n].d_c);
        y = vec_fma(h, vec_splat(c[n]), y);
        t->h[n][v] = h;
    }
    return y;
}

/* Writes the gradients of x and dt over them. */
INLINE void token_back(task *t, const tape *w, int64_t i, int v, vec step, vec d_y) {
    const float *b = t->b + i * round_up(t->states, LANES);
    const float *c = t->c + i * round_up(t->states, LANES);
    trace *restrict at = w->traces + i * t->states;
    const vec x = t->run[X][i][v];
    const vec input = step * x;
    vec d_input = {0};
    vec d_step = {0};
    for (int64_t n = 0, states = t->states; n < states; n++) {
        const vec g = vec_fma(d_y, vec_splat(c[n]), w->g[n][v]);
        const vec d_log_decay = g * at[n].decay * at[n].before;
        w->g[n][v] = g * at[n].decay;
        at[n].d_b = vec_fma(g, input, at[n].d_b);
        d_input = vec_fma(g, vec_splat(b[n]), d_input);
        d_step = vec_fma(d_log_decay, t->rate[n][v], d_step);
        w->of_run[n] = vec_fma(d_log_decay, step, w->of_run[n]);
    }
    d_step = vec_fma(d_input, x, d_step * LN_2);
    if (t->args->dt_softplus)
        d_step *= vec_sigmoid(t->run[DT][i][v] + t->scalars[BIAS][v]);
    t->run[DT][i][v] = d_step;
    t->run[X][i][v] = vec_fma(d_input, step, d_y * t->scalars[SKIP][v]);
}

static void vector_back(task *t, const tape *w, int64_t tokens, int v) {
    vec step[RUN];
    vec d_y[RUN];
    vec sums[SCALARS] = {0};
    for (int64_t i = 0; i < tokens; i++) {
        const vec z = t->run[Z][i][v];
        const vec open = t->args->z.dtype ? vec_sigmoid(z) : vec_splat(1);
        const vec d_open = t->run[OUTPUT][i][v] * open;
        step[i] = step_at(t, i, v);
        d_y[i] = t->args->z.dtype ? d_open * z : d_open;
        sums[SKIP] = vec_fma(d_y[i], t->run[X][i][v], sums[SKIP]);
        t->run[Z][i][v] = vec_fma(d_y[i], 1 - open, d_open);
    }
    for (int64_t i = 0; i < tokens; i++) {
        if (v < TENSORS)
            prefetch_part(&t->upcoming[v], i);
        t->run[Z][i][v] *= trace_token(t, w, i, v, step[i], d_y[i]);
    }
    memset(w->of_run, 0, (size_t)t->states * sizeof(vec));
    for (int64_t i = tokens - 1; i >= 0; i--) {
        token_back(t, w, i, v, step[i], d_y[i]);
        sums[BIAS] += t->run[DT][i][v];
    }
    for (int64_t n = 0; n < t->states + SCALARS; n++)
        w->partial[n][v] += n < t->states ? w->of_run[n] : sums[n - t->states];
}

/* Sums a run's d_b and d_c over the lanes, into `parts` [2][states][tokens] from its first token.
 */
static void store_projections(const task *t, const tape *w, int64_t tokens, float *parts) {
    for (int64_t row = 0; row < 2 * t->states; row++, parts += token_count(t->job))
        for (int64_t first = 0; first < tokens; first += LANES) {
            const trace *at = w->traces + first * t->states + row % t->states;
            vec square[LANES];
            UNROLLED (i, LANES)
                square[i] = row < t->states ? at[i * t->states].d_b : at[i * t->states].d_c;
            vec_transpose(square);
            UNROLLED (i, LANES - 1)
                square[0] += square[i + 1];
            vec_scatter(parts, LR_F32, first, 1, tokens - first, square[0]);
        }
}

static void backward_task(const void *shared, int64_t index, int thread) {
    const scan_call *call = shared;
    const job *j = call->job;
    const lr_selective_scan_args *g = &j->grads.selective_scan;
    task t;
    open_task(call, index, thread, &t);
    if (j->recomputes)
        walk_forward(&t);
    tape w = {.g = (strip_row *)t.rest};
    w.partial = w.g + t.states;
    w.traces = (trace *)(w.partial + t.states + SCALARS);
    w.of_run = (vec *)(w.traces + RUN * t.states);
    memset(w.partial, 0, (size_t)(t.states + SCALARS) * sizeof(strip_row));
    load_strip(state_strip(&t, &g->state_out, &g->slots_out), w.g);

    const int64_t part = index % (call->group_slices * j->size.of[GROUPS]);
    const int64_t first =
        part * 2 * t.states * token_count(j) + t.tokens.row * j->size.of[TIME] + t.tokens.begin;
    for (int64_t run = runs_of(&t) - 1; run >= 0; run--) {
        load_strip(run ? checkpoint_strip(&t, run)
                       : state_strip(&t, &t.args->state_in, &t.args->slots_in),
                   t.h);
        const int64_t tokens = load_run(&t, run, run - 1, &g->out);
        memset(w.traces, 0, (size_t)(RUN * t.states) * sizeof(trace));
        for (int v = 0; v < slice_vectors(t.channels); v++)
            vector_back(&t, &w, tokens, v);
        store_strip(run_strip(&g->x, t.tokens, run, t.channels), t.run[X]);
        store_strip(run_strip(&g->dt, t.tokens, run, t.channels), t.run[DT]);
        store_strip(run_strip(&g->z, t.tokens, run, t.channels), t.run[Z]);
        if (wants_projections(j))
            store_projections(&t, &w, tokens,
                              (float *)job_region(j, call->plan, PROJECTIONS) + first + run * RUN);
    }
    store_strip(state_strip(&t, &g->state_in, &g->slots_in), w.g);
    store_strip(array_strip(job_region(j, call->plan, PARAMETERS), t.sequence, t.states + SCALARS,
                            j->size.of[CHANNELS], t.channels),
                w.partial);
}

static scan_call run_tasks(const job *j, const plan *p, int64_t width, task_function *function) {
    const scan_call call = {j, p, width, divide_up(group_channels(j), width)};
    parallel_for(j->device->threads, j->size.of[SEQUENCES] * j->size.of[GROUPS] * call.group_slices,
                 false, function, &call);
    return call;
}

lr_status FOR_ISA(selective_scan_forward)(const job *j, const plan *p) {
    const int64_t groups = j->size.of[SEQUENCES] * j->size.of[GROUPS];
    resolve_offsets(j, job_region(j, p, BOUNDS));
    if (groups)
        run_tasks(j, p, slice_width(j, group_channels(j), groups), forward_task);
    return LR_OK;
}

lr_status FOR_ISA(selective_scan_backward)(const job *j, const plan *p) {
    const lr_selective_scan_args *g = &j->grads.selective_scan;
    const int64_t *size = j->size.of;
    int64_t *bounds = job_region(j, p, BOUNDS);
    resolve_offsets(j, bounds);
    const scan_call call = run_tasks(j, p, STRIP_CHANNELS, backward_task);

    const float *projections = job_region(j, p, PROJECTIONS);
    const int64_t each = size[STATE_DIM] * token_count(j);
    if (wants_projections(j)) {
        fold_tokens(j, bounds, &g->B, projections, call.group_slices, 2 * each);
        fold_tokens(j, bounds, &g->C, projections + each, call.group_slices, 2 * each);
    }
    const float *parameters = job_region(j, p, PARAMETERS);
    const float *scalars = parameters + size[STATE_DIM] * size[CHANNELS];
    const int64_t pitch = (size[STATE_DIM] + SCALARS) * size[CHANNELS];
    fold_parameter(j, &g->A, parameters, size[SEQUENCES], pitch);
    fold_parameter(j, &g->D, scalars + SKIP * size[CHANNELS], size[SEQUENCES], pitch);
    fold_parameter(j, &g->dt_bias, scalars + BIAS * size[CHANNELS], size[SEQUENCES], pitch);
    return LR_OK;
}
