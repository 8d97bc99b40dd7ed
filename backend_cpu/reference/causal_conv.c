#include "backend_cpu/reference/reference.h"

lr_status reference_causal_conv_plan(const job *j, plan *p) {
    (void)j;
    p->name = "float64 loops";
    return LR_OK;
}

/* One channel of one sequence, with the inputs before its first token. */
typedef struct {
    const lr_causal_conv_args *args;
    const sequence *sequence;
    int64_t index;
    int64_t history;
    double before[MAX_TAPS];
} channel;

static channel open_channel(const job *j, const index_tables *tables, const sequence *s,
                            int64_t c) {
    const lr_causal_conv_args *a = &j->args.causal_conv;
    const int64_t from = pool_row(&a->state_in, &a->slots_in, s);
    channel own = {a, s, c, .history = tables->size.lookback};
    for (int64_t i = 0; from >= 0 && i < own.history; i++)
        own.before[i] = get(&a->state_in, from, c, first_column(tables, s->index) + i, 0);
    return own;
}

static double input(const channel *c, int64_t t) {
    const sequence *s = c->sequence;
    return t >= s->begin ? get(&c->args->x, s->row, t, c->index, 0)
                         : c->before[c->history - (s->begin - t)];
}

static double convolve(const channel *c, int64_t t) {
    double sum = get(&c->args->bias, c->index, 0, 0, 0);
    for (int64_t tap = 0; tap <= c->history; tap++)
        sum += get(&c->args->weight, c->index, tap, 0, 0) * input(c, t - c->history + tap);
    return sum;
}

static void forward_channel(const index_tables *tables, channel c) {
    const lr_causal_conv_args *a = c.args;
    const sequence *s = c.sequence;
    for (int64_t t = s->begin; t < s->end; t++) {
        const double sum = convolve(&c, t);
        put(&a->out, s->row, t, c.index, 0, a->silu ? sum * sigmoid(sum) : sum);
    }
    int64_t highest = 0;
    int fault = 0;
    for (int64_t entry = 0; entry <= tables->size.snapshots; entry++) {
        const history_store to =
            read_history_store(tables, s->index, entry, s->end - s->begin, &highest, &fault);
        for (int64_t i = 0; i < to.count; i++)
            put(&a->state_out, to.row, c.index, i, 0, input(&c, s->begin + to.first + i));
    }
}

lr_status reference_causal_conv_forward(const job *j, const plan *p) {
    (void)p;
    const index_tables tables = describe_indices(j, -1);
    clear_token_outputs(j);
    for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)
        for (int64_t c = 0; c < j->size.of[CHANNELS]; c++)
            forward_channel(&tables, open_channel(j, &tables, &s, c));
    return LR_OK;
}

/* `d_filter` holds the taps and then the bias. */
static void backward_channel(channel own, const lr_causal_conv_args *grads, double *d_filter) {
    const lr_causal_conv_args *a = own.args;
    const sequence *s = own.sequence;
    const int64_t c = own.index;
    const int64_t history = own.history;
    double d_inputs[MAX_TAPS]; /* of tokens t - history to t */
    for (int64_t i = 0; i < history; i++)
        d_inputs[i] = get(&grads->state_out, s->index, c, i, 0);
    for (int64_t t = s->end - 1; t >= s->begin; t--) {
        const double d_sum =
            get(&grads->out, s->row, t, c, 0) * (a->silu ? silu_slope(convolve(&own, t)) : 1);
        for (int64_t tap = history; tap >= 0; tap--) {
            d_inputs[tap] = (tap ? d_inputs[tap - 1] : 0) + d_sum * get(&a->weight, c, tap, 0, 0);
            d_filter[tap] += d_sum * input(&own, t - history + tap);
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
    const index_tables tables = describe_indices(j, -1);
    clear_token_outputs(j);
    for (int64_t c = 0; c < j->size.of[CHANNELS]; c++) {
        double d_filter[MAX_TAPS + 1] = {0};
        for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)
            backward_channel(open_channel(j, &tables, &s, c), grads, d_filter);
        for (int64_t tap = 0; tap < j->size.of[TAPS]; tap++)
            put(&grads->weight, c, tap, 0, 0, d_filter[tap]);
        put(&grads->bias, c, 0, 0, 0, d_filter[j->size.of[TAPS]]);
    }
    return LR_OK;
}
