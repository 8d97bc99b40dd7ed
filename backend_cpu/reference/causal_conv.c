#include "backend_cpu/reference/reference.h"

lr_status reference_causal_conv_plan(const job *j, plan *p) {
    (void)j;
    p->name = "float64 loops";
    return LR_OK;
}

/* Returns token t. Tokens before the sequence's first come from its state. */
static double input(const lr_causal_conv_args *a, const sequence *s, int64_t t, int64_t c) {
    if (t >= s->begin)
        return get(&a->x, s->row, t, c, 0);
    const int64_t from = pool_row(&a->state_in, &a->slots_in, s);
    return from < 0 ? 0 : get(&a->state_in, from, c, a->state_in.shape[2] - (s->begin - t), 0);
}

static double convolve(const lr_causal_conv_args *a, const sequence *s, int64_t t, int64_t c) {
    const int64_t history = a->weight.shape[1] - 1;
    double sum = get(&a->bias, c, 0, 0, 0);
    for (int64_t tap = 0; tap <= history; tap++)
        sum += get(&a->weight, c, tap, 0, 0) * input(a, s, t - history + tap, c);
    return sum;
}

static void forward_channel(const lr_causal_conv_args *a, const sequence *s, int64_t c) {
    const int64_t history = a->weight.shape[1] - 1;
    for (int64_t t = s->begin; t < s->end; t++) {
        const double sum = convolve(a, s, t, c);
        put(&a->out, s->row, t, c, 0, a->silu ? sum * sigmoid(sum) : sum);
    }
    /* This is safe in place, because entry i comes from entry i or a later one. */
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

/* `d_filter` holds the taps and then the bias. */
static void backward_channel(const lr_causal_conv_args *a, const lr_causal_conv_args *grads,
                             const sequence *s, int64_t c, double *d_filter) {
    const int64_t history = a->weight.shape[1] - 1;
    double d_inputs[MAX_TAPS]; /* of tokens t - history to t */
    for (int64_t i = 0; i < history; i++)
        d_inputs[i] = get(&grads->state_out, s->index, c, i, 0);
    for (int64_t t = s->end - 1; t >= s->begin; t--) {
        const double d_sum =
            get(&grads->out, s->row, t, c, 0) * (a->silu ? silu_slope(convolve(a, s, t, c)) : 1);
        for (int64_t tap = history; tap >= 0; tap--) {
            d_inputs[tap] = (tap ? d_inputs[tap - 1] : 0) + d_sum * get(&a->weight, c, tap, 0, 0);
            d_filter[tap] += d_sum * input(a, s, t - history + tap, c);
        }
        d_filter[history + 1] += d_sum;
        put(&grads->x, s->row, t, c, 0, d_inputs[history]);
    }
    for (int64_t i = 0; i < history; i++)
        put(&grads->state_in, s->index, c, i, 0, d_inputs[i]);
}

lr_status reference_causal_conv_backward(const job *j, const plan *p) {
    (void)p;
    const lr_causal_conv_args *grads = &j->grads.causal_conv;
    clear_token_outputs(j);
    for (int64_t c = 0; c < j->size.of[CHANNELS]; c++) {
        double d_filter[MAX_TAPS + 1] = {0};
        for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)
            backward_channel(&j->args.causal_conv, grads, &s, c, d_filter);
        for (int64_t tap = 0; tap < j->size.of[TAPS]; tap++)
            put(&grads->weight, c, tap, 0, 0, d_filter[tap]);
        put(&grads->bias, c, 0, 0, 0, d_filter[j->size.of[TAPS]]);
    }
    return LR_OK;
}
