/* wkv4's backward pass on the CPU. A task recomputes each run from its checkpoint. It then goes
 * back through the run with the gradients of num and den, which are held at the same scale as those
 * sums. Tensors are read once, or twice if the sequence is split in time. */
#include "backend_cpu/common/partial_sums.h"
#include "backend_cpu/scan/wkv4.h"

/* This row of a summary holds the factor by which a gradient crosses the segment. */
enum { FACTOR = DEN + 1 };

/* What the backward step needs of one token. */
typedef struct {
    weights write;
    /* The sums before the token. */
    vec num;
    vec den;
    /* What the token's output adds to the gradients of the sums. */
    vec d_num;
    vec d_den;
    /* The gradient of v through the token's own output. */
    vec d_v;
    vec d_bonus;
} trace;

/* What a slice carries back from run to run. */
typedef struct {
    tile_row sums[SUM_ROWS];
    tile_row parameters[2];
} gradients;

INLINE trace trace_token(const task *t, const slice_state *m, sums *s, int64_t i, int v) {
    const weights w = shares(t, m, s, i, v);
    const vec out = vec_fma(w.past, s->num, w.now * t->run[V][i][v]);
    const vec d_num = t->run[OUTPUT][i][v] * w.past;
    const vec d_v = t->run[OUTPUT][i][v] * w.now;
    const sums before = *s;
    return (trace){step(t, m, s, i, v),          before.num, before.den, d_num, -d_num * out, d_v,
                   d_v * (t->run[V][i][v] - out)};
}

/* Takes one vector of channels through a run and back, and overwrites k and v with their
 * gradients. */
static void vector_back(task *t, const slice_state *m, int64_t tokens, int v, bool ends,
                        gradients *carried) {
    tile_row *d = carried->sums;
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

static void run_back(task *t, slice_state *m, int64_t run, gradients *d) {
    const lr_wkv4_args *g = &t->call->job->grads.wkv4;
    const segment *s = &t->segment;
    if (run || !s->first)
        load_tile(checkpoint_tile(t, m, run), m->sums);
    else
        load_state(m, state_tile(t, m, &t->args->state_in, &t->args->slots_in));
    const int64_t tokens = load_run(t, m, run, run - 1, &g->out);
    for (int v = 0; v < slice_vectors(m->channels); v++)
        vector_back(t, m, tokens, v, s->last && run + 1 == t->runs && g->state_out.dtype, d);
    if (!t->call->second_pass)
        return;
    store_tile(run_tile(&g->k, s->tokens, run, m->channels), t->run[K]);
    store_tile(run_tile(&g->v, s->tokens, run, m->channels), t->run[V]);
}

static void load_incoming(const task *t, const slice_state *m, tile_row *d) {
    const lr_wkv4_args *g = &t->call->job->grads.wkv4;
    if (t->segment.last)
        load_tile(state_tile(t, m, &g->state_out, &g->slots_out), d);
    else if (t->call->second_pass)
        load_tile(boundary_tile(t, m, 0), d);
    for (int v = 0; v < TILE_VECTORS; v++)
        d[FACTOR][v] = vec_splat(1);
}

static void store_outgoing(const task *t, slice_state *m, tile_row *d) {
    const lr_wkv4_args *g = &t->call->job->grads.wkv4;
    if (!t->call->second_pass)
        store_tile(boundary_tile(t, m, -1), d);
    if (!t->segment.first)
        return;
    load_state(m, state_tile(t, m, &t->args->state_in, &t->args->slots_in));
    for (int v = 0; v < slice_vectors(m->channels); v++)
        d[KEY][v] = vec_fma(m->sums[NUM][v], d[NUM][v], m->sums[DEN][v] * d[DEN][v]);
    store_tile(state_tile(t, m, &g->state_in, &g->slots_in), d);
}

/* The first pass finds only what a segment's own tokens send to the boundary before it. The second
 * pass finds all gradients. */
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
        store_tile(array_tile(parameters, t.id, 2, t.args->k.shape[2], m->channels),
                   d[m - t.of].parameters);
}

/* Propagates the carry backwards, which turns a sequence's summaries into the gradients at its
 * boundaries. */
static void carry_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    task t;
    open_task(shared, index, &t);
    for (int64_t i = boundaries_to_carry(&t) - 2; i >= 0; i--)
        EACH_SLICE (m, &t) {
            tile_row later[SUM_ROWS];
            tile_row own[SUM_ROWS];
            load_tile(boundary_tile(&t, m, i + 1), later);
            load_tile(boundary_tile(&t, m, i), own);
            for (int row = NUM; row <= DEN; row++)
                for (int v = 0; v < slice_vectors(m->channels); v++)
                    own[row][v] = vec_fma(own[FACTOR][v], later[row][v], own[row][v]);
            store_tile(boundary_tile(&t, m, i), own);
        }
}

lr_status FOR_ISA(wkv4_backward)(const job *j, const plan *p) {
    wkv_call call = open_call(j, p);
    if (j->recomputes)
        FOR_ISA(wkv4_state_pass)(call);
    if (call.layout.split.row_parts > 1) {
        run_tasks(&call, backward_task);
        run_tasks(&call, carry_task);
    }
    call.second_pass = true;
    run_tasks(&call, backward_task);

    const int64_t channels = j->size.of[CHANNELS];
    const float *parameters = job_region(j, p, PARAMETERS);
    reduce_parameter(j, &j->grads.wkv4.log_decay, parameters, call.layout.split.ids, 2 * channels);
    reduce_parameter(j, &j->grads.wkv4.bonus, parameters + channels, call.layout.split.ids,
                     2 * channels);
    return LR_OK;
}
