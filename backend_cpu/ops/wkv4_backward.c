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

/* Turns a sequence's summaries into the gradients at its seams. */
static void chain_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    task t;
    open_task(shared, index, &t);
    for (int64_t i = seams_to_chain(&t) - 2; i >= 0; i--) {
        strip_row later[SUM_ROWS];
        strip_row own[SUM_ROWS];
        load_strip(seam_strip(&t, i + 1), later);
        load_strip(seam_strip(&t, i), own);
        for (int row = NUM; row <= DEN; row++)
            for (int v = 0; v < slice_vectors(t.channels); v++)
                own[row][v] = vec_fma(own[FACTOR][v], later[row][v], own[row][v]);
        store_strip(seam_strip(&t, i), own);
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
