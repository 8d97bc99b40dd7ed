/* The Mamba-2 scan, a token at a time. Each passes over the state once, as steps.h says, with B for
 * k, C for q and delta x for u. */
#include "backend_cpu/ops/ssd.h"

typedef struct {
    step step;
    vec u[TASK_COLUMNS / LANES];
    float y[TASK_COLUMNS];
} token;

static void step_in_pool(token *x, const matrix *from, const matrix *to) {
    enum { STRIP = STEP_VECTORS * LANES };
    int64_t column = 0;
    for (; to->column_step == 1 && column + STRIP <= to->columns; column += STRIP)
        advance_rows(x->step, passage_at(from, to, column), x->u + column / LANES, x->y + column,
                     STEP_VECTORS);
    for (; column < to->columns; column += LANES)
        if (to->column_step == 1)
            advance_rows(x->step, passage_at(from, to, column), x->u + column / LANES,
                         x->y + column, 1);
        else
            advance_columns(x->step, passage_at(from, to, column), (const float *)x->u + column,
                            x->y + column);
}

static void step_in_panels(token *x, const piece *p) {
    for (int64_t column = 0; column < p->columns; column += PANEL) {
        float *panel = p->panels + column * x->step.keys;
        advance_rows(x->step, (passage){panel, PANEL, panel, PANEL}, x->u + column / LANES,
                     x->y + column, PANEL_VECTORS);
    }
}

/* Gates a vector of a token's columns, and stores it. */
INLINE void store_output(const ssd_task *task, const piece *p, int64_t t, int64_t column, vec y) {
    const lr_ssd_args *a = task->args;
    const int64_t count = p->columns - column;
    if (a->z.dtype)
        y *= vec_silu(vec_gather(column_at(task, &a->z, p, t, column), a->z.dtype, 0, 1, count));
    vec_scatter(column_at(task, &a->out, p, t, column), a->out.dtype, 0, 1, count, y);
}

static void run_piece(const ssd_task *task, const piece *p) {
    const lr_ssd_args *a = task->args;
    const matrix in = piece_state(task, p, &a->state_in, &a->slots_in);
    const matrix out = piece_state(task, p, &a->state_out, &a->slots_out);
    const bool in_pool = steps_in_pool(&in, &out) && task->tokens.end > task->tokens.begin;
    const bool has_projections = p > task->pieces && task->tokens.end == task->tokens.begin + 1;
    float x[TASK_COLUMNS];
    token now;

    if (!in_pool)
        load_panels(p->panels, task->keys, &in);
    for (int64_t t = task->tokens.begin; t < task->tokens.end; t++) {
        if (!has_projections) {
            load_projection(task, &a->B, t, task->B);
            load_projection(task, &a->C, t, task->C);
        }
        const steps own = load_steps(task, p->head, t, 1);
        now.step = (step){task->keys, task->B, task->C, own.decay[0]};
        load_row(x, column_at(task, &a->x, p, t, 0), a->x.dtype, p->columns,
                 round_up(p->columns, PANEL));
        for (int64_t column = 0; column < round_up(p->columns, PANEL); column += LANES)
            now.u[column / LANES] = vec_load(x + column) * own.delta[0];
        if (in_pool)
            step_in_pool(&now, t == task->tokens.begin ? &in : &out, &out);
        else
            step_in_panels(&now, p);
        for (int64_t column = 0; column < p->columns; column += LANES)
            store_output(task, p, t, column,
                         vec_fma(load_skip(&a->D, p, column), vec_load(x + column),
                                 vec_load(now.y + column)));
    }
    if (!in_pool)
        store_panels(&out, p->panels, task->keys);
}

void FOR_ISA(ssd_recurrent)(const ssd_task *task) {
    for (int i = 0; i < task->piece_count; i++)
        run_piece(task, &task->pieces[i]);
}
