/* The recurrent form of linear attention, which takes one token at a time. This file loads each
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
static void step_by_head(const forward_task *task, const slice *s, int64_t t, const gates *first,
                         int lane, moving_state *state, step now) {
    const recurrence *r = task->r;
    const bool is_first = t == task->tokens.begin;
    const gates own = is_first ? *first : load_gates(task, s->head, t, 1, false);
    const float decay = own.decay[is_first ? lane : 0];
    if (task->tokens.end - task->tokens.begin > 1 || has_new_keys(task, s)) {
        load_key(r, &r->args.k, task->tokens.row, t, s->key_head, 1, task->k);
        load_key(r, &r->args.q, task->tokens.row, t, s->key_head, r->scale, task->q);
    }
    for (int64_t key = 0; key < task->keys; key += LANES)
        vec_store(task->k_t + key, vec_splat(decay));
    now = (step){task->k,   task->q,
                 now.v,     now.out,
                 task->k_t, r->delta_rule ? task->k : NULL,
                 -decay,    own.beta[is_first ? lane : 0]};
    FOR_ISA(take_step)(state, &now);
    if (!r->delta_rule && !r->unit_beta)
        apply_ssd_epilogue(task, s, t, now.v, now.out);
}

/* A token with a or with bonus reads the state as it was before, in a step of its own. */
static bool takes_two_steps(const recurrence *r) {
    return r->args.a.dtype || r->args.bonus.dtype;
}

static void add_bonus(const forward_task *task, const slice *s, const step *x, float *out) {
    vec own = {0};
    for (int64_t key = 0; key < task->keys; key += LANES)
        own += vec_load(x->q + key) * vec_load(x->k + key) *
               load_by_key(&task->r->args.bonus, s->head, key, 0);
    const vec weight = vec_splat(vec_sum(own));
    for (int64_t at = 0; at < s->columns; at += LANES)
        vec_store(out + at, vec_fma(weight, vec_load(x->v + at), vec_load(out + at)));
}

static void step_by_key(const forward_task *task, const slice *s, int64_t t, moving_state *state,
                        step now) {
    static const float zeros[TASK_COLUMNS];
    _Alignas(vec) float unused[TASK_COLUMNS];
    const recurrence *r = task->r;
    const int64_t keys = task->keys;
    float *rows = task->k;
    float *ones = rows + TOKEN_ROWS * keys;
    const token_beta own = FOR_ISA(load_keyed_token)(r, task->tokens.row, t, s->head, false, rows);
    now = (step){rows + K_ROW * keys,
                 rows + Q_ROW * keys,
                 now.v,
                 now.out,
                 rows + DECAY_ROW * keys,
                 r->delta_rule ? rows + READER_A * keys : NULL,
                 1,
                 r->delta_rule ? own.beta : 1};
    if (takes_two_steps(r)) {
        step first = {rows + WRITER_B * keys, now.q, zeros, now.out, ones, NULL, 1, 1};
        for (int64_t key = 0; key < keys; key += LANES)
            vec_store(ones + key, vec_splat(1));
        if (r->args.a.dtype) {
            first.recall = rows + READER_A * keys;
            first.decay = now.decay;
            now.decay = ones;
        }
        FOR_ISA(take_step)(state, &first);
    }
    if (r->args.bonus.dtype) {
        add_bonus(task, s, &now, now.out);
        now.out = unused;
    }
    FOR_ISA(take_step)(state, &now);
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
    const int64_t steps = (task->tokens.end - task->tokens.begin) << takes_two_steps(r);
    _Alignas(vec) float v[TASK_COLUMNS];
    _Alignas(vec) float out[TASK_COLUMNS];
    const step now = {.v = v, .out = out};

    if (task->drafts)
        FOR_ISA(load_panels)(s->panels, task->keys, &from);
    moving_state state = task->resumes || task->drafts
                             ? (moving_state){from, to, s->panels}
                             : FOR_ISA(begin_steps)(&from, &to, steps, s->panels);
    for (int64_t t = task->tokens.begin; t < task->tokens.end; t++) {
        load_row(v, column_at(task, &a->v, s, t, 0), a->v.dtype, s->columns,
                 round_up(s->columns, PANEL));
        if (r->keyed)
            step_by_key(task, s, t, &state, now);
        else
            step_by_head(task, s, t, first, lane, &state, now);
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
        if (i % LANES == 0 && !task->r->keyed && task->tokens.begin < task->tokens.end)
            first = load_gates(task, task->slices[i].head, task->tokens.begin,
                               task->slice_count - i, true);
        run_slice(task, &task->slices[i], &first, i % LANES);
    }
}
