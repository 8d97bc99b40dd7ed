/* What both passes of the selective scan share on the CPU. A task owns a slice of one group's
 * channels over one sequence, a channel to a lane, and keeps their state in the first-level cache.
 * It takes a vector of channels and a block of the state's elements through a run at a time:
 *
 *     h = exp2(step rate) h + step x B;   y += h C */
#ifndef BACKEND_CPU_OPS_SELECTIVE_SCAN_H
#define BACKEND_CPU_OPS_SELECTIVE_SCAN_H

#include "backend_cpu/strips.h"

enum { BOUNDS, SCRATCH, PARAMETERS, PROJECTIONS };
enum { X, DT, Z, OUTPUT, TENSORS }; /* backward has the gradient of out, and then of the others */
enum { SKIP, BIAS, SCALARS };

enum { BLOCK = 4 }; /* elements of the state that go through a run together, in registers */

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
    strip_row rate_bound; /* on their magnitudes, or NaN */
    strip_row run[TENSORS][RUN];
    strip upcoming[TENSORS];
    int64_t prefetched; /* of their RUN parts */
    /* In the thread's scratch: */
    strip_row *rate; /* [states]: A log2(e) */
    strip_row *h;    /* [states] */
    strip_row *b;    /* [states], with a run's tokens in place of channels */
    strip_row *c;
    strip_row *rest;
} task;

static inline int64_t scratch_bytes(const job *j) {
    const int64_t states = j->size.of[STATE_DIM];
    int64_t vectors = 4 * states * STRIP_VECTORS;
    if (j->backward)
        vectors += (2 * states + SCALARS) * STRIP_VECTORS + 2 * states * RUN;
    return round_up(vectors * (int64_t)sizeof(vec), WORKSPACE_ALIGNMENT);
}

static inline int64_t group_channels(const job *j) {
    return j->size.of[CHANNELS] / j->size.of[GROUPS];
}

static inline int64_t token_count(const job *j) {
    return j->size.of[BATCH] * j->size.of[TIME];
}

static inline bool wants_projections(const job *j) {
    return j->grads.selective_scan.B.dtype || j->grads.selective_scan.C.dtype;
}

static inline void open_task(const scan_call *call, int64_t index, int thread, task *t) {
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
    t->b = t->h + t->states;
    t->c = t->b + t->states;
    t->rest = t->c + t->states;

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
    return divide_up(t->tokens.end - t->tokens.begin, RUN);
}

static inline strip projection_strip(const task *t, const lr_tensor *view, int64_t first,
                                     int64_t tokens) {
    return make_strip(element_at(view, t->tokens.row, first, t->group), view->dtype, t->states,
                      view->strides[3], (slice){0, tokens}, view->strides[1]);
}

/* Loads a run's inputs, notes where run `next` lies, and returns the tokens. */
static inline int64_t load_run(task *t, int64_t run, int64_t next, const lr_tensor *output) {
    const lr_tensor *tensors[TENSORS] = {&t->args->x, &t->args->dt, &t->args->z, output};
    const int64_t first = t->tokens.begin + run * RUN;
    const int64_t tokens = least(t->tokens.end - first, RUN);
    t->prefetched = 0;
    for (int i = 0; i < TENSORS; i++) {
        if (i != OUTPUT || t->job->backward)
            load_strip(run_strip(tensors[i], t->tokens, run, t->channels), t->run[i]);
        t->upcoming[i] = run_strip(tensors[i], t->tokens, next, t->channels);
    }
    load_strip(projection_strip(t, &t->args->B, first, tokens), t->b);
    load_strip(projection_strip(t, &t->args->C, first, tokens), t->c);
    return tokens;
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
INLINE void advance_as(bool moderate, const task *t, column *c, int64_t n, int count, bool traces,
                       vec (*d_c)[RUN]) {
    const float *b = (const float *)(t->b + n);
    const float *read = (const float *)(t->c + n);
    vec rate[BLOCK];
    vec h[BLOCK];
    UNROLLED (k, count) {
        rate[k] = t->rate[n + k][c->v];
        h[k] = t->h[n + k][c->v];
    }
    for (int64_t i = 0, tokens = c->tokens; i < tokens; i++) {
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

INLINE void advance(task *t, column *c, int64_t n, int count, bool traces, vec (*d_c)[RUN]) {
    const int64_t progress = (c->v * t->states + n + count) * RUN;
    for (; t->prefetched * slice_vectors(t->channels) * t->states < progress; t->prefetched++)
        UNROLLED (tensor, TENSORS)
            prefetch_part(&t->upcoming[tensor], t->prefetched);
    if (c->moderate)
        advance_as(true, t, c, n, count, traces, d_c);
    else
        advance_as(false, t, c, n, count, traces, d_c);
}

static inline scan_call run_tasks(const job *j, const plan *p, int64_t width,
                                  task_function *function) {
    const scan_call call = {j, p, width, divide_up(group_channels(j), width)};
    parallel_for(j->device->threads, j->size.of[SEQUENCES] * j->size.of[GROUPS] * call.group_slices,
                 false, function, &call);
    return call;
}

/* In a backward call the outputs are absent, and this fills the checkpoints alone. */
void FOR_ISA(scan_walk)(task *t);

#endif
