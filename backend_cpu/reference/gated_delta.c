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
    const double decay = exp(get(&a->log_decay, row, t, h, 0));
    const double beta = get(&a->beta, row, t, h, 0);
    get_key(&a->q, row, t, key_head, a->qk_l2norm, w->q);
    get_key(&a->k, row, t, key_head, a->qk_l2norm, w->k);

    for (int64_t i = 0; i < w->key_dim * w->value_dim; i++)
        w->state[i] *= decay;

    read_state(w, w->k);
    for (int64_t c = 0; c < w->value_dim; c++)
        w->read[c] = beta * (get(&a->v, row, t, h, c) - w->read[c]);
    for (int64_t i = 0; i < w->key_dim; i++)
        for (int64_t c = 0; c < w->value_dim; c++)
            w->state[i * w->value_dim + c] += w->k[i] * w->read[c];

    read_state(w, w->q);
    for (int64_t c = 0; c < w->value_dim; c++)
        put(&a->out, row, t, h, c, a->scale * w->read[c]);

    /* When the caller asks for the recurrent form, the bits must not depend on where a call
     * ends. */
    if (a->algorithm == LR_ALGORITHM_RECURRENT)
        for (int64_t i = 0; i < w->key_dim * w->value_dim; i++)
            w->state[i] = (float)w->state[i];
}

static void run_head(const lr_gated_delta_args *a, const head *w, const sequence *s, int64_t h) {
    const int64_t from = pool_row(&a->state_in, &a->slots_in, s);
    const int64_t to = pool_row(&a->state_out, &a->slots_out, s);
    for (int64_t i = 0; i < w->key_dim; i++)
        for (int64_t c = 0; c < w->value_dim; c++)
            w->state[i * w->value_dim + c] = from < 0 ? 0 : get(&a->state_in, from, h, i, c);
    for (int64_t t = s->begin; t < s->end; t++)
        step(a, w, s->row, t, h);
    for (int64_t i = 0; to >= 0 && i < w->key_dim; i++)
        for (int64_t c = 0; c < w->value_dim; c++)
            put(&a->state_out, to, h, i, c, w->state[i * w->value_dim + c]);
}

lr_status reference_gated_delta_forward(const job *j, const plan *p) {
    const lr_gated_delta_args *a = &j->args.gated_delta;
    head w = {.key_dim = j->size.of[KEY_DIM], .value_dim = j->size.of[VALUE_DIM]};
    w.state = job_region(j, p, SCRATCH);
    w.q = w.state + w.key_dim * w.value_dim;
    w.k = w.q + w.key_dim;
    w.read = w.k + w.key_dim;

    clear_token_outputs(j);
    for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)
        for (int64_t h = 0; h < j->size.of[HEADS]; h++)
            run_head(a, &w, &s, h);
    return LR_OK;
}
