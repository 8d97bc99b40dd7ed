/* What both passes of wkv4 share on the CPU. A task owns a band of slices of channels over one
 * segment, a channel to a lane. It takes each run through all its slices, so that a page is looked
 * up once and not by every slice.
 *
 * The running maximum is never summed. It is held as the key that set it and that key's age, so
 * max = key + age log_decay has no drift, and no key is so large that the decay vanishes
 * beside it. */
#ifndef BACKEND_CPU_OPS_WKV4_H
#define BACKEND_CPU_OPS_WKV4_H

#include "backend_cpu/strips.h"

#include <math.h>

enum { BOUNDS, SEAMS, PARAMETERS };
enum { K, V, OUTPUT, TENSORS }; /* backward has the gradient of out, and then of the others */
enum { NUM, DEN, KEY, AGE, SUM_ROWS }; /* a pool's third row is a key of age 0 */

/* Time is split only where fewer than a quarter of this many tasks, of NARROWEST channels each,
 * would exist. It is no count of threads, which must not move a seam. */
enum { FILLING_TASKS = 16, NARROWEST = 16, SHORTEST_SEGMENT = 64 };

enum { MOST_SLICES = 16 }; /* in a band: a page of f32 */

typedef struct {
    const job *job;
    const plan *plan;
    segmentation split;
    int64_t width; /* of a slice */
    int64_t band_width;
    int64_t bands;
    bool second_pass;
} wkv_call;

typedef struct {
    slice channels;
    strip_row log_decay;
    strip_row bonus;
    strip_row sums[SUM_ROWS];
} memory;

typedef struct {
    const wkv_call *call;
    const lr_wkv4_args *args;
    int64_t id; /* of the segment */
    segment segment;
    int64_t runs;
    int slices;
    memory of[MOST_SLICES];
    strip_row run[TENSORS][RUN]; /* of one slice */
    strip upcoming[TENSORS];
} task;

#define EACH_SLICE(m, t) for (memory *m = (t)->of; m < (t)->of + (t)->slices; m++)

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

/* Moves the sums past `later`, which are those of the `tokens` that follow. */
INLINE weights merge(sums *s, sums later, float tokens, vec log_decay) {
    const vec age = s->age + tokens;
    const vec lead = vec_fma(age - later.age, log_decay, s->key - later.key);
    const weights w = weigh(lead);
    *s = (sums){vec_fma(w.past, s->num, w.now * later.num),
                vec_fma(w.past, s->den, w.now * later.den), vec_select(lead < 0, later.key, s->key),
                vec_select(lead < 0, later.age, age)};
    return w;
}

INLINE weights step(const task *t, const memory *m, sums *s, int64_t i, int v) {
    return merge(s, (sums){t->run[V][i][v], vec_splat(1), t->run[K][i][v], {0}}, 1,
                 m->log_decay[v]);
}

/* The shares of num and of the token's own v in its output. */
INLINE weights shares(const task *t, const memory *m, const sums *s, int64_t i, int v) {
    const weights w =
        weigh(vec_fma(s->age, m->log_decay[v], s->key - t->run[K][i][v]) - m->bonus[v]);
    const vec scale = 1 / vec_fma(w.past, s->den, w.now);
    return (weights){w.past * scale, w.now * scale};
}

INLINE sums get_sums(const strip_row *rows, int v) {
    return (sums){rows[NUM][v], rows[DEN][v], rows[KEY][v], rows[AGE][v]};
}

INLINE void put_sums(strip_row *rows, int v, sums s) {
    rows[NUM][v] = s.num;
    rows[DEN][v] = s.den;
    rows[KEY][v] = s.key;
    rows[AGE][v] = s.age;
}

static inline segmentation split_time(const job *j) {
    const int64_t side_by_side = FILLING_TASKS / ceil_div(j->size.of[CHANNELS], NARROWEST);
    return job_segments(j, (split_rule){side_by_side, 3, SHORTEST_SEGMENT, 0});
}

static inline void open_task(const wkv_call *call, int64_t index, task *t) {
    const job *j = call->job;
    int64_t first = index % call->bands * call->band_width;
    const int64_t end = min64(first + call->band_width, j->size.of[CHANNELS]);
    t->call = call;
    t->args = &j->args.wkv4;
    t->id = index / call->bands;
    t->segment = find_segment(j, job_region(j, call->plan, BOUNDS), &call->split, t->id);
    t->runs = ceil_div(t->segment.tokens.end - t->segment.tokens.begin, RUN);
    t->slices = (int)ceil_div(end - first, call->width);
    EACH_SLICE (m, t) {
        m->channels = (slice){first, min64(end - first, call->width)};
        first += call->width;
        load_strip(parameter_strip(&t->args->log_decay, m->channels), &m->log_decay);
        load_strip(parameter_strip(&t->args->bonus, m->channels), &m->bonus);
        for (int v = 0; v < slice_vectors(m->channels); v++)
            m->log_decay[v] = vec_finite_decay(m->log_decay[v]);
    }
}

static inline strip state_strip(const task *t, const memory *m, const lr_tensor *pool,
                                const lr_tensor *slots) {
    return make_strip(sequence_state(pool, slots, t->segment.sequence), pool->dtype, 3,
                      pool->strides[1], m->channels, pool->strides[2]);
}

/* The seam `later` after the task's own, which follows its segment. */
static inline strip seam_strip(const task *t, const memory *m, int64_t later) {
    const wkv_call *call = t->call;
    return array_strip(job_region(call->job, call->plan, SEAMS),
                       t->segment.number / call->split.length + later, SUM_ROWS,
                       t->args->k.shape[2], m->channels);
}

/* The state before a run that is not the sequence's first. */
static inline strip checkpoint_strip(const task *t, const memory *m, int64_t run) {
    return array_strip(view_start(&t->call->job->saved), t->segment.number / RUN + run - 1,
                       SUM_ROWS, t->args->k.shape[2], m->channels);
}

static inline void load_state(memory *m, strip from) {
    load_strip(from, m->sums);
    for (int v = 0; v < slice_vectors(m->channels); v++) {
        const sums s = get_sums(m->sums, v);
        put_sums(m->sums, v,
                 (sums){vec_select(s.den == 0, s.den, s.num),
                        s.den,
                        vec_select(s.den == 0, vec_splat(-INFINITY), s.key),
                        {0}});
    }
}

/* Rounds each maximum to a float, and scales two rows to make up for it. docs/ops.md says how den
 * is kept in range. */
static inline void round_max(const memory *m, const sums *s, int v, vec *num, vec *den, vec *max) {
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

/* Loads a run's inputs, notes where run `next` lies, and returns the tokens. */
static inline int64_t load_run(task *t, const memory *m, int64_t run, int64_t next,
                               const lr_tensor *output) {
    const lr_tensor *tensors[TENSORS] = {&t->args->k, &t->args->v, output};
    for (int i = 0; i < TENSORS; i++) {
        if (i != OUTPUT || t->call->job->backward)
            load_strip(run_strip(tensors[i], t->segment.tokens, run, m->channels), t->run[i]);
        t->upcoming[i] = run_strip(tensors[i], t->segment.tokens, next, m->channels);
    }
    return min64(t->segment.tokens.end - t->segment.tokens.begin - run * RUN, RUN);
}

/* How many seams the task has to chain: its sequence's, if it has the first segment. */
static inline int64_t seams_to_chain(const task *t) {
    const job *j = t->call->job;
    const span all = sequence_span(j, job_region(j, t->call->plan, BOUNDS), t->segment.sequence);
    return t->segment.exists && t->segment.first
               ? parts_of(&t->call->split, all.end - all.begin) - 1
               : 0;
}

/* Runs a task for each band of each segment. */
static inline void run_tasks(const wkv_call *call, task_function *function) {
    parallel_for(call->job->device->threads, call->split.ids * call->bands, false, function, call);
}

static inline wkv_call open_call(const job *j, const plan *p) {
    wkv_call call = {.job = j, .plan = p, .split = split_time(j)};
    const int64_t channels = j->size.of[CHANNELS];
    const int64_t ids = max64(call.split.ids, 1);
    call.width = slice_width(j, &j->args.wkv4.k, channels, ids);
    const int64_t slices = ceil_div(channels, call.width);
    const int64_t bands =
        view_has_dense_rows(&j->args.wkv4.k)
            ? round_up(ceil_div(slices, MOST_SLICES), ceil_div(j->device->threads, ids))
            : slices;
    call.band_width = ceil_div(slices, bands) * call.width;
    call.bands = ceil_div(channels, call.band_width);
    resolve_offsets(j, job_region(j, p, BOUNDS));
    return call;
}

/* The forward pass. In a backward call the outputs are absent, and it fills the
 * checkpoints alone. */
void FOR_ISA(wkv4_walk)(wkv_call call);

#endif
