/* wkv4 on the CPU. A task owns a slice of channels over one segment, a channel to a lane.
 *
 * The running maximum is never summed. It is held as the key that set it and that key's age, so
 * max = key + age log_decay has no drift, and no key is so large that the decay vanishes beside it.
 *
 * Backward recomputes each run from its checkpoint and goes back through it with the gradients of
 * num and den, at the scale of the sums that they belong to. Tensors are read once a pass, or twice
 * in a split sequence. */
#include "backend_cpu/strips.h"

#include <math.h>

enum { BOUNDS, SEAMS, PARAMETERS };
enum { K, V, OUTPUT, TENSORS }; /* backward has the gradient of out, and then of the others */
enum { NUM, DEN, KEY, AGE, SUM_ROWS }; /* a pool's third row is a key of age 0 */
enum { FACTOR = DEN + 1 }; /* of a seam's gradients: how much of them crosses its segment */

/* Time is split only where fewer than a quarter of this many tasks, of NARROWEST channels each,
 * would exist. It is no count of threads, which must not move a seam. */
enum { FILLING_TASKS = 16, NARROWEST = 16, SHORTEST_SEGMENT = 64 };

typedef struct {
    const job *job;
    const plan *plan;
    segmentation split;
    int64_t width; /* of a slice */
    int64_t slices;
    bool second_pass;
} wkv_call;

typedef struct {
    const wkv_call *call;
    const lr_wkv4_args *args;
    segment segment;
    slice channels;
    int64_t runs;
    strip_row log_decay;
    strip_row bonus;
    strip_row sums[SUM_ROWS];
    strip_row run[TENSORS][RUN];
    strip upcoming[TENSORS];
} task;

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

INLINE weights step(const task *t, sums *s, int64_t i, int v) {
    return merge(s, (sums){t->run[V][i][v], vec_splat(1), t->run[K][i][v], {0}}, 1,
                 t->log_decay[v]);
}

/* The shares of num and of the token's own v in its output. */
INLINE weights shares(const task *t, const sums *s, int64_t i, int v) {
    const weights w =
        weigh(vec_fma(s->age, t->log_decay[v], s->key - t->run[K][i][v]) - t->bonus[v]);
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

static segmentation split_time(const job *j) {
    const int64_t side_by_side = FILLING_TASKS / divide_up(j->size.of[CHANNELS], NARROWEST);
    return job_segments(j, (split_rule){side_by_side, 3, SHORTEST_SEGMENT, 0});
}

lr_status FOR_ISA(wkv4_plan)(const job *j, plan *p) {
    const segmentation split = split_time(j);
    const int64_t row = j->size.of[CHANNELS] * (int64_t)sizeof(float);
    p->name = split.row_parts > 1 ? "runs, split in time" : "runs";
    p->saved_bytes = capped_product(j->size.of[BATCH] * j->size.of[TIME] / RUN, SUM_ROWS * row);
    p->region[BOUNDS] = plan_offsets(j, p);
    p->region[SEAMS] = plan_reserve(p, split.most_seams, SUM_ROWS * row);
    p->region[PARAMETERS] = plan_reserve(p, j->backward ? split.most_ids : 0, 2 * row);
    return LR_OK;
}

static void open_task(const wkv_call *call, int64_t index, task *t) {
    const job *j = call->job;
    const int64_t first = index % call->slices * call->width;
    t->call = call;
    t->args = &j->args.wkv4;
    t->segment =
        find_segment(j, job_region(j, call->plan, BOUNDS), &call->split, index / call->slices);
    t->channels = (slice){first, least(j->size.of[CHANNELS] - first, call->width)};
    t->runs = divide_up(t->segment.tokens.end - t->segment.tokens.begin, RUN);
    load_strip(parameter_strip(&t->args->log_decay, t->channels), &t->log_decay);
    load_strip(parameter_strip(&t->args->bonus, t->channels), &t->bonus);
    for (int v = 0; v < slice_vectors(t->channels); v++)
        t->log_decay[v] = vec_finite_decay(t->log_decay[v]);
}

static strip state_strip(const task *t, const lr_tensor *pool, const lr_tensor *slots) {
    return make_strip(sequence_state(pool, slots, t->segment.sequence), pool->dtype, 3,
                      pool->strides[1], t->channels, pool->strides[2]);
}

/* The seam `later` after the task's own, which follows its segment. */
static strip seam_strip(const task *t, int64_t later) {
    const wkv_call *call = t->call;
    return array_strip(job_region(call->job, call->plan, SEAMS),
                       t->segment.number / call->split.length + later, SUM_ROWS,
                       t->args->k.shape[2], t->channels);
}

/* The state before a run that is not the sequence's first. */
static strip checkpoint_strip(const task *t, int64_t run) {
    return array_strip(view_start(&t->call->job->saved), t->segment.number / RUN + run - 1,
                       SUM_ROWS, t->args->k.shape[2], t->channels);
}

static void load_state(task *t, strip from) {
    load_strip(from, t->sums);
    for (int v = 0; v < slice_vectors(t->channels); v++) {
        const sums s = get_sums(t->sums, v);
        put_sums(t->sums, v,
                 (sums){vec_select(s.den == 0, s.den, s.num),
                        s.den,
                        vec_select(s.den == 0, vec_splat(-INFINITY), s.key),
                        {0}});
    }
}

/* Rounds each maximum to a float, and scales two rows to make up for it. docs/ops.md says how den
 * is kept in range. */
static void round_max(task *t, const sums *s, int v, vec *num, vec *den, vec *max) {
    for (int lane = 0; lane < LANES; lane++) {
        (*max)[lane] = s->den[lane] == 0 ? 0 : s->key[lane];
        if (s->age[lane] == 0)
            continue;
        const double decayed = (double)s->age[lane] * t->log_decay[v][lane];
        const float log_den = logf(fabsf(s->den[lane]));
        (*max)[lane] += (float)decayed + (fabsf(log_den) > 20 ? log_den : 0);
        const float rest = (float)((s->key[lane] - (*max)[lane]) + decayed);
        const float factor = expf(fminf(fmaxf(rest, -40 - log_den), 40 - log_den));
        (*num)[lane] *= factor;
        (*den)[lane] *= factor;
    }
}

/* Loads a run's inputs, notes where run `next` lies, and returns the tokens. */
static int64_t load_run(task *t, int64_t run, int64_t next, const lr_tensor *output) {
    const lr_tensor *tensors[TENSORS] = {&t->args->k, &t->args->v, output};
    for (int i = 0; i < TENSORS; i++) {
        if (i != OUTPUT || t->call->job->backward)
            load_strip(run_strip(tensors[i], t->segment.tokens, run, t->channels), t->run[i]);
        t->upcoming[i] = run_strip(tensors[i], t->segment.tokens, next, t->channels);
    }
    return least(t->segment.tokens.end - t->segment.tokens.begin - run * RUN, RUN);
}

INLINE void forward_run(task *t, int64_t tokens, bool emits) {
    for (int64_t i = 0; i < tokens; i++) {
        UNROLLED (tensor, TENSORS)
            prefetch_part(&t->upcoming[tensor], i);
        for (int v = 0; v < slice_vectors(t->channels); v++) {
            sums s = get_sums(t->sums, v);
            if (emits) {
                const weights w = shares(t, &s, i, v);
                t->run[OUTPUT][i][v] = vec_fma(w.past, s.num, w.now * t->run[V][i][v]);
            }
            step(t, &s, i, v);
            put_sums(t->sums, v, s);
        }
    }
}

/* The first pass walks each sequence's first segment and summarises the rest; the second walks
 * those. In a backward call the outputs are absent, and this fills the checkpoints alone. */
static void forward_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    task t;
    open_task(shared, index, &t);
    const lr_wkv4_args *a = t.args;
    const segment *s = &t.segment;
    const bool walks = s->first != t.call->second_pass;
    if (!s->exists || (!walks && (s->first || s->last)))
        return;
    if (walks && !s->first)
        load_strip(seam_strip(&t, -1), t.sums);
    else
        load_state(&t, walks ? state_strip(&t, &a->state_in, &a->slots_in) : (strip){.rows = 3});

    for (int64_t run = 0; run < t.runs; run++) {
        if (walks && t.call->job->saved.dtype && (run || !s->first))
            store_strip(checkpoint_strip(&t, run), t.sums);
        const int64_t tokens = load_run(&t, run, run + 1, &a->out);
        if (walks && a->out.dtype) {
            forward_run(&t, tokens, true);
            store_strip(run_strip(&a->out, s->tokens, run, t.channels), t.run[OUTPUT]);
        } else {
            forward_run(&t, tokens, false);
        }
    }
    if (!s->last && !t.call->second_pass)
        store_strip(seam_strip(&t, 0), t.sums);
    if (!s->last || !a->state_out.dtype)
        return;
    for (int v = 0; v < slice_vectors(t.channels); v++) {
        const sums end = get_sums(t.sums, v);
        round_max(&t, &end, v, &t.sums[NUM][v], &t.sums[DEN][v], &t.sums[KEY][v]);
    }
    store_strip(state_strip(&t, &a->state_out, &a->slots_out), t.sums);
}

/* What the way back needs of a token. */
typedef struct {
    weights write;
    vec num; /* before the token */
    vec den;
    vec d_num; /* what its output adds to their gradients */
    vec d_den;
    vec d_v; /* through its output */
    vec d_bonus;
} trace;

INLINE trace trace_token(const task *t, sums *s, int64_t i, int v) {
    const weights w = shares(t, s, i, v);
    const vec out = vec_fma(w.past, s->num, w.now * t->run[V][i][v]);
    const vec d_num = t->run[OUTPUT][i][v] * w.past;
    const vec d_v = t->run[OUTPUT][i][v] * w.now;
    const sums before = *s;
    return (trace){step(t, s, i, v),
                   before.num,
                   before.den,
                   d_num,
                   -d_num * out,
                   d_v,
                   d_v * (t->run[V][i][v] - out)};
}

/* One vector of channels through a run and back. Writes the gradients of k and v over them. */
static void vector_back(task *t, int64_t tokens, int v, bool ends, strip_row *d,
                        strip_row *parameters) {
    trace traces[RUN];
    sums s = get_sums(t->sums, v);
    for (int64_t i = 0; i < tokens; i++) {
        if (v < TENSORS)
            prefetch_part(&t->upcoming[v], i);
        traces[i] = trace_token(t, &s, i, v);
    }
    if (ends)
        round_max(t, &s, v, &d[NUM][v], &d[DEN][v], &(vec){0});

    vec d_num = d[NUM][v];
    vec d_den = d[DEN][v];
    vec d_log_decay = {0};
    vec d_bonus = {0};
    for (int64_t i = tokens - 1; i >= 0; i--) {
        const trace *token = &traces[i];
        t->run[K][i][v] =
            vec_fma(token->write.now, vec_fma(d_num, t->run[V][i][v], d_den), token->d_bonus);
        t->run[V][i][v] = vec_fma(token->write.now, d_num, token->d_v);
        d_log_decay += token->write.past * vec_fma(d_num, token->num, d_den * token->den);
        d_bonus += token->d_bonus;
        d_num = vec_fma(token->write.past, d_num, token->d_num);
        d_den = vec_fma(token->write.past, d_den, token->d_den);
        d[FACTOR][v] *= token->write.past;
    }
    d[NUM][v] = d_num;
    d[DEN][v] = d_den;
    parameters[0][v] += d_log_decay;
    parameters[1][v] += d_bonus;
}

static void walk_back(task *t, strip_row *d, strip_row *parameters) {
    const lr_wkv4_args *g = &t->call->job->grads.wkv4;
    const segment *s = &t->segment;
    if (s->last)
        load_strip(state_strip(t, &g->state_out, &g->slots_out), d);
    else if (t->call->second_pass)
        load_strip(seam_strip(t, 0), d);
    for (int v = 0; v < STRIP_VECTORS; v++)
        d[FACTOR][v] = vec_splat(1);
    for (int64_t run = t->runs - 1; run >= 0; run--) {
        if (run || !s->first)
            load_strip(checkpoint_strip(t, run), t->sums);
        else
            load_state(t, state_strip(t, &t->args->state_in, &t->args->slots_in));
        const int64_t tokens = load_run(t, run, run - 1, &g->out);
        for (int v = 0; v < slice_vectors(t->channels); v++)
            vector_back(t, tokens, v, s->last && run + 1 == t->runs && g->state_out.dtype, d,
                        parameters);
        if (!t->call->second_pass)
            continue;
        store_strip(run_strip(&g->k, s->tokens, run, t->channels), t->run[K]);
        store_strip(run_strip(&g->v, s->tokens, run, t->channels), t->run[V]);
    }
}

/* The first pass finds only what a segment's own tokens send to the seam before it. */
static void backward_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    const wkv_call *call = shared;
    const lr_wkv4_args *g = &call->job->grads.wkv4;
    task t;
    strip_row d[SUM_ROWS] = {0};
    strip_row parameters[2] = {0};
    open_task(call, index, &t);
    const bool works = t.segment.exists && (call->second_pass || !t.segment.first);
    if (works)
        walk_back(&t, d, parameters);
    if (works && !call->second_pass)
        store_strip(seam_strip(&t, -1), d);
    if (works && t.segment.first) {
        load_state(&t, state_strip(&t, &t.args->state_in, &t.args->slots_in));
        for (int v = 0; v < slice_vectors(t.channels); v++)
            d[KEY][v] = vec_fma(t.sums[NUM][v], d[NUM][v], t.sums[DEN][v] * d[DEN][v]);
        store_strip(state_strip(&t, &g->state_in, &g->slots_in), d);
    }
    store_strip(array_strip(job_region(call->job, call->plan, PARAMETERS), index / call->slices, 2,
                            t.args->k.shape[2], t.channels),
                parameters);
}

/* The task of a sequence's first segment turns its summaries into states, or into gradients. */
static void chain_seams(const wkv_call *call, int64_t index, bool backward) {
    const job *j = call->job;
    task t;
    open_task(call, index, &t);
    const span all = sequence_span(j, job_region(j, call->plan, BOUNDS), t.segment.sequence);
    const int64_t seams =
        t.segment.exists && t.segment.first ? parts_of(&call->split, all.end - all.begin) - 1 : 0;
    for (int64_t i = 0; i < seams; i++) {
        const strip seam = seam_strip(&t, backward ? seams - 1 - i : i);
        strip_row own[SUM_ROWS];
        load_strip(seam, i ? own : t.sums);
        for (int v = 0; i && v < slice_vectors(t.channels); v++) {
            sums s = get_sums(t.sums, v);
            if (backward) {
                s.num = vec_fma(own[FACTOR][v], s.num, own[NUM][v]);
                s.den = vec_fma(own[FACTOR][v], s.den, own[DEN][v]);
            } else {
                merge(&s, get_sums(own, v), (float)call->split.length, t.log_decay[v]);
            }
            put_sums(t.sums, v, s);
        }
        store_strip(seam, t.sums);
    }
}

static wkv_call open_call(const job *j, const plan *p) {
    wkv_call call = {.job = j, .plan = p, .split = split_time(j)};
    call.width = slice_width(j, j->size.of[CHANNELS], greatest(call.split.ids, 1));
    call.slices = divide_up(j->size.of[CHANNELS], call.width);
    resolve_offsets(j, job_region(j, p, BOUNDS));
    return call;
}

/* Without a split, forward needs only its first pass and backward only its second. */
static void run_passes(wkv_call call, bool backward) {
    const int64_t tasks = call.split.ids * call.slices;
    const bool splits = call.split.row_parts > 1;
    task_function *function = backward ? backward_task : forward_task;
    if (splits) {
        parallel_for(call.job->device->threads, tasks, false, function, &call);
        for (int64_t index = 0; index < tasks; index++)
            chain_seams(&call, index, backward);
    }
    call.second_pass = splits || backward;
    parallel_for(call.job->device->threads, tasks, false, function, &call);
}

lr_status FOR_ISA(wkv4_forward)(const job *j, const plan *p) {
    run_passes(open_call(j, p), false);
    return LR_OK;
}

lr_status FOR_ISA(wkv4_backward)(const job *j, const plan *p) {
    const wkv_call call = open_call(j, p);
    const int64_t channels = j->size.of[CHANNELS];
    const float *parameters = job_region(j, p, PARAMETERS);
    if (j->recomputes)
        run_passes(call, false);
    run_passes(call, true);
    fold_parameter(j, &j->grads.wkv4.log_decay, parameters, call.split.ids, 2 * channels);
    fold_parameter(j, &j->grads.wkv4.bonus, parameters + channels, call.split.ids, 2 * channels);
    return LR_OK;
}
