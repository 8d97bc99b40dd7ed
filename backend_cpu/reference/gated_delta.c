#include "backend_cpu/reference/reference.h"

#include <math.h>

enum { SCRATCH };

typedef struct {
    int64_t key_dim;
    int64_t value_dim;
    double *state; /* [key_dim, value_dim] */
    double *q;     /* [key_dim] */
    double *k;     /* [key_dim] */
    double *read;  /* [value_dim] */
} head;

lr_status reference_gated_delta_plan(const job *j, plan *p) {
    const int64_t doubles = (j->size.of[KEY_DIM] + 1) * (j->size.of[VALUE_DIM] + 2);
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

delta_gates get_delta_gates(const lr_gated_delta_args *a, int64_t row, int64_t t, int64_t h) {
    const double beta = get(&a->beta, row, t, h, 0);
    const double raw = get(&a->dt, row, t, h, 0) + get(&a->dt_bias, h, 0, 0, 0);
    const double rate = exp(get(&a->A_log, h, 0, 0, 0));
    delta_gates g = {get(&a->log_decay, row, t, h, 0), 1, 0, beta, 1};
    if (a->decay_floor != 0) {
        g.log_decay = a->decay_floor * sigmoid(rate * raw);
        g.by_dt = g.log_decay * sigmoid(-rate * raw) * rate;
        g.by_A_log = g.by_dt * raw;
    } else if (a->dt.dtype) {
        g.log_decay = g.by_A_log = -rate * softplus(raw);
        g.by_dt = -rate * sigmoid(raw);
    }
    if (a->beta_max != 0) {
        g.beta = a->beta_max * sigmoid(beta);
        g.by_beta = g.beta * sigmoid(-beta);
    }
    return g;
}

/* Computes read = S^T x. */
static void read_state(const head *w, const double *x) {
    for (int64_t c = 0; c < w->value_dim; c++)
        w->read[c] = 0;
    for (int64_t i = 0; i < w->key_dim; i++)
        for (int64_t c = 0; c < w->value_dim; c++)
            w->read[c] += w->state[i * w->value_dim + c] * x[i];
}

static void step(const lr_gated_delta_args *a, const head *w, int64_t row, int64_t t, int64_t h) {
    const int64_t key_head = h / (a->v.shape[2] / a->k.shape[2]);
    const delta_gates gates = get_delta_gates(a, row, t, h);
    const double decay = exp(gates.log_decay);
    get_key(&a->q, row, t, key_head, a->qk_l2norm, w->q);
    get_key(&a->k, row, t, key_head, a->qk_l2norm, w->k);

    for (int64_t i = 0; i < w->key_dim * w->value_dim; i++)
        w->state[i] *= decay;

    read_state(w, w->k);
    for (int64_t c = 0; c < w->value_dim; c++)
        w->read[c] = gates.beta * (get(&a->v, row, t, h, c) - w->read[c]);
    for (int64_t i = 0; i < w->key_dim; i++)
        for (int64_t c = 0; c < w->value_dim; c++)
            w->state[i * w->value_dim + c] += w->k[i] * w->read[c];

    read_state(w, w->q);
    for (int64_t c = 0; c < w->value_dim; c++)
        put(&a->out, row, t, h, c, a->scale * w->read[c]);

    if (rounds_each_step(a->algorithm))
        for (int64_t i = 0; i < w->key_dim * w->value_dim; i++)
            w->state[i] = (float)w->state[i];
}

static void put_state(const lr_tensor *pool, int64_t to, const head *w, int64_t h) {
    for (int64_t i = 0; to >= 0 && i < w->key_dim; i++)
        for (int64_t c = 0; c < w->value_dim; c++)
            put(pool, to, h, i, c, w->state[i * w->value_dim + c]);
}

static void run_head(const job *j, const head *w, const sequence *s, int64_t h) {
    lr_gated_delta_args own = j->args.gated_delta;
    const lr_gated_delta_args *a = &own;
    const lr_tensor snapshots = job_snapshot_pool(j, &a->state_out);
    const int64_t from = pool_row(&a->state_in, &a->slots_in, s);
    own.algorithm = snapshots.dtype ? LR_ALGORITHM_RECURRENT : own.algorithm;
    for (int64_t i = 0; i < w->key_dim; i++)
        for (int64_t c = 0; c < w->value_dim; c++)
            w->state[i * w->value_dim + c] = from < 0 ? 0 : get(&a->state_in, from, h, i, c);
    for (int64_t t = s->begin; t < s->end; t++) {
        step(a, w, s->row, t, h);
        if (snapshots.dtype)
            put_state(&snapshots, snapshot_row(j, s, t), w, h);
    }
    put_state(&a->state_out, pool_row(&a->state_out, &a->slots_out, s), w, h);
}

lr_status reference_gated_delta_forward(const job *j, const plan *p) {
    head w = {.key_dim = j->size.of[KEY_DIM], .value_dim = j->size.of[VALUE_DIM]};
    w.state = job_region(j, p, SCRATCH);
    w.q = w.state + w.key_dim * w.value_dim;
    w.k = w.q + w.key_dim;
    w.read = w.k + w.key_dim;

    clear_token_outputs(j);
    for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)
        for (int64_t h = 0; h < j->size.of[HEADS]; h++)
            run_head(j, &w, &s, h);
    return LR_OK;
}
