/* What both passes of the selective scan share on the CPU. A task owns some slices of one group's
 * channels over one sequence, a channel to a lane. Its slices take turns at each run, so that they
 * share B and C, and the pages that their rows lie in. It takes a vector of channels and a block of
 * the state's elements through a run at a time:
 *
 *     h = exp2(step rate) h + step x B;   y += h C */
#ifndef BACKEND_CPU_OPS_SELECTIVE_SCAN_H
#define BACKEND_CPU_OPS_SELECTIVE_SCAN_H

#include "backend_cpu/lookahead.h"
#include "backend_cpu/strips.h"

enum { BOUNDS, SCRATCH, PARAMETERS, PROJECTIONS };
enum { X, DT, Z, OUTPUT, TENSORS }; /* backward has the gradient of out, and then of the others */
enum { SKIP, BIAS, SCALARS };

enum { BLOCK = 4 }; /* elements of the state that go through a run together, in registers */

enum {
    MAX_SLICES = 8,
    TASK_BYTES = 1 << 18, /* of a task's slices, which stay in the second-level cache */
};

typedef struct {
    const job *job;
    const plan *plan;
    int64_t width; /* of a slice */
    int64_t group_slices;
    int64_t group_tasks;
} scan_call;

typedef struct {
    const scan_call *call;
    const job *job;
    const lr_selective_scan_args *args;
    int64_t sequence;
    int64_t group;
    int64_t states;
    span tokens;
    int64_t first_slice; /* in the group */
    int64_t slices;
    strip_row run[TENSORS][RUN];
    lookahead next;          /* for tensors with adjacent channels */
    strip upcoming[TENSORS]; /* for the others */
    int64_t prefetched;      /* of their RUN parts */
    /* In the thread's scratch: */
    strip_row *b; /* [states], with a run's tokens in place of channels */
    strip_row *c;
    vec (*d_b)[RUN]; /* [states]: these add up over a slice's vectors */
    vec (*d_c)[RUN]; /* [states], directly after those */
    strip_row *slice_rows;
    /* The slice whose turn it is, and its part of those rows: */
    slice channels;
    strip_row *scalars; /* [SCALARS] */
    vec *rate_bound;    /* on the rates' magnitudes, or NaN */
    strip_row *rate;    /* [states]: A log2(e) */
    strip_row *h;       /* [states] */
    strip_row *g;       /* [states]: the gradient of h, and after it those of the parameters */
} task;

static inline int64_t group_channels(const job *j) {
    return j->size.of[CHANNELS] / j->size.of[GROUPS];
}

static inline int64_t rows_shared(const job *j) {
    return 2 * j->size.of[STATE_DIM] * (j->backward ? 1 + RUN / STRIP_VECTORS : 1);
}

static inline int64_t rows_per_slice(const job *j) {
    return (2 * j->size.of[STATE_DIM] + SCALARS) * (j->backward ? 2 : 1) + 1;
}

static inline int64_t most_slices(const job *j) {
    const int64_t fitting = TASK_BYTES / (rows_per_slice(j) * (int64_t)sizeof(strip_row));
    return max64(min64(min64(fitting, MAX_SLICES), ceil_div(group_channels(j), STRIP_CHANNELS)), 1);
}

static inline int64_t scratch_bytes(const job *j) {
    return (rows_shared(j) + most_slices(j) * rows_per_slice(j)) * (int64_t)sizeof(strip_row);
}

static inline int64_t token_count(const job *j) {
    return j->size.of[BATCH] * j->size.of[TIME];
}

static inline bool wants_projections(const job *j) {
    return j->grads.selective_scan.B.dtype || j->grads.selective_scan.C.dtype;
}

static inline void turn_to_slice(task *t, int64_t i) {
    const int64_t within = (t->first_slice + i) * t->call->width;
    t->channels = (slice){t->group * group_channels(t->job) + within,
                          min64(group_channels(t->job) - within, t->call->width)};
    t->scalars = t->slice_rows + i * rows_per_slice(t->job);
    t->rate_bound = t->scalars[SCALARS];
    t->rate = t->scalars + SCALARS + 1;
    t->h = t->rate + t->states;
    t->g = t->h + t->states;
}

#define EACH_SLICE(i, t) for (int64_t i = 0; i < (t)->slices && (turn_to_slice(t, i), true); i++)

static inline void load_parameters(const task *t) {
    load_strip(parameter_strip(&t->args->D, t->channels), &t->scalars[SKIP]);
    load_strip(parameter_strip(&t->args->dt_bias, t->channels), &t->scalars[BIAS]);
    load_strip(parameter_strip(&t->args->A, t->channels), t->rate);
    for (int v = 0; v < slice_vectors(t->channels); v++) {
        vec bound = {0};
        for (int64_t n = 0; n < t->states; n++) {
            t->rate[n][v] = vec_finite_decay(t->rate[n][v] * LOG2_E);
            bound = vec_select((vec_mask)vec_abs(t->rate[n][v]) > (vec_mask)bound,
                               vec_abs(t->rate[n][v]), bound);
        }
        t->rate_bound[v] = bound;
    }
}

static inline void open_task(const scan_call *call, int64_t index, int thread, task *t) {
    const job *j = call->job;
    const int64_t within = index % call->group_tasks;
    t->call = call;
    t->job = j;
    t->args = &j->args.selective_scan;
    t->sequence = index / call->group_tasks / j->size.of[GROUPS];
    t->group = index / call->group_tasks % j->size.of[GROUPS];
    t->states = j->size.of[STATE_DIM];
    t->tokens = sequence_span(j, job_region(j, call->plan, BOUNDS), t->sequence);
    t->first_slice = within * call->group_slices / call->group_tasks;
    t->slices = (within + 1) * call->group_slices / call->group_tasks - t->first_slice;
    t->b = (strip_row *)((char *)job_region(j, call->plan, SCRATCH) + thread * scratch_bytes(j));
    t->c = t->b + t->states;
    t->d_b = (vec(*)[RUN])(t->c + t->states);
    t->d_c = j->backward ? t->d_b + t->states : NULL;
    t->slice_rows = t->b + rows_shared(j);
    EACH_SLICE (i, t)
        load_parameters(t);
}

static inline strip state_strip(const task *t, const lr_tensor *pool, const lr_tensor *slots) {
    return make_strip(sequence_state(pool, slots, t->sequence), pool->dtype, t->states,
                      pool->strides[2], t->channels, pool->strides[1]);
}

/* The state before a run that is not the first. */
static inline strip checkpoint_strip(const task *t, int64_t run) {
    const int64_t number = t->tokens.row * t->job->size.of[TIME] + t->tokens.begin;
    return array_strip(view_start(&t->job->saved), number / RUN + run - 1, t->states,
                       t->job->size.of[CHANNELS], t->channels);
}

static inline int64_t runs_of(const task *t) {
    return ceil_div(t->tokens.end - t->tokens.begin, RUN);
}

static inline strip projection_strip(const task *t, const lr_tensor *view, int64_t first,
                                     int64_t tokens) {
    return make_strip(element_at(view, t->tokens.row, first, t->group), view->dtype, t->states,
                      view->strides[3], (slice){0, tokens}, view->strides[1]);
}

static inline void list_streams(task *t, const lr_tensor *const *views, int count) {
    t->next = (lookahead){.tokens = t->tokens};
    for (int v = 0; v < count; v++)
        EACH_SLICE (i, t)
            if (view_has_dense_rows(views[v]))
                add_stream(&t->next, views[v], t->channels.first, 0, t->channels.count);
}

/* Loads a run's B and C, and returns its tokens. */
static inline int64_t open_run(task *t, int64_t run, int64_t next) {
    look_ahead(&t->next, t->tokens.begin + next * RUN, RUN);
    const int64_t first = t->tokens.begin + run * RUN;
    const int64_t tokens = min64(t->tokens.end - first, RUN);
    load_strip(projection_strip(t, &t->args->B, first, tokens), t->b);
    load_strip(projection_strip(t, &t->args->C, first, tokens), t->c);
    return tokens;
}

/* Loads the slice's inputs in a run, and notes where run `next` lies. */
static inline void load_run(task *t, int64_t run, int64_t next, const lr_tensor *output) {
    const lr_tensor *tensors[TENSORS] = {&t->args->x, &t->args->dt, &t->args->z, output};
    t->prefetched = RUN;
    for (int i = 0; i < TENSORS; i++) {
        if (i != OUTPUT || t->job->backward)
            load_strip(run_strip(tensors[i], t->tokens, run, t->channels), t->run[i]);
        t->upcoming[i].data = NULL;
        if (!view_has_dense_rows(tensors[i])) {
            t->upcoming[i] = run_strip(tensors[i], t->tokens, next, t->channels);
            t->prefetched = 0;
        }
    }
}

/* One vector of channels over a run. */
typedef struct {
    int v;
    int64_t tokens;
    bool moderate; /* every step times every rate is */
    vec step[RUN];
    vec input[RUN]; /* step x */
    vec y[RUN];
    /* Backward alone: */
    vec d_y[RUN];
    vec d_input[RUN];
    vec d_step[RUN]; /* through the decay, over ln(2) */
    vec before[RUN][BLOCK];
    vec decay[RUN][BLOCK];
} column;

static inline void open_column(const task *t, int v, int64_t tokens, column *c) {
    vec_mask moderate = ~(vec_mask){0};
    c->v = v;
    c->tokens = tokens;
    for (int64_t i = 0; i < tokens; i++) {
        const vec raw = t->run[DT][i][v] + t->scalars[BIAS][v];
        c->step[i] = t->args->dt_softplus ? vec_softplus(raw) : raw;
        c->input[i] = c->step[i] * t->run[X][i][v];
        c->y[i] = t->scalars[SKIP][v] * t->run[X][i][v];
        moderate &= vec_abs(c->step[i]) * t->rate_bound[v] < (float)MODERATE;
    }
    c->moderate = true;
    UNROLLED (lane, LANES)
        c->moderate &= moderate[lane] != 0;
}

/* Takes `count` elements from n on through the run, in registers. Backward also `traces` them. */
INLINE void advance_as(bool moderate, task *t, column *c, int64_t n, int count, bool traces) {
    vec(*d_c)[RUN] = t->d_c;
    const float *b = (const float *)(t->b + n);
    const float *read = (const float *)(t->c + n);
    vec rate[BLOCK];
    vec h[BLOCK];
    UNROLLED (k, count) {
        rate[k] = t->rate[n + k][c->v];
        h[k] = t->h[n + k][c->v];
    }
    for (int64_t i = 0, tokens = c->tokens; i < tokens; i++) {
        if (i % 4 == 0)
            fetch_share(&t->next);
        const vec step = c->step[i];
        vec y = c->y[i];
        vec decays[BLOCK];
        if (moderate)
            vec_exp2_moderate(step, rate, count, decays);
        UNROLLED (k, count) {
            const vec decay = moderate ? decays[k] : vec_exp2(step * rate[k]);
            if (traces) {
                c->before[i][k] = h[k];
                c->decay[i][k] = decay;
            }
            h[k] = vec_fma(decay, h[k], c->input[i] * b[k * STRIP_CHANNELS + i]);
            y = vec_fma(h[k], vec_splat(read[k * STRIP_CHANNELS + i]), y);
            if (traces)
                d_c[n + k][i] = vec_fma(c->d_y[i], h[k], d_c[n + k][i]);
        }
        c->y[i] = y;
    }
    UNROLLED (k, count)
        t->h[n + k][c->v] = h[k];
}

INLINE void advance(task *t, column *c, int64_t n, int count, bool traces) {
    const int64_t progress = (c->v * t->states + n + count) * RUN;
    for (; t->prefetched * slice_vectors(t->channels) * t->states < progress; t->prefetched++)
        UNROLLED (tensor, TENSORS)
            prefetch_part(&t->upcoming[tensor], t->prefetched);
    if (c->moderate)
        advance_as(true, t, c, n, count, traces);
    else
        advance_as(false, t, c, n, count, traces);
}

static inline scan_call run_tasks(const job *j, const plan *p, int64_t width,
                                  task_function *function) {
    const int64_t slices = ceil_div(group_channels(j), width);
    const int64_t most = view_has_dense_rows(&j->args.selective_scan.x) ? most_slices(j) : 1;
    const scan_call call = {j, p, width, slices, count_tasks(j, j->size.of[GROUPS], slices, most)};
    parallel_for(j->device->threads, j->size.of[SEQUENCES] * j->size.of[GROUPS] * call.group_tasks,
                 false, function, &call);
    return call;
}

/* In a backward call the outputs are absent, and this fills the checkpoints alone. */
void FOR_ISA(scan_walk)(task *t);

#endif
