#include "backend_cpu/reference/reference.h"

#include <math.h>
#include <string.h>

enum { STATES, SUMS, PROJECTIONS };

typedef struct {
    double x;
    double raw; /* dt + dt_bias */
    double delta;
    double z;
} token;

/* The forward pass keeps one channel's state. The backward pass keeps that state at every token of
 * a sequence, and the gradients of one group's B and C. */
lr_status reference_selective_scan_plan(const job *j, plan *p) {
    const int64_t vector = j->size.of[STATE_DIM] * (int64_t)sizeof(double);
    const int64_t time = j->backward ? j->size.of[TIME] : 0;
    p->name = "float64 recurrence";
    p->region[STATES] = plan_reserve(p, time + 1, vector);
    p->region[SUMS] = plan_reserve(p, j->backward ? 2 : 0, vector);
    p->region[PROJECTIONS] = plan_reserve(p, 2 * j->size.of[BATCH] * time, vector);
    return LR_OK;
}

static int64_t group_of(const lr_selective_scan_args *a, int64_t c) {
    return c / (a->x.shape[2] / a->B.shape[2]);
}

static token get_token(const lr_selective_scan_args *a, int64_t row, int64_t t, int64_t c) {
    const double raw = get(&a->dt, row, t, c, 0) + get(&a->dt_bias, c, 0, 0, 0);
    return (token){get(&a->x, row, t, c, 0), raw, a->dt_softplus ? softplus(raw) : raw,
                   get(&a->z, row, t, c, 0)};
}

/* Takes the state from `before` to `after`, and returns the output before its gate. */
static double step(const lr_selective_scan_args *a, int64_t row, int64_t t, int64_t c,
                   const double *before, double *after) {
    const token in = get_token(a, row, t, c);
    const int64_t group = group_of(a, c);
    double y = get(&a->D, c, 0, 0, 0) * in.x;
    for (int64_t n = 0; n < a->A.shape[1]; n++) {
        after[n] = exp(in.delta * get(&a->A, c, n, 0, 0)) * before[n] +
                   in.delta * in.x * get(&a->B, row, t, group, n);
        y += after[n] * get(&a->C, row, t, group, n);
    }
    return y;
}

static void load_state(const lr_selective_scan_args *a, const sequence *s, int64_t c, double *h) {
    const int64_t from = pool_row(&a->state_in, &a->slots_in, s);
    for (int64_t n = 0; n < a->A.shape[1]; n++)
        h[n] = from < 0 ? 0 : get(&a->state_in, from, c, n, 0);
}

static void forward_channel(const lr_selective_scan_args *a, const sequence *s, int64_t c,
                            double *h) {
    load_state(a, s, c, h);
    for (int64_t t = s->begin; t < s->end; t++)
        put(&a->out, s->row, t, c, 0,
            step(a, s->row, t, c, h, h) * gate_factor(&a->z, s->row, t, c, 0));
    const int64_t to = pool_row(&a->state_out, &a->slots_out, s);
    for (int64_t n = 0; to >= 0 && n < a->A.shape[1]; n++)
        put(&a->state_out, to, c, n, 0, h[n]);
}

lr_status reference_selective_scan_forward(const job *j, const plan *p) {
    clear_token_outputs(j);
    for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)
        for (int64_t c = 0; c < j->size.of[CHANNELS]; c++)
            forward_channel(&j->args.selective_scan, &s, c, job_region(j, p, STATES));
    return LR_OK;
}

typedef struct {
    const lr_selective_scan_args *args;
    const lr_selective_scan_args *grads;
    int64_t state_dim;
    double *states; /* [time + 1, state_dim] */
    double *d_h;    /* [state_dim] */
    double *d_A;    /* [state_dim] */
    double *d_B;    /* [batch, time, state_dim] */
    double *d_C;    /* [batch, time, state_dim] */
    double d_D;
    double d_bias;
} tape;

static void step_back(tape *w, int64_t row, int64_t t, int64_t c) {
    const lr_selective_scan_args *a = w->args;
    const token in = get_token(a, row, t, c);
    const double *before = w->states + t * w->state_dim;
    double *after = w->states + (t + 1) * w->state_dim;
    const double y = step(a, row, t, c, before, after);
    const double d_out = get(&w->grads->out, row, t, c, 0);
    const double d_y = d_out * (a->z.dtype ? in.z * sigmoid(in.z) : 1);
    const int64_t group = group_of(a, c);
    const int64_t at = (row * a->x.shape[1] + t) * w->state_dim;

    /* The gradient of delta x. */
    double d_input = 0;
    double d_delta = 0;
    for (int64_t n = 0; n < w->state_dim; n++) {
        const double rate = get(&a->A, c, n, 0, 0);
        w->d_h[n] += d_y * get(&a->C, row, t, group, n);
        w->d_C[at + n] += d_y * after[n];
        w->d_B[at + n] += w->d_h[n] * in.delta * in.x;
        d_input += w->d_h[n] * get(&a->B, row, t, group, n);
        w->d_h[n] *= exp(in.delta * rate);
        w->d_A[n] += w->d_h[n] * before[n] * in.delta;
        d_delta += isinf(rate) ? 0 : w->d_h[n] * before[n] * rate;
    }
    const double d_dt = (d_delta + d_input * in.x) * (a->dt_softplus ? sigmoid(in.raw) : 1);
    put(&w->grads->x, row, t, c, 0, d_input * in.delta + d_y * get(&a->D, c, 0, 0, 0));
    put(&w->grads->dt, row, t, c, 0, d_dt);
    put(&w->grads->z, row, t, c, 0, d_out * y * silu_slope(in.z));
    w->d_D += d_y * in.x;
    w->d_bias += d_dt;
}

static void backward_sequence(tape *w, const sequence *s, int64_t c) {
    load_state(w->args, s, c, w->states + s->begin * w->state_dim);
    for (int64_t t = s->begin; t < s->end; t++)
        step(w->args, s->row, t, c, w->states + t * w->state_dim,
             w->states + (t + 1) * w->state_dim);
    for (int64_t n = 0; n < w->state_dim; n++)
        w->d_h[n] = get(&w->grads->state_out, s->index, c, n, 0);
    for (int64_t t = s->end - 1; t >= s->begin; t--)
        step_back(w, s->row, t, c);
    for (int64_t n = 0; n < w->state_dim; n++)
        put(&w->grads->state_in, s->index, c, n, 0, w->d_h[n]);
}

static void backward_channel(const job *j, tape *w, int64_t c) {
    memset(w->d_A, 0, (size_t)w->state_dim * sizeof(double));
    w->d_D = 0;
    w->d_bias = 0;
    for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)
        backward_sequence(w, &s, c);
    for (int64_t n = 0; n < w->state_dim; n++)
        put(&w->grads->A, c, n, 0, 0, w->d_A[n]);
    put(&w->grads->D, c, 0, 0, 0, w->d_D);
    put(&w->grads->dt_bias, c, 0, 0, 0, w->d_bias);
}

lr_status reference_selective_scan_backward(const job *j, const plan *p) {
    const int64_t *size = j->size.of;
    const int64_t width = size[CHANNELS] / size[GROUPS];
    const int64_t elements = size[BATCH] * size[TIME] * size[STATE_DIM];
    tape w = {.args = &j->args.selective_scan,
              .grads = &j->grads.selective_scan,
              .state_dim = size[STATE_DIM],
              .states = job_region(j, p, STATES),
              .d_h = job_region(j, p, SUMS),
              .d_B = job_region(j, p, PROJECTIONS)};
    w.d_A = w.d_h + w.state_dim;
    w.d_C = w.d_B + elements;

    clear_token_outputs(j);
    for (int64_t group = 0; group < size[GROUPS]; group++) {
        memset(w.d_B, 0, (size_t)(2 * elements) * sizeof(double));
        for (int64_t c = group * width; c < (group + 1) * width; c++)
            backward_channel(j, &w, c);
        for (int64_t i = 0; i < elements; i++) {
            const int64_t row = i / w.state_dim / size[TIME];
            const int64_t t = i / w.state_dim % size[TIME];
            put(&w.grads->B, row, t, group, i % w.state_dim, w.d_B[i]);
            put(&w.grads->C, row, t, group, i % w.state_dim, w.d_C[i]);
        }
    }
    return LR_OK;
}
