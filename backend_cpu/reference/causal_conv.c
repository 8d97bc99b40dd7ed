#include "backend_cpu/reference/reference.h"

lr_status reference_causal_conv_plan(const job *j, plan *p) {
    (void)j;
    p->name = "float64 loops";
    return LR_OK;
}

/* Token t, which before the sequence's first is in its state. */
static double input(const lr_causal_conv_args *a, const sequence *s, int64_t t, int64_t c) {
    if (t >= s->begin)
        return get(&a->x, s->row, t, c, 0);
    const int64_t from = pool_row(&a->state_in, &a->slots_in, s);
    return from < 0 ? 0 : get(&a->state_in, from, c, a->state_in.shape[2] - (s->begin - t), 0);
}

static void forward_channel(const lr_causal_conv_args *a, const sequence *s, int64_t c) {
    const int64_t history = a->weight.shape[1] - 1;
    for (int64_t t = s->begin; t < s->end; t++) {
        double sum = get(&a->bias, c, 0, 0, 0);
        for (int64_t tap = 0; tap <= history; tap++)
            sum += get(&a->weight, c, tap, 0, 0) * input(a, s, t - history + tap, c);
        put(&a->out, s->row, t, c, 0, a->silu ? sum * sigmoid(sum) : sum);
    }
    /* In place, entry i comes from entry i or a later one. */
    const int64_t to = pool_row(&a->state_out, &a->slots_out, s);
    for (int64_t i = 0; to >= 0 && i < history; i++)
        put(&a->state_out, to, c, i, 0, input(a, s, s->end - history + i, c));
}

lr_status reference_causal_conv_forward(const job *j, const plan *p) {
    (void)p;
    clear_token_outputs(j);
    for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)
        for (int64_t c = 0; c < j->size.of[CHANNELS]; c++)
            forward_channel(&j->args.causal_conv, &s, c);
    return LR_OK;
}
