/* The backward pass of gated_delta and ssd, one token at a time. core/families/recurrence.h has the
 * equations. The columns of a state are independent, so it records the states of only one column at
 * a time. */
#include "core/families/recurrence.h"

#include "backend_cpu/reference/reference.h"

#include <string.h>

enum { KEYS, TOKENS, SUMS };

/* One token of one head. */
typedef struct {
    double decay;
    double beta;
    /* The derivative of beta with respect to dt. */
    double beta_slope;
    double e;
    double d_log_decay;
    double d_beta;
} token;

/* One sequence of one head of q and k. Arrays are [tokens, key_dim] unless they say otherwise. */
typedef struct {
    recurrence r;
    sequence s;
    const lr_gated_delta_args *delta; /* valid for the delta rule */
    int64_t length;
    double *q; /* after the norm and the scale */
    double *k;
    double *d_q;
    double *d_k;
    /* It has one more row, for the incoming state. */
    double *states;
    double *d_state; /* [key_dim] */
    token *tokens;
    double *d_A;    /* [heads] */
    double *d_bias; /* [heads] */
    double *d_D;    /* [heads, value_dim] */
} tape;

lr_status reference_attention_plan_backward(const job *j, plan *p) {
    const recurrence r = describe_recurrence(j);
    p->name = "float64 recurrence";
    p->region[KEYS] =
        plan_reserve(p, 5 * j->size.of[TIME] + 2, r.key_dim * (int64_t)sizeof(double));
    p->region[TOKENS] = plan_reserve(p, j->size.of[TIME], sizeof(token));
    p->region[SUMS] = plan_reserve(p, r.heads, (r.value_dim + 2) * (int64_t)sizeof(double));
    return LR_OK;
}

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static double norm_factor(const tape *w, const lr_tensor *view, int64_t t, int64_t key_head) {
    double squares = 0;
    for (int64_t i = 0; i < w->r.key_dim; i++)
        squares += pow(get(view, w->s.row, w->s.begin + t, key_head, i), 2);
    return w->r.l2norm ? 1 / sqrt(squares + 1e-6) : 1;
}

static void get_keys(const tape *w, const lr_tensor *view, int64_t key_head, double scale,
                     double *x) {
    for (int64_t t = 0; t < w->length; t++, x += w->r.key_dim) {
        const double factor = scale * norm_factor(w, view, t, key_head);
        for (int64_t i = 0; i < w->r.key_dim; i++)
            x[i] = factor * get(view, w->s.row, w->s.begin + t, key_head, i);
    }
}

/* Takes the gradient back through get_keys. */
static void put_keys(const tape *w, const lr_tensor *view, const lr_tensor *to, int64_t key_head,
                     double scale, const double *x, const double *d_x) {
    for (int64_t t = 0; t < w->length; t++, x += w->r.key_dim, d_x += w->r.key_dim) {
        const double factor = scale * norm_factor(w, view, t, key_head);
        const double along = w->r.l2norm ? dot(x, d_x, w->r.key_dim) / (scale * scale) : 0;
        for (int64_t i = 0; i < w->r.key_dim; i++)
            put(to, w->s.row, w->s.begin + t, key_head, i, factor * (d_x[i] - along * x[i]));
    }
}

static token get_token(const tape *w, int64_t t, int64_t h) {
    const recurrence *r = &w->r;
    const double given = get(&r->args.beta, w->s.row, w->s.begin + t, h, 0);
    if (r->delta_rule) {
        const delta_gates g = get_delta_gates(w->delta, w->s.row, w->s.begin + t, h);
        return (token){exp(g.log_decay), g.beta, g.by_beta, 0, 0, 0};
    }
    const double raw = given + get(&r->args.dt_bias, h, 0, 0, 0);
    const double free = r->softplus ? softplus(raw) : raw;
    const double delta = free < r->dt_min ? r->dt_min : free > r->dt_max ? r->dt_max : free;
    return (token){delta == 0 ? 1 : exp(delta * get(&r->args.A, h, 0, 0, 0)),
                   delta,
                   delta != free ? 0
                   : r->softplus ? sigmoid(raw)
                                 : 1,
                   0,
                   0,
                   0};
}

static void put_delta_token(const tape *w, int64_t t, int64_t h) {
    const token *x = &w->tokens[t];
    const delta_gates g = get_delta_gates(w->delta, w->s.row, w->s.begin + t, h);
    put(&w->r.grads.log_decay, w->s.row, w->s.begin + t, h, 0, g.by_dt * x->d_log_decay);
    put(&w->r.grads.beta, w->s.row, w->s.begin + t, h, 0, g.by_beta * x->d_beta);
    w->d_A[h] += g.by_A_log * x->d_log_decay;
    w->d_bias[h] += g.by_dt * x->d_log_decay;
}

static void put_ssd_token(const tape *w, int64_t t, int64_t h) {
    const token *x = &w->tokens[t];
    const double A = get(&w->r.args.A, h, 0, 0, 0);
    const double d_beta = x->beta_slope * (x->d_beta + (isinf(A) ? 0 : A * x->d_log_decay));
    put(&w->r.grads.beta, w->s.row, w->s.begin + t, h, 0, d_beta);
    w->d_A[h] += x->beta * x->d_log_decay;
    w->d_bias[h] += d_beta;
}

static void step(const tape *w, int64_t t, int64_t h, int64_t c) {
    const int64_t keys = w->r.key_dim;
    const double *k = w->k + t * keys;
    double *before = w->states + t * keys;
    token *x = &w->tokens[t];
    x->e = get(&w->r.args.v, w->s.row, w->s.begin + t, h, c) -
           (w->r.delta_rule ? x->decay * dot(before, k, keys) : 0);
    for (int64_t i = 0; i < keys; i++)
        before[keys + i] = x->decay * before[i] + x->beta * x->e * k[i];
}

/* Returns the gradient of S^T q, and finds those of z and D on the way. */
static double through_output(const tape *w, int64_t t, int64_t h, int64_t c) {
    const recurrence *r = &w->r;
    const int64_t at = w->s.begin + t;
    const double v = get(&r->args.v, w->s.row, at, h, c);
    const double d_out = get(&r->grads.out, w->s.row, at, h, c);
    const double d_y = d_out * gate_factor(&r->args.z, w->s.row, at, h, c);
    if (r->grads.z.dtype) {
        const double y = dot(w->states + (t + 1) * r->key_dim, w->q + t * r->key_dim, r->key_dim) +
                         get(&r->args.D, h, c, 0, 0) * v;
        put(&r->grads.z, w->s.row, at, h, c,
            d_out * y * silu_slope(get(&r->args.z, w->s.row, at, h, c)));
    }
    w->d_D[h * r->value_dim + (r->grads.D.rank == 1 ? 0 : c)] += d_y * v;
    return d_y;
}

static void step_back(const tape *w, int64_t t, int64_t h, int64_t c) {
    const int64_t keys = w->r.key_dim;
    const int64_t at = t * keys;
    const double *before = w->states + at;
    const double d_y = through_output(w, t, h, c);
    token *x = &w->tokens[t];
    for (int64_t i = 0; i < keys; i++) {
        w->d_state[i] += d_y * w->q[at + i];
        w->d_q[at + i] += d_y * before[keys + i];
    }
    const double d_u = dot(w->d_state, w->k + at, keys);
    const double d_recalled = w->r.delta_rule ? -x->beta * d_u : 0;
    for (int64_t i = 0; i < keys; i++) {
        w->d_k[at + i] += w->d_state[i] * x->beta * x->e + d_recalled * x->decay * before[i];
        w->d_state[i] = x->decay * (w->d_state[i] + d_recalled * w->k[at + i]);
    }
    x->d_log_decay += dot(w->d_state, before, keys);
    x->d_beta += d_u * x->e;
    put(&w->r.grads.v, w->s.row, w->s.begin + t, h, c,
        x->beta * d_u + get(&w->r.args.D, h, c, 0, 0) * d_y);
}

static void run_column(const tape *w, int64_t h, int64_t c) {
    for (int64_t i = 0; i < w->r.key_dim; i++) {
        w->states[i] = get(&w->r.args.state_in, w->s.index, h, i, c);
        w->d_state[i] = get(&w->r.grads.state_out, w->s.index, h, i, c);
    }
    for (int64_t t = 0; t < w->length; t++)
        step(w, t, h, c);
    for (int64_t t = w->length - 1; t >= 0; t--)
        step_back(w, t, h, c);
    for (int64_t i = 0; i < w->r.key_dim; i++)
        put(&w->r.grads.state_in, w->s.index, h, i, c, w->d_state[i]);
}

static void run_key_head(const tape *w, int64_t key_head) {
    const recurrence *r = &w->r;
    get_keys(w, &r->args.q, key_head, r->scale, w->q);
    get_keys(w, &r->args.k, key_head, 1, w->k);
    memset(w->d_q, 0, (size_t)(w->length * r->key_dim) * sizeof(double));
    memset(w->d_k, 0, (size_t)(w->length * r->key_dim) * sizeof(double));
    for (int64_t h = key_head * r->group; h < (key_head + 1) * r->group; h++) {
        for (int64_t t = 0; t < w->length; t++)
            w->tokens[t] = get_token(w, t, h);
        for (int64_t c = 0; c < r->value_dim; c++)
            run_column(w, h, c);
        for (int64_t t = 0; t < w->length; t++)
            (r->delta_rule ? put_delta_token : put_ssd_token)(w, t, h);
    }
    put_keys(w, &r->args.q, &r->grads.q, key_head, r->scale, w->q, w->d_q);
    put_keys(w, &r->args.k, &r->grads.k, key_head, 1, w->k, w->d_k);
}

static void put_parameters(const tape *w) {
    const recurrence *r = &w->r;
    for (int64_t h = 0; h < r->heads; h++) {
        put(&r->grads.A, h, 0, 0, 0, w->d_A[h]);
        put(&r->grads.dt_bias, h, 0, 0, 0, w->d_bias[h]);
        for (int64_t c = 0; c < (r->grads.D.rank == 1 ? 1 : r->value_dim); c++)
            put(&r->grads.D, h, c, 0, 0, w->d_D[h * r->value_dim + c]);
    }
}

lr_status reference_attention_backward(const job *j, const plan *p) {
    tape w = {describe_recurrence(j),
              BEFORE_FIRST,
              &j->args.gated_delta,
              .q = job_region(j, p, KEYS),
              .tokens = job_region(j, p, TOKENS),
              .d_A = job_region(j, p, SUMS)};
    const int64_t rows = j->size.of[TIME] * w.r.key_dim;
    w.k = w.q + rows;
    w.d_q = w.k + rows;
    w.d_k = w.d_q + rows;
    w.d_state = w.d_k + rows;
    w.states = w.d_state + w.r.key_dim;
    w.d_bias = w.d_A + w.r.heads;
    w.d_D = w.d_bias + w.r.heads;
    memset(w.d_A, 0, (size_t)w.r.heads * (size_t)(w.r.value_dim + 2) * sizeof(double));

    clear_token_outputs(j);
    while (next_sequence(j, &w.s)) {
        w.length = w.s.end - w.s.begin;
        for (int64_t key_head = 0; key_head < w.r.heads / w.r.group; key_head++)
            run_key_head(&w, key_head);
    }
    put_parameters(&w);
    return LR_OK;
}
