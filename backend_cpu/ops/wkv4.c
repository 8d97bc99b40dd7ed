/* wkv4 on the CPU: its plan, and the forward pass. That reads k and v once, or twice in a split
 * sequence, and in training writes the state once a run. */
#include "backend_cpu/ops/wkv4.h"

lr_status FOR_ISA(wkv4_plan)(const job *j, plan *p) {
    const segmentation split = split_time(j);
    const int64_t row = j->size.of[CHANNELS] * (int64_t)sizeof(float);
    p->name = split.row_parts > 1 ? "runs, split in time" : "runs";
    p->saved_bytes = capped_product(j->size.of[BATCH] * j->size.of[TIME] / RUN, SUM_ROWS * row);
    p->region[BOUNDS] = plan_offsets(j, p);
    p->region[SEAMS] = plan_reserve(p, split.most_boundaries, SUM_ROWS * row);
    p->region[PARAMETERS] = plan_reserve(p, j->backward ? split.most_ids : 0, 2 * row);
    return LR_OK;
}

INLINE void forward_run(task *t, memory *m, int64_t tokens, bool emits) {
    for (int64_t i = 0; i < tokens; i++) {
        UNROLLED (tensor, TENSORS)
            prefetch_part(&t->upcoming[tensor], i);
        for (int v = 0; v < slice_vectors(m->channels); v++) {
            sums s = get_sums(m->sums, v);
            if (emits) {
                const weights w = shares(t, m, &s, i, v);
                t->run[OUTPUT][i][v] = vec_fma(w.past, s.num, w.now * t->run[V][i][v]);
            }
            step(t, m, &s, i, v);
            put_sums(m->sums, v, s);
        }
    }
}

static void store_final_state(const task *t, memory *m) {
    for (int v = 0; v < slice_vectors(m->channels); v++) {
        const sums end = get_sums(m->sums, v);
        round_max(m, &end, v, &m->sums[NUM][v], &m->sums[DEN][v], &m->sums[KEY][v]);
    }
    store_strip(state_strip(t, m, &t->args->state_out, &t->args->slots_out), m->sums);
}

/* The first pass walks each sequence's first segment and summarises the rest; the second walks
 * those. */
static void forward_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    task t;
    open_task(shared, index, &t);
    const lr_wkv4_args *a = t.args;
    const segment *s = &t.segment;
    const bool walks = s->first != t.call->second_pass;
    if (!s->exists || (!walks && (s->first || s->last)))
        return;
    EACH_SLICE (m, &t)
        if (walks && !s->first)
            load_strip(seam_strip(&t, m, -1), m->sums);
        else
            load_state(m,
                       walks ? state_strip(&t, m, &a->state_in, &a->slots_in) : (strip){.rows = 3});

    for (int64_t run = 0; run < t.runs; run++)
        EACH_SLICE (m, &t) {
            if (walks && t.call->job->saved.dtype && (run || !s->first))
                store_strip(checkpoint_strip(&t, m, run), m->sums);
            const int64_t tokens = load_run(&t, m, run, run + 1, &a->out);
            if (walks && a->out.dtype) {
                forward_run(&t, m, tokens, true);
                store_strip(run_strip(&a->out, s->tokens, run, m->channels), t.run[OUTPUT]);
            } else {
                forward_run(&t, m, tokens, false);
            }
        }
    EACH_SLICE (m, &t)
        if (!s->last && !t.call->second_pass)
            store_strip(seam_strip(&t, m, 0), m->sums);
        else if (s->last && a->state_out.dtype)
            store_final_state(&t, m);
}

/* Turns a sequence's summaries into the states at its seams. */
static void chain_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    task t;
    open_task(shared, index, &t);
    for (int64_t i = 1, seams = seams_to_chain(&t); i < seams; i++)
        EACH_SLICE (m, &t) {
            strip_row summary[SUM_ROWS];
            load_strip(seam_strip(&t, m, i - 1), m->sums);
            load_strip(seam_strip(&t, m, i), summary);
            for (int v = 0; v < slice_vectors(m->channels); v++) {
                sums s = get_sums(m->sums, v);
                merge(&s, get_sums(summary, v), (float)t.call->split.length, m->log_decay[v]);
                put_sums(m->sums, v, s);
            }
            store_strip(seam_strip(&t, m, i), m->sums);
        }
}

void FOR_ISA(wkv4_walk)(wkv_call call) {
    run_tasks(&call, forward_task);
    if (call.split.row_parts == 1)
        return;
    run_tasks(&call, chain_task);
    call.second_pass = true;
    run_tasks(&call, forward_task);
}

lr_status FOR_ISA(wkv4_forward)(const job *j, const plan *p) {
    FOR_ISA(wkv4_walk)(open_call(j, p));
    return LR_OK;
}
