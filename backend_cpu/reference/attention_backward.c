/* The backward pass of gated_delta, gated_linear and ssd, one token at a time.
 * core/families/recurrence.h has the equations. The columns of a state are independent, so it
 * records the states of only one column at a time. */
#include "backend_cpu/reference/reference.h"

#include <string.h>

enum { KEYS, TOKENS, SUMS };

/* One token of one head. */
typedef struct {
    double beta;
    double beta_slope; /* the derivative of beta by what the call gave */
    double e;
    double recalled; /* S^T a */
    double d_beta;
} token;

/* One sequence of one head of q and k. Arrays are [tokens, key_dim] unless they say otherwise. */
typedef struct {
    recurrence r;
    sequence s;
    bool is_ssd;
    int64_t length;
    double *q; /* after the norm and the scale */
    double *k;
    double *d_q;
    double *d_k;
    /* These belong to one head. */
    double *decay;
    double *a;
    double *b;
    double *d_log_decay;
    double *d_a;
    double *d_b;
    double *bonus;   /* [key_dim] */
    double *d_state; /* [key_dim] */
    double *states;  /* with one more row, for the incoming state */
    token *tokens;
    double *d_A;     /* [heads] */
    double *d_bias;  /* [heads, key_dim] */
    double *d_bonus; /* [heads, key_dim] */
    double *d_D;     /* [heads, value_dim] */
} tape;

enum { TOKEN_ARRAYS = 10 };

static int64_t head_sums(const recurrence *r) {
    return 1 + 2 * r->key_dim + r->value_dim;
}

lr_status reference_attention_plan_backward(const job *j, plan *p) {
    const recurrence r = describe_recurrence(j);
    p->name = "float64 recurrence";
    p->region[KEYS] = plan_reserve(p, capped_product(TOKEN_ARRAYS + 1, j->size.of[TIME]) + 3,
                                   r.key_dim * (int64_t)sizeof(double));
    p->region[TOKENS] = plan_reserve(p, j->size.of[TIME], sizeof(token));
    p->region[SUMS] = plan_reserve(p, r.heads, head_sums(&r) * (int64_t)sizeof(double));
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

static token get_ssd_token(const tape *w, int64_t t, int64_t h) {
    const recurrence *r = &w->r;
    const double raw =
        get(&r->args.beta, w->s.row, w->s.begin + t, h, 0) + get(&r->args.dt_bias, h, 0, 0, 0);
    const double free = r->softplus ? softplus(raw) : raw;
    const double delta = free < r->dt_min ? r->dt_min : free > r->dt_max ? r->dt_max : free;
    const double decay = delta == 0 ? 1 : exp(delta * get(&r->args.A, h, 0, 0, 0));
    for (int64_t i = 0; i < r->key_dim; i++)
        w->decay[t * r->key_dim + i] = decay;
    return (token){.beta = delta, .beta_slope = delta != free ? 0 : r->softplus ? sigmoid(raw) : 1};
}

static token get_token(const tape *w, int64_t t, int64_t h) {
    const recurrence *r = &w->r;
    const int64_t at = w->s.begin + t;
    for (int64_t i = 0, n = t * r->key_dim; i < r->key_dim; i++, n++) {
        w->a[n] = get(&r->args.a, w->s.row, at, h, i);
        w->b[n] = get(&r->args.b, w->s.row, at, h, i);
        w->d_log_decay[n] = w->d_a[n] = w->d_b[n] = 0;
        if (!w->is_ssd)
            w->decay[n] =
                i && !r->keyed ? w->decay[n - 1] : exp(get_decay(r, w->s.row, at, h, i).log);
    }
    if (w->is_ssd)
        return get_ssd_token(w, t, h);
    const double beta = get_beta(r, w->s.row, at, h);
    const double logit = get(&r->args.beta, w->s.row, at, h, 0);
    return (token){.beta = beta, .beta_slope = r->beta_max != 0 ? beta * sigmoid(-logit) : 1};
}

static void put_token(const tape *w, int64_t t, int64_t h) {
    const recurrence *r = &w->r;
    const lr_tensor *d_decay = r->unit_beta ? &r->grads.beta : &r->grads.log_decay;
    const int64_t at = w->s.begin + t;
    double sum = 0;
    key_decay decay = {0};
    for (int64_t i = 0, n = t * r->key_dim; i < r->key_dim; i++, n++) {
        decay = i && !r->keyed ? decay : get_decay(r, w->s.row, at, h, i);
        const double d_given = decay.by_dt * w->d_log_decay[n];
        sum += d_given;
        w->d_A[h] += decay.by_A_log * w->d_log_decay[n];
        w->d_bias[h * r->key_dim + (r->grads.dt_bias.rank == 1 ? 0 : i)] += d_given;
        put(d_decay, w->s.row, at, h, d_decay->rank == 3 ? 0 : i,
            d_decay->rank == 3 ? sum : d_given);
        put(&r->grads.a, w->s.row, at, h, i, w->d_a[n]);
        put(&r->grads.b, w->s.row, at, h, i, w->d_b[n]);
    }
    if (r->delta_rule)
        put(&r->grads.beta, w->s.row, at, h, 0, w->tokens[t].beta_slope * w->tokens[t].d_beta);
}

static void put_ssd_token(const tape *w, int64_t t, int64_t h) {
    const token *x = &w->tokens[t];
    const double A = get(&w->r.args.A, h, 0, 0, 0);
    double d_log_decay = 0;
    for (int64_t i = 0; i < w->r.key_dim; i++)
        d_log_decay += w->d_log_decay[t * w->r.key_dim + i];
    const double d_beta = x->beta_slope * (x->d_beta + (isinf(A) ? 0 : A * d_log_decay));
    put(&w->r.grads.beta, w->s.row, w->s.begin + t, h, 0, d_beta);
    w->d_A[h] += x->beta * d_log_decay;
    w->d_bias[h * w->r.key_dim] += d_beta;
}

static void step(const tape *w, int64_t t, int64_t h, int64_t c) {
    const int64_t keys = w->r.key_dim;
    const int64_t at = t * keys;
    double *before = w->states + at;
    double *after = before + keys;
    token *x = &w->tokens[t];
    x->recalled = w->r.args.a.dtype ? dot(before, w->a + at, keys) : 0;
    for (int64_t i = 0; i < keys; i++)
        after[i] = w->decay[at + i] * before[i] + w->b[at + i] * x->recalled;
    x->e = get(&w->r.args.v, w->s.row, w->s.begin + t, h, c) -
           (w->r.delta_rule ? dot(after, w->k + at, keys) : 0);
    for (int64_t i = 0; i < keys; i++)
        after[i] += x->beta * x->e * w->k[at + i];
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

/* Goes back through q's reading of a state. */
static void read_back(const tape *w, int64_t t, const double *state, double d_y) {
    for (int64_t i = 0, n = t * w->r.key_dim; i < w->r.key_dim; i++, n++) {
        w->d_state[i] += d_y * w->q[n];
        w->d_q[n] += d_y * state[i];
    }
}

/* Goes back through the term (q . bonus o k) v, and returns its part of v's gradient. */
static double bonus_back(const tape *w, int64_t t, int64_t h, double d_y) {
    const double d_product = d_y * w->tokens[t].e;
    double product = 0;
    for (int64_t i = 0, n = t * w->r.key_dim; i < w->r.key_dim; i++, n++) {
        product += w->q[n] * w->bonus[i] * w->k[n];
        w->d_q[n] += d_product * w->bonus[i] * w->k[n];
        w->d_k[n] += d_product * w->bonus[i] * w->q[n];
        w->d_bonus[h * w->r.key_dim + i] += d_product * w->q[n] * w->k[n];
    }
    return d_y * product;
}

static void step_back(const tape *w, int64_t t, int64_t h, int64_t c) {
    const int64_t keys = w->r.key_dim;
    const double *before = w->states + t * keys;
    const double d_y = through_output(w, t, h, c);
    token *x = &w->tokens[t];
    if (!w->r.args.bonus.dtype)
        read_back(w, t, before + keys, d_y);
    const double d_u = dot(w->d_state, w->k + t * keys, keys);
    const double d_e = w->r.delta_rule ? -x->beta * d_u : 0;
    const double d_recalled = w->r.args.a.dtype ? dot(w->d_state, w->b + t * keys, keys) : 0;
    for (int64_t i = 0, n = t * keys; i < keys; i++, n++) {
        w->d_k[n] += w->d_state[i] * x->beta * x->e + d_e * w->decay[n] * before[i];
        w->d_a[n] += d_recalled * before[i];
        w->d_b[n] += w->d_state[i] * x->recalled;
        const double d_decayed = w->decay[n] * (w->d_state[i] + d_e * w->k[n]);
        w->d_log_decay[n] += d_decayed * before[i];
        w->d_state[i] = d_decayed + d_recalled * w->a[n];
    }
    x->d_beta += d_u * x->e;
    double d_v = x->beta * d_u + get(&w->r.args.D, h, c, 0, 0) * d_y;
    if (w->r.args.bonus.dtype) {
        read_back(w, t, before, d_y);
        d_v += bonus_back(w, t, h, d_y);
    }
    put(&w->r.grads.v, w->s.row, w->s.begin + t, h, c, d_v);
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
        for (int64_t i = 0; i < r->key_dim; i++)
            w->bonus[i] = get(&r->args.bonus, h, i, 0, 0);
        for (int64_t t = 0; t < w->length; t++)
            w->tokens[t] = get_token(w, t, h);
        for (int64_t c = 0; c < r->value_dim; c++)
            run_column(w, h, c);
        for (int64_t t = 0; t < w->length; t++)
            (w->is_ssd ? put_ssd_token : put_token)(w, t, h);
    }
    put_keys(w, &r->args.q, &r->grads.q, key_head, r->scale, w->q, w->d_q);
    put_keys(w, &r->args.k, &r->grads.k, key_head, 1, w->k, w->d_k);
}

static void put_parameters(const tape *w) {
    const recurrence *r = &w->r;
    for (int64_t h = 0; h < r->heads; h++) {
        put(&r->grads.A, h, 0, 0, 0, w->d_A[h]);
        for (int64_t i = 0; i < (r->grads.dt_bias.rank == 1 ? 1 : r->key_dim); i++)
            put(&r->grads.dt_bias, h, i, 0, 0, w->d_bias[h * r->key_dim + i]);
        for (int64_t i = 0; i < r->key_dim; i++)
            put(&r->grads.bonus, h, i, 0, 0, w->d_bonus[h * r->key_dim + i]);
        for (int64_t c = 0; c < (r->grads.D.rank == 1 ? 1 : r->value_dim); c++)
            put(&r->grads.D, h, c, 0, 0, w->d_D[h * r->value_dim + c]);
    }
}

lr_status reference_attention_backward(const job *j, const plan *p) {
    tape w = {describe_recurrence(j), BEFORE_FIRST, j->op->id == OP_ssd,
              .tokens = job_region(j, p, TOKENS), .d_A = job_region(j, p, SUMS)};
    const int64_t rows = j->size.of[TIME] * w.r.key_dim;
    double **const arrays[TOKEN_ARRAYS] = {&w.q, &w.k, &w.d_q,         &w.d_k, &w.decay,
                                           &w.a, &w.b, &w.d_log_decay, &w.d_a, &w.d_b};
    for (int i = 0; i < TOKEN_ARRAYS; i++)
        *arrays[i] = (double *)job_region(j, p, KEYS) + i * rows;
    w.bonus = w.d_b + rows;
    w.d_state = w.bonus + w.r.key_dim;
    w.states = w.d_state + w.r.key_dim;
    w.d_bias = w.d_A + w.r.heads;
    w.d_bonus = w.d_bias + (int64_t)w.r.heads * w.r.key_dim;
    w.d_D = w.d_bonus + (int64_t)w.r.heads * w.r.key_dim;
    memset(w.d_A, 0, (size_t)(w.r.heads * head_sums(&w.r)) * sizeof(double));

    clear_token_outputs(j);
    while (next_sequence(j, &w.s)) {
        w.length = w.s.end - w.s.begin;
        for (int64_t key_head = 0; key_head < w.r.heads / w.r.group; key_head++)
            run_key_head(&w, key_head);
    }
    put_parameters(&w);
    return LR_OK;
}
