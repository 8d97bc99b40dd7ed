/* The recurrent form of gated_delta and ssd, which takes one token at a time. This file loads each
 * token and stores its outputs, and decode_step.h updates the state. */
#include "backend_cpu/linear_attention/decode_step.h"
#include "backend_cpu/linear_attention/forward_task.h"

/* ssd's epilogue adds D v to a token's outputs, and multiplies them by silu(z). */
INLINE void apply_ssd_epilogue(const forward_task *task, const slice *s, int64_t t, const float *v,
                               float *out) {
    const recurrence_tensors *a = &task->r->args;
    const void *z = a->z.dtype ? column_at(task, &a->z, s, t, 0) : NULL;
    vec D = {0};
    for (int64_t at = 0; at < s->columns; at += LANES) {
        if (at == 0 || a->D.strides[1])
            D = load_skip(&a->D, s, at);
        vec sum = vec_fma(D, vec_load(v + at), vec_load(out + at));
        if (z)
            sum *= vec_silu(vec_gather(z, a->z.dtype, at, 1, s->columns - at));
        vec_store(out + at, sum);
    }
}

/* The first token's gates are already in lane `lane` of `first`. */
INLINE void set_gates(const forward_task *task, const slice *s, int64_t t, const gates *first,
                      int lane, step *now) {
    if (t == task->tokens.begin) {
        now->decay = first->decay[lane];
        now->beta = first->beta[lane];
    } else {
        const gates own = load_gates(task, s->head, t, 1, false);
        now->decay = own.decay[0];
        now->beta = own.beta[0];
    }
}

static void store_draft(const forward_task *task, const slice *s, int64_t t) {
    const lr_tensor *pool = &task->r->snapshot_pool;
    int fault = 0; /* the host's indices have been checked */
    const int64_t row = draft_row(task->drafts, task->sequence, t - task->tokens.begin, &fault);
    const matrix to = slice_state(task, s, pool, row < 0 ? NULL : element_at(pool, row, 0, 0));
    FOR_ISA(store_panels)(&to, s->panels, task->keys);
}

static void run_slice(const forward_task *task, const slice *s, const gates *first, int lane) {
    const recurrence *r = task->r;
    const recurrence_tensors *a = &r->args;
    const matrix from = slice_state(task, s, &a->state_in, task->state_in);
    const matrix to = slice_state(task, s, &a->state_out, task->state_out);
    const int64_t count = task->tokens.end - task->tokens.begin;
    _Alignas(vec) float v[TASK_COLUMNS];
    _Alignas(vec) float out[TASK_COLUMNS];
    step now = {task->k, task->q, v, out, .delta_rule = r->delta_rule};

    if (task->drafts)
        FOR_ISA(load_panels)(s->panels, task->keys, &from);
    moving_state state = task->resumes || task->drafts
                             ? (moving_state){from, to, s->panels}
                             : FOR_ISA(begin_steps)(&from, &to, count, s->panels);
    for (int64_t t = task->tokens.begin; t < task->tokens.end; t++) {
        if (count > 1 || has_new_keys(task, s)) {
            load_key(task, &a->k, s, t, 1, task->k);
            load_key(task, &a->q, s, t, r->scale, task->q);
        }
        load_row(v, column_at(task, &a->v, s, t, 0), a->v.dtype, s->columns,
                 round_up(s->columns, PANEL));
        set_gates(task, s, t, first, lane, &now);
        FOR_ISA(take_step)(&state, &now);
        if (!r->delta_rule)
            apply_ssd_epilogue(task, s, t, v, out);
        store_row(column_at(task, &a->out, s, t, 0), a->out.dtype, out, s->columns);
        if (task->drafts)
            store_draft(task, s, t);
    }
    FOR_ISA(end_steps)(&state);
}

/* The slices belong to consecutive heads, so their first gates are found for LANES heads at once.
 */
void FOR_ISA(attention_recurrent)(const forward_task *task) {
    gates first = {0};
    for (int i = 0; i < task->slice_count; i++) {
        if (i % LANES == 0 && task->tokens.begin < task->tokens.end)
            first = load_gates(task, task->slices[i].head, task->tokens.begin,
                               task->slice_count - i, true);
        run_slice(task, &task->slices[i], &first, i % LANES);
    }
}
