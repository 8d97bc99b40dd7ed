/* The gated delta rule, a token at a time: a step of steps.h that corrects, with beta for its gain.
 */
#include "backend_cpu/ops/gated_delta.h"

static void run_piece(const delta_task *task, const piece *p) {
    const lr_gated_delta_args *a = task->args;
    const span tokens = task->tokens;
    float *k = task->k_and_q;
    float *q = task->k_and_q + task->keys;
    _Alignas(vec) float v[MAX_COLUMNS];
    _Alignas(vec) float out[MAX_COLUMNS];

    moving_state state =
        FOR_ISA(begin_steps)(&p->state_in, &p->state_out, tokens.end - tokens.begin, p->panels);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        if (has_new_keys(task, p) || tokens.end - tokens.begin > 1) {
            load_key(task, &a->k, p, t, 1, k);
            load_key(task, &a->q, p, t, a->scale, q);
        }
        load_row(v, columns_at(task, &a->v, p, t), a->v.dtype, p->columns,
                 round_up(p->columns, PANEL));
        const step now = {k,
                          q,
                          v,
                          out,
                          .decay = expf(load_gate(task, &a->log_decay, p, t)),
                          .gain = load_gate(task, &a->beta, p, t),
                          .delta_rule = true};
        FOR_ISA(take_step)(&state, &now);
        store_row(columns_at(task, &a->out, p, t), a->out.dtype, out, p->columns);
    }
    FOR_ISA(end_steps)(&state);
}

void FOR_ISA(gated_delta_recurrent)(const delta_task *task) {
    for (int i = 0; i < task->piece_count; i++)
        run_piece(task, &task->pieces[i]);
}
