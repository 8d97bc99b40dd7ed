/* The forward pass of gated_delta and gated_linear, one token at a time. */
#include "backend_cpu/reference/reference.h"

#include <math.h>

enum { SCRATCH };

typedef struct {
    int64_t key_dim;
    int64_t value_dim;
    double *state; /* [key_dim, value_dim] */
    double *q;     /* [key_dim] */
    double *k;     /* [key_dim] */
    double *a;     /* [key_dim] */
    double *read;  /* [value_dim] */
} head;

lr_status reference_attention_plan(const job *j, plan *p) {
    const int64_t doubles = (j->size.of[KEY_DIM] + 1) * (j->size.of[VALUE_DIM] + 3);
    p->name = "float64 recurrence";
    p->region[SCRATCH] = plan_reserve(p, doubles, sizeof(double));
    return LR_OK;
}

static void get_key(const lr_tensor *view, int64_t row, int64_t t, int64_t key_head, bool l2norm,
                    double *x) {
    double squares = 0;
    for (int64_t i = 0; i < view->shape[3]; i++) {
        x[i] = get(view, row, t, key_head, i);
        squares += x[i] * x[i];
    }
    for (int64_t i = 0; l2norm && i < view->shape[3]; i++)
        x[i] /= sqrt(squares + 1e-6);
}

key_decay get_decay(const recurrence *r, int64_t row, int64_t t, int64_t h, int64_t key) {
    const double given = get(r->unit_beta ? &r->args.beta : &r->args.log_decay, row, t, h, key);
    if (!r->raw_decay)
        return (key_decay){given, 1, 0};
    const double raw = given + get(&r->args.dt_bias, h, key, 0, 0);
    const double rate = exp(get(&r->args.A, h, 0, 0, 0));
    if (r->decay_floor == 0)
        return (key_decay){-rate * softplus(raw), -rate * sigmoid(raw), -rate * softplus(raw)};
    const double log_decay = r->decay_floor * sigmoid(rate * raw);
    const double by_dt = log_decay * sigmoid(-rate * raw) * rate;
    return (key_decay){log_decay, by_dt, by_dt * raw};
}

double get_beta(const recurrence *r, int64_t row, int64_t t, int64_t h) {
    if (!r->delta_rule)
        return 1;
    const double given = get(&r->args.beta, row, t, h, 0);
    return r->beta_max != 0 ? r->beta_max * sigmoid(given) : given;
}

/* Computes read = S^T x. */
static void read_state(const head *w, const double *x) {
    for (int64_t c = 0; c < w->value_dim; c++)
        w->read[c] = 0;
    for (int64_t i = 0; i < w->key_dim; i++)
        for (int64_t c = 0; c < w->value_dim; c++)
            w->read[c] += w->state[i * w->value_dim + c] * x[i];
}

static void decay_state(const recurrence *r, const head *w, int64_t row, int64_t t, int64_t h) {
    double decay = 1;
    for (int64_t i = 0; i < w->key_dim; i++) {
        decay = i == 0 || r->keyed ? exp(get_decay(r, row, t, h, i).log) : decay;
        for (int64_t c = 0; c < w->value_dim; c++)
            w->state[i * w->value_dim + c] *= decay;
    }
}

/* Computes S += x read^T. */
static void write_state(const head *w, const double *x) {
    for (int64_t i = 0; i < w->key_dim; i++)
        for (int64_t c = 0; c < w->value_dim; c++)
            w->state[i * w->value_dim + c] += x[i] * w->read[c];
}

static void update(const recurrence *r, const head *w, int64_t row, int64_t t, int64_t h) {
    if (r->args.a.dtype) {
        get_key(&r->args.a, row, t, h, false, w->a);
        read_state(w, w->a);
    }
    decay_state(r, w, row, t, h);
    if (r->args.b.dtype) {
        get_key(&r->args.b, row, t, h, false, w->a);
        write_state(w, w->a);
    }
    if (r->delta_rule)
        read_state(w, w->k);
    const double beta = get_beta(r, row, t, h);
    for (int64_t c = 0; c < w->value_dim; c++)
        w->read[c] = beta * (get(&r->args.v, row, t, h, c) - (r->delta_rule ? w->read[c] : 0));
    write_state(w, w->k);
}

static void put_outputs(const recurrence *r, const head *w, int64_t row, int64_t t, int64_t h) {
    double own = 0;
    for (int64_t i = 0; i < w->key_dim && r->args.bonus.dtype; i++)
        own += w->q[i] * get(&r->args.bonus, h, i, 0, 0) * w->k[i];
    read_state(w, w->q);
    for (int64_t c = 0; c < w->value_dim; c++) {
        const double bonus = r->args.bonus.dtype ? own * get(&r->args.v, row, t, h, c) : 0;
        put(&r->args.out, row, t, h, c, r->scale * (w->read[c] + bonus));
    }
}

static void step(const recurrence *r, const head *w, int64_t row, int64_t t, int64_t h) {
    get_key(&r->args.q, row, t, h / r->group, r->l2norm, w->q);
    get_key(&r->args.k, row, t, h / r->group, r->l2norm, w->k);
    if (r->args.bonus.dtype)
        put_outputs(r, w, row, t, h);
    update(r, w, row, t, h);
    if (!r->args.bonus.dtype)
        put_outputs(r, w, row, t, h);

    if (rounds_each_step(r->algorithm) || r->snapshot_pool.dtype)
        for (int64_t i = 0; i < w->key_dim * w->value_dim; i++)
            w->state[i] = (float)w->state[i];
}

static void put_state(const lr_tensor *pool, int64_t to, const head *w, int64_t h) {
    for (int64_t i = 0; to >= 0 && i < w->key_dim; i++)
        for (int64_t c = 0; c < w->value_dim; c++)
            put(pool, to, h, i, c, w->state[i * w->value_dim + c]);
}

static void run_head(const job *j, const recurrence *r, const head *w, const sequence *s,
                     int64_t h) {
    const recurrence_tensors *a = &r->args;
    const int64_t from = pool_row(&a->state_in, j->sequences.slots_in, s);
    for (int64_t i = 0; i < w->key_dim; i++)
        for (int64_t c = 0; c < w->value_dim; c++)
            w->state[i * w->value_dim + c] = from < 0 ? 0 : get(&a->state_in, from, h, i, c);
    for (int64_t t = s->begin; t < s->end; t++) {
        step(r, w, s->row, t, h);
        if (r->snapshot_pool.dtype)
            put_state(&r->snapshot_pool, snapshot_row(j, s, t), w, h);
    }
    put_state(&a->state_out, pool_row(&a->state_out, j->sequences.slots_out, s), w, h);
}

lr_status reference_attention_forward(const job *j, const plan *p) {
    const recurrence r = describe_recurrence(j);
    head w = {.key_dim = j->size.of[KEY_DIM], .value_dim = j->size.of[VALUE_DIM]};
    w.state = job_region(j, p, SCRATCH);
    w.q = w.state + w.key_dim * w.value_dim;
    w.k = w.q + w.key_dim;
    w.a = w.k + w.key_dim;
    w.read = w.a + w.key_dim;

    clear_token_outputs(j);
    for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)
        for (int64_t h = 0; h < j->size.of[HEADS]; h++)
            run_head(j, &r, &w, &s, h);
    return LR_OK;
}
