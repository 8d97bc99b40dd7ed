/* The gated delta rule, a token at a time:
 *
 *     u = beta (v - decay S^T k);   S <- decay S + k u^T;   out = S^T q
 *
 * Each token passes over the state twice: to recall by k, and then as steps.h says. The first pass
 * sums as the second does, so that it too gives the same bits in either memory order. */
#include "backend_cpu/ops/gated_delta.h"

enum { STRIP = STEP_VECTORS * LANES };

typedef struct {
    step step;
    float beta;
    float v[MAX_COLUMNS];
    float out[MAX_COLUMNS];
} token;

INLINE vec correction(const token *x, int64_t column, vec recalled) {
    return vec_fma(vec_splat(-x->step.decay), recalled, vec_load(x->v + column)) * x->beta;
}

INLINE void step_by_rows(token *x, passage s, int64_t column, int vectors) {
    vec u[STEP_VECTORS] = {{0}};
    for (int64_t lane = 0; lane < LANES; lane++) {
        vec sum[STEP_VECTORS] = {{0}};
        for (int64_t key = lane; key < x->step.keys; key += LANES)
            UNROLLED (v, vectors)
                sum[v] = vec_fma(vec_splat(x->step.k[key]),
                                 vec_load(s.from + key * s.from_pitch + v * LANES), sum[v]);
        UNROLLED (v, vectors)
            u[v] += sum[v];
    }
    UNROLLED (v, vectors)
        u[v] = correction(x, column + v * LANES, u[v]);
    advance_rows(x->step, s, u, x->out + column, vectors);
}

static void step_by_columns(token *x, passage s, int64_t column) {
    vec sums[LANES] = {{0}};
    for (int64_t key = 0; key < x->step.keys; key += LANES)
        UNROLLED (c, LANES)
            sums[c] = vec_fma(vec_load(x->step.k + key), vec_load(s.from + c * s.from_pitch + key),
                              sums[c]);
    float u[LANES];
    vec_store(u, correction(x, column, add_lanes(sums)));
    advance_columns(x->step, s, u, x->out + column);
}

static void step_in_pool(token *x, const matrix *from, const matrix *to) {
    int64_t column = 0;
    for (; to->column_step == 1 && column + STRIP <= to->columns; column += STRIP)
        step_by_rows(x, passage_at(from, to, column), column, STEP_VECTORS);
    for (; column < to->columns; column += LANES)
        if (to->column_step == 1)
            step_by_rows(x, passage_at(from, to, column), column, 1);
        else
            step_by_columns(x, passage_at(from, to, column), column);
}

static void step_in_panels(token *x, const delta_task *task) {
    for (int64_t column = 0; column < task->columns; column += PANEL) {
        float *panel = task->state + column * task->keys;
        step_by_rows(x, (passage){panel, PANEL, panel, PANEL}, column, PANEL_VECTORS);
    }
}

void FOR_ISA(gated_delta_recurrent)(const delta_task *task) {
    const lr_gated_delta_args *a = task->args;
    const bool in_pool =
        steps_in_pool(&task->state_in, &task->state_out) && task->tokens.end > task->tokens.begin;
    float *k = task->k_and_q;
    float *q = task->k_and_q + task->keys;
    token x = {.step = {.keys = task->keys, .k = k, .q = q}};

    if (!in_pool)
        load_panels(task->state, task->keys, &task->state_in);
    for (int64_t t = task->tokens.begin; t < task->tokens.end; t++) {
        load_key(task, &a->k, t, 1, k);
        load_key(task, &a->q, t, a->scale, q);
        load_row(x.v, columns_at(task, &a->v, t), a->v.dtype, task->columns, task->columns);
        x.step.decay = expf(load_gate(task, &a->log_decay, t));
        x.beta = load_gate(task, &a->beta, t);
        if (in_pool)
            step_in_pool(&x, t == task->tokens.begin ? &task->state_in : &task->state_out,
                         &task->state_out);
        else
            step_in_panels(&x, task);
        store_row(columns_at(task, &a->out, t), a->out.dtype, x.out, task->columns);
    }
    if (!in_pool)
        store_panels(&task->state_out, task->state, task->keys);
}
