/* wkv4's plan and forward pass on the CPU. The pass reads k and v once, or twice if the sequence is
 * split in time. In training it also stores a checkpoint before each run. */
#include "backend_cpu/scan/wkv4.h"

/* Time is split only if there would be fewer than FILLING_TASKS / 4 tasks of NARROWEST channels.
 * The rule ignores the number of threads, which must not move a boundary and so change bits. */
enum { FILLING_TASKS = 16, NARROWEST = 16, SHORTEST_SEGMENT = 64 };

static wkv_layout choose_layout(const job *j) {
    const lr_tensor *k = &j->args.wkv4.k;
    const int64_t channels = j->size.of[CHANNELS];
    const int64_t side_by_side = FILLING_TASKS / ceil_div(channels, NARROWEST);
    wkv_layout l = {.split = job_segments(j, (split_rule){side_by_side, 3, SHORTEST_SEGMENT, 0})};
    const int64_t ids = max64(l.split.ids, 1);
    l.width = slice_width(j, k, channels, ids);

    const int64_t slices = ceil_div(channels, l.width);
    const int64_t bands = view_has_dense_rows(k) ? round_up(ceil_div(slices, MOST_SLICES),
                                                            ceil_div(j->device->threads, ids))
                                                 : slices;
    l.band_width = ceil_div(slices, bands) * l.width;
    l.bands = ceil_div(channels, l.band_width);
    return l;
}

lr_status FOR_ISA(wkv4_plan)(const job *j, plan *p) {
    const wkv_layout layout = choose_layout(j);
    const segmentation split = layout.split;
    STORE_CHOICE(p, layout);
    const int64_t row = j->size.of[CHANNELS] * (int64_t)sizeof(float);
    p->name = split.row_parts > 1 ? "runs, split in time" : "runs";
    p->saved_bytes = capped_product(j->size.of[BATCH] * j->size.of[TIME] / RUN, SUM_ROWS * row);
    p->region[BOUNDS] = plan_offsets(j, p);
    p->region[BOUNDARY_STATES] = plan_reserve(p, split.most_boundaries, SUM_ROWS * row);
    p->region[PARAMETERS] = plan_reserve(p, j->backward ? split.most_ids : 0, 2 * row);
    return LR_OK;
}

INLINE void forward_run(task *t, slice_state *m, int64_t tokens, bool emits) {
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

static void store_final_state(const task *t, slice_state *m) {
    for (int v = 0; v < slice_vectors(m->channels); v++) {
        const sums end = get_sums(m->sums, v);
        round_max(m, &end, v, &m->sums[NUM][v], &m->sums[DEN][v], &m->sums[KEY][v]);
    }
    store_tile(state_tile(t, m, &t->args->state_out, &t->args->slots_out), m->sums);
}

/* The first pass computes each sequence's first segment, and reduces the middle ones to summaries.
 * The second pass computes every segment but the first, from its boundary state. */
static void forward_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    task t;
    open_task(shared, index, &t);
    const lr_wkv4_args *a = t.args;
    const segment *s = &t.segment;
    const bool has_state = s->first != t.call->second_pass;
    if (!s->exists || (!has_state && (s->first || s->last)))
        return;
    EACH_SLICE (m, &t)
        if (has_state && !s->first)
            load_tile(boundary_tile(&t, m, -1), m->sums);
        else
            load_state(m, has_state ? state_tile(&t, m, &a->state_in, &a->slots_in)
                                    : (tile_view){.rows = 3});

    for (int64_t run = 0; run < t.runs; run++)
        EACH_SLICE (m, &t) {
            if (has_state && t.call->job->saved.dtype && (run || !s->first))
                store_tile(checkpoint_tile(&t, m, run), m->sums);
            const int64_t tokens = load_run(&t, m, run, run + 1, &a->out);
            if (has_state && a->out.dtype) {
                forward_run(&t, m, tokens, true);
                store_tile(run_tile(&a->out, s->tokens, run, m->channels), t.run[OUTPUT]);
            } else {
                forward_run(&t, m, tokens, false);
            }
        }
    EACH_SLICE (m, &t)
        if (!s->last && !t.call->second_pass)
            store_tile(boundary_tile(&t, m, 0), m->sums);
        else if (s->last && a->state_out.dtype)
            store_final_state(&t, m);
}

/* Propagates the carry, which turns a sequence's summaries into its boundary states. */
static void carry_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    task t;
    open_task(shared, index, &t);
    for (int64_t i = 1, boundaries = boundaries_to_carry(&t); i < boundaries; i++)
        EACH_SLICE (m, &t) {
            tile_row summary[SUM_ROWS];
            load_tile(boundary_tile(&t, m, i - 1), m->sums);
            load_tile(boundary_tile(&t, m, i), summary);
            for (int v = 0; v < slice_vectors(m->channels); v++) {
                sums s = get_sums(m->sums, v);
                merge(&s, get_sums(summary, v), (float)t.call->layout.split.length,
                      m->log_decay[v]);
                put_sums(m->sums, v, s);
            }
            store_tile(boundary_tile(&t, m, i), m->sums);
        }
}

void FOR_ISA(wkv4_state_pass)(wkv_call call) {
    run_tasks(&call, forward_task);
    if (call.layout.split.row_parts == 1)
        return;
    run_tasks(&call, carry_task);
    call.second_pass = true;
    run_tasks(&call, forward_task);
}

lr_status FOR_ISA(wkv4_forward)(const job *j, const plan *p) {
    FOR_ISA(wkv4_state_pass)(open_call(j, p));
    return LR_OK;
}
