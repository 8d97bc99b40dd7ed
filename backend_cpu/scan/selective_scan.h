/* What both passes of the selective scan share on the CPU.
 *
 * A task owns some slices of one group's channels over one sequence, with one channel in each lane.
 * Its slices take turns at each run of tokens, so they share the loads of B and C, and the pages
 * that their rows lie in. The innermost loop takes one vector of channels and a block of the
 * state's elements through a run:
 *
 *     h = exp2(step rate) h + step x B;   y += h C */
#ifndef BACKEND_CPU_SCAN_SELECTIVE_SCAN_H
#define BACKEND_CPU_SCAN_SELECTIVE_SCAN_H

#include "backend_cpu/common/sequences.h"
#include "backend_cpu/primitives/prefetcher.h"
#include "backend_cpu/runtime/threads.h"
#include "backend_cpu/scan/passes.h"
#include "backend_cpu/scan/run_tiles.h"

enum { BOUNDS, SCRATCH, PARAMETERS, PROJECTIONS };
/* In the backward pass, OUTPUT holds the gradient of out, and the others are overwritten by
 * theirs. */
enum { X, DT, Z, OUTPUT, TENSORS };
enum { SKIP, BIAS, SCALARS };

/* This many elements of the state go through a run together, in registers. */
enum { BLOCK = 4 };

enum {
    MAX_SLICES = 8,
    /* A task's slices take at most this much, so they stay in the second-level cache. */
    TASK_BYTES = 1 << 18,
};

typedef struct {

    /* The channels in a slice. */
    int64_t width;
    int64_t group_slices;
    int64_t group_tasks;
} scan_layout;

typedef struct {
    const job *job;
    const plan *plan;
    scan_layout layout;
} scan_call;

typedef struct {
    const scan_call *call;
    const job *job;
    const lr_selective_scan_args *args;
    int64_t sequence;
    int64_t group;
    int64_t states;
    span tokens;
    /* Slices are counted within the group. */
    int64_t first_slice;
    int64_t slices;
    tile_row run[TENSORS][RUN];
    /* This prefetches the tensors whose channels are adjacent. */
    prefetcher next;
    /* These are the next tiles of the other tensors. */
    tile_view upcoming[TENSORS];
    /* How many of those tiles' RUN parts have been asked for. */
    int64_t prefetched;
    /* These arrays are in the thread's scratch memory. */
    /* [states]. Here a row holds a run's tokens, and not channels. */
    tile_row *b;
    tile_row *c;
    /* [states], summed over a slice's vectors. */
    vec (*d_b)[RUN];
    /* [states], directly after d_b. */
    vec (*d_c)[RUN];
    tile_row *slice_rows;
    /* The current slice, and its part of slice_rows. */
    slice channels;
    tile_row *scalars; /* [SCALARS] */
    /* The largest magnitude among the rates, or NaN. */
    vec *rate_bound;
    tile_row *rate; /* [states]: A log2(e) */
    tile_row *h;    /* [states] */
    /* [states]: the gradient of h. Those of the parameters follow it. */
    tile_row *g;
} task;

static inline int64_t group_channels(const job *j) {
    return j->size.of[CHANNELS] / j->size.of[GROUPS];
}

static inline int64_t rows_shared(const job *j) {
    return 2 * j->size.of[STATE_DIM] * (j->backward ? 1 + RUN / TILE_VECTORS : 1);
}

static inline int64_t rows_per_slice(const job *j) {
    return (2 * j->size.of[STATE_DIM] + SCALARS) * (j->backward ? 2 : 1) + 1;
}

static inline int64_t most_slices(const job *j) {
    const int64_t fitting = TASK_BYTES / (rows_per_slice(j) * (int64_t)sizeof(tile_row));
    return max64(min64(min64(fitting, MAX_SLICES), ceil_div(group_channels(j), TILE_CHANNELS)), 1);
}

static inline int64_t scratch_bytes(const job *j) {
    return (rows_shared(j) + most_slices(j) * rows_per_slice(j)) * (int64_t)sizeof(tile_row);
}

static inline int64_t token_count(const job *j) {
    return j->size.of[BATCH] * j->size.of[TIME];
}

static inline bool wants_projections(const job *j) {
    return j->grads.selective_scan.B.dtype || j->grads.selective_scan.C.dtype;
}

static inline void turn_to_slice(task *t, int64_t i) {
    const int64_t within = (t->first_slice + i) * t->call->layout.width;
    t->channels = (slice){t->group * group_channels(t->job) + within,
                          min64(group_channels(t->job) - within, t->call->layout.width)};
    t->scalars = t->slice_rows + i * rows_per_slice(t->job);
    t->rate_bound = t->scalars[SCALARS];
    t->rate = t->scalars + SCALARS + 1;
    t->h = t->rate + t->states;
    t->g = t->h + t->states;
}

#define EACH_SLICE(i, t) for (int64_t i = 0; i < (t)->slices && (turn_to_slice(t, i), true); i++)

static inline void load_parameters(const task *t) {
    load_tile(parameter_tile(&t->args->D, t->channels), &t->scalars[SKIP]);
    load_tile(parameter_tile(&t->args->dt_bias, t->channels), &t->scalars[BIAS]);
    load_tile(parameter_tile(&t->args->A, t->channels), t->rate);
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
    const int64_t within = index % call->layout.group_tasks;
    t->call = call;
    t->job = j;
    t->args = &j->args.selective_scan;
    t->sequence = index / call->layout.group_tasks / j->size.of[GROUPS];
    t->group = index / call->layout.group_tasks % j->size.of[GROUPS];
    t->states = j->size.of[STATE_DIM];
    t->tokens = sequence_span(j, job_region(j, call->plan, BOUNDS), t->sequence);
    t->first_slice = within * call->layout.group_slices / call->layout.group_tasks;
    t->slices =
        (within + 1) * call->layout.group_slices / call->layout.group_tasks - t->first_slice;
    t->b = (tile_row *)((char *)job_region(j, call->plan, SCRATCH) + thread * scratch_bytes(j));
    t->c = t->b + t->states;
    t->d_b = (vec(*)[RUN])(t->c + t->states);
    t->d_c = j->backward ? t->d_b + t->states : NULL;
    t->slice_rows = t->b + rows_shared(j);
    EACH_SLICE (i, t)
        load_parameters(t);
}

static inline tile_view state_tile(const task *t, const lr_tensor *pool, const lr_tensor *slots) {
    return make_tile(sequence_state(pool, slots, t->sequence), pool->dtype, t->states,
                     pool->strides[2], t->channels, pool->strides[1]);
}

/* Returns the checkpoint before a run, which must not be the sequence's first. */
static inline tile_view checkpoint_tile(const task *t, int64_t run) {
    const int64_t number = t->tokens.row * t->job->size.of[TIME] + t->tokens.begin;
    return array_tile(view_start(&t->job->saved), number / RUN + run - 1, t->states,
                      t->job->size.of[CHANNELS], t->channels);
}

static inline int64_t runs_of(const task *t) {
    return ceil_div(t->tokens.end - t->tokens.begin, RUN);
}

static inline tile_view projection_tile(const task *t, const lr_tensor *view, int64_t first,
                                        int64_t tokens) {
    return make_tile(element_at(view, t->tokens.row, first, t->group), view->dtype, t->states,
                     view->strides[3], (slice){0, tokens}, view->strides[1]);
}

static inline void list_streams(task *t, const lr_tensor *const *views, int count) {
    t->next = (prefetcher){.tokens = t->tokens};
    for (int v = 0; v < count; v++)
        EACH_SLICE (i, t)
            if (view_has_dense_rows(views[v]))
                add_stream(&t->next, views[v], t->channels.first, 0, t->channels.count);
}

/* Loads a run's B and C, and returns the number of its tokens. */
static inline int64_t open_run(task *t, int64_t run, int64_t next) {
    start_prefetch(&t->next, t->tokens.begin + next * RUN, RUN);
    const int64_t first = t->tokens.begin + run * RUN;
    const int64_t tokens = min64(t->tokens.end - first, RUN);
    load_tile(projection_tile(t, &t->args->B, first, tokens), t->b);
    load_tile(projection_tile(t, &t->args->C, first, tokens), t->c);
    return tokens;
}

/* Loads the slice's inputs for one run, and notes where run `next` lies, for prefetching. */
static inline void load_run(task *t, int64_t run, int64_t next, const lr_tensor *output) {
    const lr_tensor *tensors[TENSORS] = {&t->args->x, &t->args->dt, &t->args->z, output};
    t->prefetched = RUN;
    for (int i = 0; i < TENSORS; i++) {
        if (i != OUTPUT || t->job->backward)
            load_tile(run_tile(tensors[i], t->tokens, run, t->channels), t->run[i]);
        t->upcoming[i].data = NULL;
        if (!view_has_dense_rows(tensors[i])) {
            t->upcoming[i] = run_tile(tensors[i], t->tokens, next, t->channels);
            t->prefetched = 0;
        }
    }
}

/* One vector of channels over a run. */
typedef struct {
    int v;
    int64_t tokens;
    /* Every step times every rate is below MODERATE in magnitude. */
    bool moderate;
    vec step[RUN];
    vec input[RUN]; /* step x */
    vec y[RUN];
    /* Only the backward pass uses the rest. */
    vec d_y[RUN];
    vec d_input[RUN];
    /* The step's gradient through the decay, divided by ln(2). */
    vec d_step[RUN];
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

/* Takes `count` elements of the state, from n on, through the run in registers. With `traces`, it
 * also records what the backward pass needs. */
INLINE void run_forward_as(bool moderate, task *t, column *c, int64_t n, int count, bool traces) {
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
            prefetch_share(&t->next);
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
            h[k] = vec_fma(decay, h[k], c->input[i] * b[k * TILE_CHANNELS + i]);
            y = vec_fma(h[k], vec_splat(read[k * TILE_CHANNELS + i]), y);
            if (traces)
                d_c[n + k][i] = vec_fma(c->d_y[i], h[k], d_c[n + k][i]);
        }
        c->y[i] = y;
    }
    UNROLLED (k, count)
        t->h[n + k][c->v] = h[k];
}

INLINE void run_forward(task *t, column *c, int64_t n, int count, bool traces) {
    const int64_t progress = (c->v * t->states + n + count) * RUN;
    for (; t->prefetched * slice_vectors(t->channels) * t->states < progress; t->prefetched++)
        UNROLLED (tensor, TENSORS)
            prefetch_part(&t->upcoming[tensor], t->prefetched);
    if (c->moderate)
        run_forward_as(true, t, c, n, count, traces);
    else
        run_forward_as(false, t, c, n, count, traces);
}

static inline scan_call run_tasks(const job *j, const plan *p, task_function *function) {
    scan_call call = {.job = j, .plan = p};
    LOAD_CHOICE(p, call.layout);
    parallel_for(j->device->threads,
                 j->size.of[SEQUENCES] * j->size.of[GROUPS] * call.layout.group_tasks, false,
                 function, &call);
    return call;
}

/* Runs a task forwards. In a backward call the outputs are absent, so it only stores the
 * checkpoints. */
void FOR_ISA(scan_task_forward)(task *t);

#endif
