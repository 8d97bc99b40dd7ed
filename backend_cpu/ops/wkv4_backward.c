/* wkv4's backward pass on the CPU. A task recomputes each run from its checkpoint, and goes back
 * through it with the gradients of num and den, at the scale of the sums that they belong to.
 * Tensors are read once, or twice in a split sequence. */
#include "backend_cpu/ops/wkv4.h"

/* The row of a seam that says how much of a gradient crosses its segment. */
enum { FACTOR = DEN + 1 };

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

/* What a slice carries back from run to run. */
typedef struct {
    strip_row sums[SUM_ROWS];
    strip_row parameters[2];
} gradients;

INLINE trace trace_token(const task *t, const memory *m, sums *s, int64_t i, int v) {
    const weights w = shares(t, m, s, i, v);
    const vec out = vec_fma(w.past, s->num, w.now * t->run[V][i][v]);
    const vec d_num = t->run[OUTPUT][i][v] * w.past;
    const vec d_v = t->run[OUTPUT][i][v] * w.now;
    const sums before = *s;
    return (trace){step(t, m, s, i, v),          before.num, before.den, d_num, -d_num * out, d_v,
                   d_v * (t->run[V][i][v] - out)};
}

/* One vector of channels through a run and back. Writes the gradients of k and v over them. */
static void vector_back(task *t, const memory *m, int64_t tokens, int v, bool ends,
                        gradients *carried) {
    strip_row *d = carried->sums;
    trace traces[RUN];
    sums s = get_sums(m->sums, v);
    for (int64_t i = 0; i < tokens; i++) {
        if (v < TENSORS)
            prefetch_part(&t->upcoming[v], i);
        traces[i] = trace_token(t, m, &s, i, v);
    }
    if (ends)
        round_max(m, &s, v, &d[NUM][v], &d[DEN][v], &(vec){0});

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
    carried->parameters[0][v] += d_log_decay;
    carried->parameters[1][v] += d_bonus;
}

static void run_back(task *t, memory *m, int64_t run, gradients *d) {
    const lr_wkv4_args *g = &t->call->job->grads.wkv4;
    const segment *s = &t->segment;
    if (run || !s->first)
        load_strip(checkpoint_strip(t, m, run), m->sums);
    else
        load_state(m, state_strip(t, m, &t->args->state_in, &t->args->slots_in));
    const int64_t tokens = load_run(t, m, run, run - 1, &g->out);
    for (int v = 0; v < slice_vectors(m->channels); v++)
        vector_back(t, m, tokens, v, s->last && run + 1 == t->runs && g->state_out.dtype, d);
    if (!t->call->second_pass)
        return;
    store_strip(run_strip(&g->k, s->tokens, run, m->channels), t->run[K]);
    store_strip(run_strip(&g->v, s->tokens, run, m->channels), t->run[V]);
}

static void load_incoming(const task *t, const memory *m, strip_row *d) {
    const lr_wkv4_args *g = &t->call->job->grads.wkv4;
    if (t->segment.last)
        load_strip(state_strip(t, m, &g->state_out, &g->slots_out), d);
    else if (t->call->second_pass)
        load_strip(seam_strip(t, m, 0), d);
    for (int v = 0; v < STRIP_VECTORS; v++)
        d[FACTOR][v] = vec_splat(1);
}

static void store_outgoing(const task *t, memory *m, strip_row *d) {
    const lr_wkv4_args *g = &t->call->job->grads.wkv4;
    if (!t->call->second_pass)
        store_strip(seam_strip(t, m, -1), d);
    if (!t->segment.first)
        return;
    load_state(m, state_strip(t, m, &t->args->state_in, &t->args->slots_in));
    for (int v = 0; v < slice_vectors(m->channels); v++)
        d[KEY][v] = vec_fma(m->sums[NUM][v], d[NUM][v], m->sums[DEN][v] * d[DEN][v]);
    store_strip(state_strip(t, m, &g->state_in, &g->slots_in), d);
}

/* The first pass finds only what a segment's own tokens send to the seam before it. */
static void backward_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    const wkv_call *call = shared;
    task t;
    gradients d[MOST_SLICES];
    open_task(call, index, &t);
    memset(d, 0, (size_t)t.slices * sizeof *d);
    if (t.segment.exists && (call->second_pass || !t.segment.first)) {
        EACH_SLICE (m, &t)
            load_incoming(&t, m, d[m - t.of].sums);
        for (int64_t run = t.runs - 1; run >= 0; run--)
            EACH_SLICE (m, &t)
                run_back(&t, m, run, &d[m - t.of]);
        EACH_SLICE (m, &t)
            store_outgoing(&t, m, d[m - t.of].sums);
    }
    float *parameters = job_region(call->job, call->plan, PARAMETERS);
    EACH_SLICE (m, &t)
        store_strip(array_strip(parameters, t.id, 2, t.args->k.shape[2], m->channels),
                    d[m - t.of].parameters);
}

/* Turns a sequence's summaries into the gradients at its seams. */
static void chain_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    task t;
    open_task(shared, index, &t);
    for (int64_t i = seams_to_chain(&t) - 2; i >= 0; i--)
        EACH_SLICE (m, &t) {
            strip_row later[SUM_ROWS];
            strip_row own[SUM_ROWS];
            load_strip(seam_strip(&t, m, i + 1), later);
            load_strip(seam_strip(&t, m, i), own);
            for (int row = NUM; row <= DEN; row++)
                for (int v = 0; v < slice_vectors(m->channels); v++)
                    own[row][v] = vec_fma(own[FACTOR][v], later[row][v], own[row][v]);
            store_strip(seam_strip(&t, m, i), own);
        }
}

lr_status FOR_ISA(wkv4_backward)(const job *j, const plan *p) {
    wkv_call call = open_call(j, p);
    if (j->recomputes)
        FOR_ISA(wkv4_walk)(call);
    if (call.split.row_parts > 1) {
        run_tasks(&call, backward_task);
        run_tasks(&call, chain_task);
    }
    call.second_pass = true;
    run_tasks(&call, backward_task);

    const int64_t channels = j->size.of[CHANNELS];
    const float *parameters = job_region(j, p, PARAMETERS);
    fold_parameter(j, &j->grads.wkv4.log_decay, parameters, call.split.ids, 2 * channels);
    fold_parameter(j, &j->grads.wkv4.bonus, parameters + channels, call.split.ids, 2 * channels);
    return LR_OK;
}
