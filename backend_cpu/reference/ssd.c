#include "backend_cpu/reference/reference.h"

enum { SCRATCH };

/* One head. */
typedef struct {
    double *state; /* [head_dim, state_dim] */
    double *B;     /* [state_dim] */
    double *C;     /* [state_dim] */
} head;

lr_status reference_ssd_plan(const job *j, plan *p) {
    p->name = "float64 recurrence";
    p->region[SCRATCH] =
        plan_reserve(p, (j->size.of[HEAD_DIM] + 2) * j->size.of[STATE_DIM], sizeof(double));
    return LR_OK;
}

static double step_size(const lr_ssd_args *a, int64_t row, int64_t t, int64_t h) {
    const double raw = get(&a->dt, row, t, h, 0) + get(&a->dt_bias, h, 0, 0, 0);
    const double delta = a->dt_softplus ? softplus(raw) : raw;
    return delta < a->dt_min ? a->dt_min : a->dt_max != 0 && delta > a->dt_max ? a->dt_max : delta;
}

static void step(const lr_ssd_args *a, const head *w, int64_t row, int64_t t, int64_t h) {
    const int64_t group = h / (a->x.shape[2] / a->B.shape[2]);
    const int64_t state_dim = a->B.shape[3];
    const double delta = step_size(a, row, t, h);
    const double decay = delta == 0 ? 1 : exp(delta * get(&a->A, h, 0, 0, 0));
    /* When the caller asks for the recurrent form, the bits must not depend on where a call
     * ends. */
    const bool rounds = rounds_each_step(a->algorithm);
    for (int64_t n = 0; n < state_dim; n++) {
        w->B[n] = get(&a->B, row, t, group, n);
        w->C[n] = get(&a->C, row, t, group, n);
    }
    for (int64_t i = 0; i < a->x.shape[3]; i++) {
        const double x = get(&a->x, row, t, h, i);
        double *state = w->state + i * state_dim;
        double y = get(&a->D, h, i, 0, 0) * x;
        for (int64_t n = 0; n < state_dim; n++) {
            const double updated = decay * state[n] + delta * x * w->B[n];
            y += updated * w->C[n];
            state[n] = rounds ? (float)updated : updated;
        }
        put(&a->out, row, t, h, i, y * gate_factor(&a->z, row, t, h, i));
    }
}

static void put_state(const lr_tensor *pool, int64_t to, const head *w, int64_t h) {
    const int64_t state_dim = pool->shape[3];
    for (int64_t e = 0; to >= 0 && e < pool->shape[2] * state_dim; e++)
        put(pool, to, h, e / state_dim, e % state_dim, w->state[e]);
}

static void run_head(const job *j, const head *w, const sequence *s, int64_t h) {
    lr_ssd_args own = j->args.ssd;
    const lr_ssd_args *a = &own;
    const lr_tensor snapshots = job_snapshot_pool(j, &a->state_out);
    const int64_t from = pool_row(&a->state_in, &a->slots_in, s);
    const int64_t state_dim = a->B.shape[3];
    own.algorithm = snapshots.dtype ? LR_ALGORITHM_RECURRENT : own.algorithm;
    for (int64_t e = 0; e < a->x.shape[3] * state_dim; e++)
        w->state[e] = from < 0 ? 0 : get(&a->state_in, from, h, e / state_dim, e % state_dim);
    for (int64_t t = s->begin; t < s->end; t++) {
        step(a, w, s->row, t, h);
        if (snapshots.dtype)
            put_state(&snapshots, snapshot_row(j, s, t), w, h);
    }
    put_state(&a->state_out, pool_row(&a->state_out, &a->slots_out, s), w, h);
}

lr_status reference_ssd_forward(const job *j, const plan *p) {
    head w = {.state = job_region(j, p, SCRATCH)};
    w.B = w.state + j->size.of[HEAD_DIM] * j->size.of[STATE_DIM];
    w.C = w.B + j->size.of[STATE_DIM];

    clear_token_outputs(j);
    for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)
        for (int64_t h = 0; h < j->size.of[HEADS]; h++)
            run_head(j, &w, &s, h);
    return LR_OK;
}
