#include "backend_cpu/reference/reference.h"

#include <math.h>

enum { STATES };

/* The maximum is key + age * log_decay. If it were accumulated, the decay would vanish beside a
 * large key, in any type. */
typedef struct {
    double num;
    double den;
    double key;
    double age;
} sums;

/* Two weights in the ratio exp(lead), of which the larger is 1. */
typedef struct {
    double past;
    double now;
} weights;

typedef struct {
    const lr_wkv4_args *args;
    int64_t index;
    double log_decay;
    double bonus;
} channel;

/* The backward pass keeps every state of one channel of one sequence. */
lr_status reference_wkv4_plan(const job *j, plan *p) {
    p->name = "float64 recurrence";
    p->region[STATES] = plan_reserve(p, j->backward ? j->size.of[TIME] : 0, sizeof(sums));
    return LR_OK;
}

static channel open_channel(const lr_wkv4_args *a, int64_t c) {
    const double log_decay = get(&a->log_decay, c, 0, 0, 0);
    return (channel){a, c, log_decay < -1e39 ? -1e39 : log_decay, get(&a->bonus, c, 0, 0, 0)};
}

static weights weigh(const channel *c, const sums *s, double age, double k, double bonus) {
    const double lead = s->den == 0 ? -INFINITY : (s->key - k) + age * c->log_decay - bonus;
    return lead < 0 ? (weights){exp(lead), 1} : (weights){1, exp(-lead)};
}

static sums step(const channel *c, sums s, double k, double v) {
    const weights w = weigh(c, &s, s.age + 1, k, 0);
    return (sums){w.past * s.num + w.now * v, w.past * s.den + w.now, w.past < 1 ? k : s.key,
                  w.past < 1 ? 0 : s.age + 1};
}

static sums load_sums(const channel *c, const sequence *s) {
    const lr_tensor *pool = &c->args->state_in;
    const int64_t from = pool_row(pool, &c->args->slots_in, s);
    if (from < 0 || get(pool, from, 1, c->index, 0) == 0)
        return (sums){0};
    return (sums){get(pool, from, 0, c->index, 0), get(pool, from, 1, c->index, 0),
                  get(pool, from, 2, c->index, 0), 0};
}

/* Rounds max to f32, and returns the factor on num and den that makes up for it. docs/ops.md says
 * how den is kept in range. */
static double round_max(const channel *c, const sums *s, float *max) {
    *max = (float)s->key;
    if (s->age == 0)
        return 1;
    const double log_den = log(fabs(s->den));
    const double decayed = s->age * c->log_decay;
    *max = (float)(s->key + decayed + (fabs(log_den) > 20 ? log_den : 0));
    return exp(fmin(fmax((s->key - *max) + decayed, -40 - log_den), 40 - log_den));
}

static void forward_channel(const channel *c, const sequence *s) {
    const lr_wkv4_args *a = c->args;
    sums state = load_sums(c, s);
    for (int64_t t = s->begin; t < s->end; t++) {
        const double k = get(&a->k, s->row, t, c->index, 0);
        const double v = get(&a->v, s->row, t, c->index, 0);
        const weights w = weigh(c, &state, state.age, k, c->bonus);
        put(&a->out, s->row, t, c->index, 0,
            (w.past * state.num + w.now * v) / (w.past * state.den + w.now));
        state = step(c, state, k, v);
    }
    const int64_t to = pool_row(&a->state_out, &a->slots_out, s);
    float max;
    const double factor = round_max(c, &state, &max);
    const double rows[] = {factor * state.num, factor * state.den, max};
    for (int row = 0; to >= 0 && row < 3; row++)
        put(&a->state_out, to, row, c->index, 0, rows[row]);
}

lr_status reference_wkv4_forward(const job *j, const plan *p) {
    (void)p;
    clear_token_outputs(j);
    for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)
        for (int64_t index = 0; index < j->size.of[CHANNELS]; index++) {
            const channel c = open_channel(&j->args.wkv4, index);
            forward_channel(&c, &s);
        }
    return LR_OK;
}

typedef struct {
    double num;
    double den;
    double log_decay;
    double bonus;
} gradients;

static void step_back(const channel *c, const lr_wkv4_args *g, const sums *before, int64_t row,
                      int64_t t, gradients *d) {
    const double k = get(&c->args->k, row, t, c->index, 0);
    const double v = get(&c->args->v, row, t, c->index, 0);
    const weights read = weigh(c, before, before->age, k, c->bonus);
    const weights write = weigh(c, before, before->age + 1, k, 0);
    const double total = read.past * before->den + read.now;
    const double out = (read.past * before->num + read.now * v) / total;
    const double d_sum = get(&g->out, row, t, c->index, 0) / total;
    const double d_bonus = d_sum * read.now * (v - out);

    put(&g->v, row, t, c->index, 0, d_sum * read.now + write.now * d->num);
    put(&g->k, row, t, c->index, 0, d_bonus + write.now * (d->num * v + d->den));
    d->bonus += d_bonus;
    d->log_decay += write.past * (d->num * before->num + d->den * before->den);
    d->num = write.past * d->num + read.past * d_sum;
    d->den = write.past * d->den - read.past * d_sum * out;
}

static void backward_channel(const channel *c, const lr_wkv4_args *g, const sequence *s,
                             sums *states, gradients *d) {
    const sums first = load_sums(c, s);
    sums state = first;
    for (int64_t t = s->begin; t < s->end; t++) {
        states[t] = state;
        state = step(c, state, get(&c->args->k, s->row, t, c->index, 0),
                     get(&c->args->v, s->row, t, c->index, 0));
    }
    float max;
    const double factor = round_max(c, &state, &max);
    d->num = factor * get(&g->state_out, s->index, 0, c->index, 0);
    d->den = factor * get(&g->state_out, s->index, 1, c->index, 0);
    for (int64_t t = s->end - 1; t >= s->begin; t--)
        step_back(c, g, &states[t], s->row, t, d);
    const double rows[] = {d->num, d->den, first.num * d->num + first.den * d->den};
    for (int row = 0; row < 3; row++)
        put(&g->state_in, s->index, row, c->index, 0, rows[row]);
}

lr_status reference_wkv4_backward(const job *j, const plan *p) {
    const lr_wkv4_args *g = &j->grads.wkv4;
    clear_token_outputs(j);
    for (int64_t index = 0; index < j->size.of[CHANNELS]; index++) {
        const channel c = open_channel(&j->args.wkv4, index);
        gradients d = {0};
        for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)
            backward_channel(&c, g, &s, job_region(j, p, STATES), &d);
        put(&g->log_decay, index, 0, 0, 0, d.log_decay);
        put(&g->bonus, index, 0, 0, 0, d.bonus);
    }
    return LR_OK;
}
