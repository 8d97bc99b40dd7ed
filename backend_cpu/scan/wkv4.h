/* What both passes of wkv4 share on the CPU. A task owns a band of slices of channels over one
 * segment, with one channel in each lane. It takes each run through all of its slices, so that a
 * page is looked up once and not by every slice.
 *
 * The running maximum is never accumulated. It is held as the key that set it and that key's age,
 * and max = key + age log_decay. It therefore does not drift, and no key is so large that the decay
 * vanishes beside it. */
#ifndef BACKEND_CPU_SCAN_WKV4_H
#define BACKEND_CPU_SCAN_WKV4_H

#include "backend_cpu/common/sequences.h"
#include "backend_cpu/runtime/threads.h"
#include "backend_cpu/scan/passes.h"
#include "backend_cpu/scan/run_tiles.h"

#include <math.h>

enum { BOUNDS, BOUNDARY_STATES, PARAMETERS };
/* In the backward pass, OUTPUT holds the gradient of out, and the others are overwritten by
 * theirs. */
enum { K, V, OUTPUT, TENSORS };
/* A pool's third row loads as a key of age 0. */
enum { NUM, DEN, KEY, AGE, SUM_ROWS };

/* A band of this many slices covers a page of f32. */
enum { MOST_SLICES = 16 };

typedef struct {
    segmentation split;
    /* The channels in a slice. */
    int64_t width;
    int64_t band_width;
    int64_t bands;
} wkv_layout;

typedef struct {
    const job *job;
    const plan *plan;
    wkv_layout layout;
    bool second_pass;
} wkv_call;

typedef struct {
    slice channels;
    tile_row log_decay;
    tile_row bonus;
    tile_row sums[SUM_ROWS];
} slice_state;

typedef struct {
    const wkv_call *call;
    const lr_wkv4_args *args;
    /* The segment's id. */
    int64_t id;
    segment segment;
    int64_t runs;
    int slices;
    slice_state of[MOST_SLICES];
    /* The current slice's tiles. */
    tile_row run[TENSORS][RUN];
    tile_view upcoming[TENSORS];
} task;

#define EACH_SLICE(m, t) for (slice_state *m = (t)->of; m < (t)->of + (t)->slices; m++)

typedef struct {
    vec num;
    vec den;
    vec key;
    vec age;
} sums;

/* Two weights in the ratio exp(lead), of which the larger is 1. */
typedef struct {
    vec past;
    vec now;
} weights;

INLINE weights weigh(vec lead) {
    const vec smaller = vec_exp_of_minus_abs(lead);
    return (weights){vec_select(lead < 0, smaller, vec_splat(1)),
                     vec_select(lead < 0, vec_splat(1), smaller)};
}

/* Appends `later`, the sums of the next `tokens` tokens, to the sums `s`. */
INLINE weights merge(sums *s, sums later, float tokens, vec log_decay) {
    const vec age = s->age + tokens;
    const vec lead = vec_fma(age - later.age, log_decay, s->key - later.key);
    const weights w = weigh(lead);
    *s = (sums){vec_fma(w.past, s->num, w.now * later.num),
                vec_fma(w.past, s->den, w.now * later.den), vec_select(lead < 0, later.key, s->key),
                vec_select(lead < 0, later.age, age)};
    return w;
}

INLINE weights step(const task *t, const slice_state *m, sums *s, int64_t i, int v) {
    return merge(s, (sums){t->run[V][i][v], vec_splat(1), t->run[K][i][v], {0}}, 1,
                 m->log_decay[v]);
}

/* Returns the weights of num and of the token's own v in its output. */
INLINE weights shares(const task *t, const slice_state *m, const sums *s, int64_t i, int v) {
    const weights w =
        weigh(vec_fma(s->age, m->log_decay[v], s->key - t->run[K][i][v]) - m->bonus[v]);
    const vec scale = 1 / vec_fma(w.past, s->den, w.now);
    return (weights){w.past * scale, w.now * scale};
}

INLINE sums get_sums(const tile_row *rows, int v) {
    return (sums){rows[NUM][v], rows[DEN][v], rows[KEY][v], rows[AGE][v]};
}

INLINE void put_sums(tile_row *rows, int v, sums s) {
    rows[NUM][v] = s.num;
    rows[DEN][v] = s.den;
    rows[KEY][v] = s.key;
    rows[AGE][v] = s.age;
}

static inline void open_task(const wkv_call *call, int64_t index, task *t) {
    const job *j = call->job;
    int64_t first = index % call->layout.bands * call->layout.band_width;
    const int64_t end = min64(first + call->layout.band_width, j->size.of[CHANNELS]);
    t->call = call;
    t->args = &j->args.wkv4;
    t->id = index / call->layout.bands;
    t->segment = find_segment(j, job_region(j, call->plan, BOUNDS), &call->layout.split, t->id);
    t->runs = ceil_div(t->segment.tokens.end - t->segment.tokens.begin, RUN);
    t->slices = (int)ceil_div(end - first, call->layout.width);
    EACH_SLICE (m, t) {
        m->channels = (slice){first, min64(end - first, call->layout.width)};
        first += call->layout.width;
        load_tile(parameter_tile(&t->args->log_decay, m->channels), &m->log_decay);
        load_tile(parameter_tile(&t->args->bonus, m->channels), &m->bonus);
        for (int v = 0; v < slice_vectors(m->channels); v++)
            m->log_decay[v] = vec_finite_decay(m->log_decay[v]);
    }
}

static inline tile_view state_tile(const task *t, const slice_state *m, const lr_tensor *pool,
                                   const lr_tensor *slots) {
    return make_tile(sequence_state(pool, slots, t->segment.sequence), pool->dtype, 3,
                     pool->strides[1], m->channels, pool->strides[2]);
}

/* Returns a boundary state. Boundary 0 follows the task's segment, and boundary -1 precedes it. */
static inline tile_view boundary_tile(const task *t, const slice_state *m, int64_t later) {
    const wkv_call *call = t->call;
    return array_tile(job_region(call->job, call->plan, BOUNDARY_STATES),
                      t->segment.number / call->layout.split.length + later, SUM_ROWS,
                      t->args->k.shape[2], m->channels);
}

/* Returns the checkpoint before a run, which must not be the sequence's first. */
static inline tile_view checkpoint_tile(const task *t, const slice_state *m, int64_t run) {
    return array_tile(view_start(&t->call->job->saved), t->segment.number / RUN + run - 1, SUM_ROWS,
                      t->args->k.shape[2], m->channels);
}

static inline void load_state(slice_state *m, tile_view from) {
    load_tile(from, m->sums);
    for (int v = 0; v < slice_vectors(m->channels); v++) {
        const sums s = get_sums(m->sums, v);
        put_sums(m->sums, v,
                 (sums){vec_select(s.den == 0, s.den, s.num),
                        s.den,
                        vec_select(s.den == 0, vec_splat(-INFINITY), s.key),
                        {0}});
    }
}

/* Rounds each maximum to a float, and rescales num and den to make up for the rounding. docs/ops.md
 * says how den is kept in range. */
static inline void round_max(const slice_state *m, const sums *s, int v, vec *num, vec *den,
                             vec *max) {
    for (int lane = 0; lane < LANES; lane++) {
        (*max)[lane] = s->den[lane] == 0 ? 0 : s->key[lane];
        if (s->age[lane] == 0)
            continue;
        const double decayed = (double)s->age[lane] * m->log_decay[v][lane];
        const float log_den = logf(fabsf(s->den[lane]));
        (*max)[lane] += (float)decayed + (fabsf(log_den) > 20 ? log_den : 0);
        const float rest = (float)((s->key[lane] - (*max)[lane]) + decayed);
        const float factor = expf(fminf(fmaxf(rest, -40 - log_den), 40 - log_den));
        (*num)[lane] *= factor;
        (*den)[lane] *= factor;
    }
}

/* Loads a run's inputs, and notes where run `next` lies, for prefetching. Returns the number of
 * tokens. */
static inline int64_t load_run(task *t, const slice_state *m, int64_t run, int64_t next,
                               const lr_tensor *output) {
    const lr_tensor *tensors[TENSORS] = {&t->args->k, &t->args->v, output};
    for (int i = 0; i < TENSORS; i++) {
        if (i != OUTPUT || t->call->job->backward)
            load_tile(run_tile(tensors[i], t->segment.tokens, run, m->channels), t->run[i]);
        t->upcoming[i] = run_tile(tensors[i], t->segment.tokens, next, m->channels);
    }
    return min64(t->segment.tokens.end - t->segment.tokens.begin - run * RUN, RUN);
}

/* Returns the number of boundaries that the task carries through. The task with a sequence's first
 * segment takes them all. */
static inline int64_t boundaries_to_carry(const task *t) {
    const job *j = t->call->job;
    const span all = sequence_span(j, job_region(j, t->call->plan, BOUNDS), t->segment.sequence);
    return t->segment.exists && t->segment.first
               ? parts_of(&t->call->layout.split, all.end - all.begin) - 1
               : 0;
}

/* Runs a task for each band of each segment. */
static inline void run_tasks(const wkv_call *call, task_function *function) {
    parallel_for(call->job->device->threads, call->layout.split.ids * call->layout.bands, false,
                 function, call);
}

static inline wkv_call open_call(const job *j, const plan *p) {
    wkv_call call = {.job = j, .plan = p};
    LOAD_CHOICE(p, call.layout);
    resolve_offsets(j, job_region(j, p, BOUNDS));
    return call;
}

/* Runs the forward pass. In a backward call the outputs are absent, so it only stores the
 * checkpoints. */
void FOR_ISA(wkv4_state_pass)(wkv_call call);

#endif
