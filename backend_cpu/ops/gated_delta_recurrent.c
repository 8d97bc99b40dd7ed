/* The gated delta rule, a token at a time: a step of steps.h that corrects, with beta for its gain.
 */
#include "backend_cpu/ops/gated_delta.h"

void FOR_ISA(gated_delta_recurrent)(const delta_task *task) {
    const lr_gated_delta_args *a = task->args;
    const span tokens = task->tokens;
    float *k = task->k_and_q;
    float *q = task->k_and_q + task->keys;
    _Alignas(vec) float v[MAX_COLUMNS];
    _Alignas(vec) float out[MAX_COLUMNS];

    moving_state state = FOR_ISA(begin_steps)(&task->state_in, &task->state_out,
                                              tokens.end - tokens.begin, task->state);
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        load_key(task, &a->k, t, 1, k);
        load_key(task, &a->q, t, a->scale, q);
        load_row(v, columns_at(task, &a->v, t), a->v.dtype, task->columns,
                 round_up(task->columns, PANEL));
        const step now = {k,
                          q,
                          v,
                          out,
                          .decay = expf(load_gate(task, &a->log_decay, t)),
                          .gain = load_gate(task, &a->beta, t),
                          .corrects = true};
        FOR_ISA(take_step)(&state, &now);
        store_row(columns_at(task, &a->out, t), a->out.dtype, out, task->columns);
    }
    FOR_ISA(end_steps)(&state);
}
