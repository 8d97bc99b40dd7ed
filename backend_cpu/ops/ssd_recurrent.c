/* The Mamba-2 scan, a token at a time: a step of steps.h, with B for k, C for q, x for v and delta
 * for its gain. */
#include "backend_cpu/ops/ssd.h"

/* Adds the term of D to a token's columns, gates them and stores them. */
INLINE void store_outputs(const ssd_task *task, const piece *p, int64_t t, const float *x,
                          float *y) {
    const lr_ssd_args *a = task->args;
    const void *z = a->z.dtype ? column_at(task, &a->z, p, t, 0) : NULL;
    vec D = {0};
    for (int64_t at = 0; at < p->columns; at += LANES) {
        if (at == 0 || a->D.strides[1])
            D = load_skip(&a->D, p, at);
        vec sum = vec_fma(D, vec_load(x + at), vec_load(y + at));
        if (z)
            sum *= vec_silu(vec_gather(z, a->z.dtype, at, 1, p->columns - at));
        vec_store(y + at, sum);
    }
    store_row(column_at(task, &a->out, p, t, 0), a->out.dtype, y, p->columns);
}

/* The first token's step is in one lane of `first`. */
static void run_piece(const ssd_task *task, const piece *p, const steps *first, int lane) {
    const lr_ssd_args *a = task->args;
    const matrix in = piece_state(task, p, &a->state_in, &a->slots_in);
    const matrix out = piece_state(task, p, &a->state_out, &a->slots_out);
    const int64_t count = task->tokens.end - task->tokens.begin;
    const bool has_projections = p > task->pieces && count == 1;
    _Alignas(vec) float x[TASK_COLUMNS];
    _Alignas(vec) float y[TASK_COLUMNS];

    moving_state state = FOR_ISA(begin_steps)(&in, &out, count, p->panels);
    for (int64_t t = task->tokens.begin; t < task->tokens.end; t++) {
        if (!has_projections) {
            load_projection(task, &a->B, t, task->B);
            load_projection(task, &a->C, t, task->C);
        }
        load_row(x, column_at(task, &a->x, p, t, 0), a->x.dtype, p->columns,
                 round_up(p->columns, PANEL));
        step now = {
            task->B, task->C, x, y, .decay = first->decay[lane], .gain = first->delta[lane]};
        if (t > task->tokens.begin) {
            const steps own = load_steps(task, p->head, t, 1, false);
            now.decay = own.decay[0];
            now.gain = own.delta[0];
        }
        FOR_ISA(take_step)(&state, &now);
        store_outputs(task, p, t, x, y);
    }
    FOR_ISA(end_steps)(&state);
}

/* Pieces are of consecutive heads, so a decode step finds a vector of their steps at once. */
void FOR_ISA(ssd_recurrent)(const ssd_task *task) {
    steps first = {0};
    for (int i = 0; i < task->piece_count; i++) {
        if (i % LANES == 0 && task->tokens.begin < task->tokens.end)
            first = load_steps(task, task->pieces[i].head, task->tokens.begin,
                               task->piece_count - i, true);
        run_piece(task, &task->pieces[i], &first, i % LANES);
    }
}
