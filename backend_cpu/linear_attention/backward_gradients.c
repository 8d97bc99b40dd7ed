/* Takes the gradient back through one chunk, as matrix products. core/families/recurrence.h has the
 * equations, in which
 *
 *     w_j = c_j dS^T k_j + sum_{i>=j} g_ij (q_i . k_j) dy_i - sum_{i>j} g_ij (k_i . k_j) beta_i w_i
 *
 * and dy is the gradient of the output before ssd's z. The gradients of q and k are computed
 * transposed, with one token in each lane. No state then has to be transposed, and the terms of the
 * gates are sums down the columns. */
#include "backend_cpu/linear_attention/backward_chunk.h"

#include <math.h>

enum { M, N };

typedef struct {
    chunk c;
    /* M and N are summed over the task's heads. */
    _Alignas(vec) square pairs[2];
    /* The rest belong to one head. */
    const float *state;
    const float *e;
    float *d_state;
    float *sums;
    /* These three are panels of tokens. */
    float *d_y;
    float *w;
    float *d_v;
    /* These three are [columns, CHUNK]. */
    float *d_y_t;
    float *d_v_t;
    float *u_t;
    /* g_ij (q_i . k_j), transposed. */
    _Alignas(vec) square p_t;
    /* The terms of log_decay's gradient that depend on both i and j. */
    _Alignas(vec) square pair_terms;
    /* The terms that have the decay through token i. */
    float through[CHUNK];
    /* The terms that have the decay after token j. */
    float after[CHUNK];
    float d_beta[CHUNK];
} chunk_gradients;

static vec load_skip(const chunk *c, int64_t column) {
    const lr_tensor *D = &c->task->r->args.D;
    const row skips = {D->dtype ? element_at(D, c->head, 0, 0) : NULL, D->dtype, D->strides[1]};
    return row_load(skips, 0, column, c->task->r->value_dim);
}

/* ---- ssd's output gate ---- */

/* Recomputes y = diag(a) Q S + P U + V diag(D). */
static void find_outputs(const chunk_gradients *x, int64_t column, float *y) {
    const chunk *c = &x->c;
    const float *v = x->e + column * CHUNK;
    multiply_keys(c, y, PANEL, c->task->q, x->state + column * c->task->keys);
    for (int at = 0; at < PANEL; at += LANES) {
        const vec D = load_skip(c, column + at);
        for (int i = 0; i < c->tokens; i++) {
            vec sum =
                vec_load(y + i * PANEL + at) * c->from_start[i] + D * vec_load(v + i * PANEL + at);
            for (int j = 0; j <= i; j++)
                sum += vec_load(v + j * PANEL + at) * (x->p_t[j][i] * c->beta[j]);
            vec_store(y + i * PANEL + at, sum);
        }
    }
}

static void undo_gate(const chunk_gradients *x, int64_t column, float *d_y) {
    const recurrence *r = x->c.task->r;
    _Alignas(vec) float z[TOKEN_PANEL];
    _Alignas(vec) float d_z[TOKEN_PANEL] = {0};
    load_block(&x->c, &r->args.z, column, z);
    if (r->grads.z.dtype)
        find_outputs(x, column, d_z);
    for (int at = 0; at < TOKEN_PANEL; at += LANES) {
        const silu_pair gate = vec_silu_and_slope(vec_load(z + at));
        vec_store(d_z + at, vec_load(d_z + at) * vec_load(d_y + at) * gate.slope);
        vec_store(d_y + at, vec_load(d_y + at) * gate.value);
    }
    if (r->grads.z.dtype)
        store_block(&x->c, &r->grads.z, column, d_z);
}

/* ---- The values ---- */

/* `sum` is a tile of K dS. */
INLINE void finish_w(int64_t first, int rows, tile *sum, const chunk_gradients *x, int64_t column) {
    UNROLLED (j, rows)
        UNROLLED (v, PANEL_VECTORS)
            sum->at[j][v] *= x->c.g[CHUNK - 1][first + j];
    tile_multiply(sum, rows, &x->p_t[first][first], CHUNK, x->d_y + column * CHUNK + first * PANEL,
                  PANEL, CHUNK - first, PANEL_VECTORS);
    tile_store(x->w + column * CHUNK + first * PANEL, PANEL, sum, rows, PANEL_VECTORS);
}

INLINE void find_w(product_unit unit, const chunk_gradients *x, int64_t column) {
    const back_task *task = x->c.task;
    const float *d_state =
        operand_b(unit, x->d_state + column * task->keys, task->keys, PANEL, task->spare);
    const product p = product_of(unit, x->c.next, task->k, d_state, PANEL, task->keys);
    OVER_PRODUCT(finish_w, p, CHUNK, x, column);
}

/* Stores dv, with D's term, and adds to D's gradient. */
static void store_values(const chunk_gradients *x, int64_t column) {
    const recurrence *r = x->c.task->r;
    const float *d_y = x->d_y + column * CHUNK;
    _Alignas(vec) float loaded[TOKEN_PANEL];
    _Alignas(vec) float d_v[TOKEN_PANEL];
    const float *v = x->e ? x->e + column * CHUNK : loaded;
    if (r->grads.D.dtype && !x->e)
        load_block(&x->c, &r->args.v, column, loaded);
    for (int first = 0; first < PANEL; first += LANES) {
        const vec D = load_skip(&x->c, column + first);
        vec d_D = {0};
        for (int at = first; at < TOKEN_PANEL; at += PANEL) {
            vec_store(d_v + at,
                      vec_fma(D, vec_load(d_y + at), vec_load(x->d_v + column * CHUNK + at)));
            if (r->grads.D.dtype)
                d_D = vec_fma(vec_load(d_y + at), vec_load(v + at), d_D);
        }
        vec_store(x->sums + 2 + column + first, vec_load(x->sums + 2 + column + first) + d_D);
    }
    if (r->grads.v.dtype)
        store_block(&x->c, &r->grads.v, column, d_v);
}

static void find_values(chunk_gradients *x) {
    const chunk *c = &x->c;
    const recurrence *r = c->task->r;
    _Alignas(vec) square p;
    _Alignas(vec) square l;
    _Alignas(vec) square l_t;
    for (int i = 0; i < CHUNK; i++)
        for (int j = 0; j < CHUNK; j += LANES) {
            const vec g = vec_load(&c->g[i][j]);
            vec_store(&p[i][j], vec_load(&c->qk[i][j]) * g);
            if (r->delta_rule)
                vec_store(&l[i][j], vec_load(&c->kk[i][j]) * g * -c->beta[i]);
        }
    transpose_rows(x->p_t[0], p[0], CHUNK, CHUNK);
    if (r->delta_rule)
        transpose_rows(l_t[0], l[0], CHUNK, CHUNK);

    for (int64_t column = 0; column < c->task->columns; column += PANEL) {
        const int64_t at = column * CHUNK;
        load_block(c, &r->grads.out, column, x->d_y + at);
        if (r->args.z.dtype)
            undo_gate(x, column, x->d_y + at);
        WITH_UNIT(find_w, c->task->unit, x, column);
        if (r->delta_rule)
            substitute(x->w + at, l_t, true);
        scale_rows(x->d_v + at, x->w + at, c->beta);
        store_values(x, column);
    }
}

/* ---- The keys and the gates ---- */

/* Transposes dy, -dv and u into B operands, and finds beta's gradient w . e on the way. */
static void transpose_values(chunk_gradients *x) {
    const int64_t columns = x->c.task->columns;
    for (int64_t at = 0; at < columns * CHUNK; at += TOKEN_PANEL) {
        transpose_rows(x->d_y_t + at, x->d_y + at, CHUNK, PANEL);
        transpose_rows(x->d_v_t + at, x->w + at, CHUNK, PANEL);
        transpose_rows(x->u_t + at, x->e + at, CHUNK, PANEL);
    }
    for (int i = 0; i < CHUNK; i += LANES) {
        const vec beta = vec_load(x->c.beta + i);
        vec d_beta = {0};
        for (int64_t at = i; at < columns * CHUNK; at += CHUNK) {
            const vec w = vec_load(x->d_v_t + at);
            const vec e = vec_load(x->u_t + at);
            d_beta = vec_fma(w, e, d_beta);
            vec_store(x->d_v_t + at, w * -beta);
            vec_store(x->u_t + at, e * beta);
        }
        vec_store(x->d_beta + i, d_beta);
    }
    const product_unit unit = x->c.task->unit;
    operand_b(unit, x->d_y_t, columns, CHUNK, x->d_y_t);
    operand_b(unit, x->d_v_t, columns, CHUNK, x->d_v_t);
    operand_b(unit, x->u_t, columns, CHUNK, x->u_t);
}

/* Describes a product that sums over a head's columns, with one term for each panel. Its operands
 * are `panels`, of `height` rows, and a transposed array. */
INLINE product over_columns(product_unit unit, const back_task *task, const float *panels,
                            int64_t height, const float *transposed) {
    product p = product_of(unit, task->backward_prefetch,
                           operand_a(unit, panels, height * task->columns, task->spare), transposed,
                           CHUNK, PANEL);
    p.terms = task->columns / PANEL;
    p.a_step = height * p.depth;
    p.b_step = p.depth * CHUNK;
    return p;
}

/* Adds sum diag(decays) to `gradient`. It also multiplies that by the keys, elementwise, and adds
 * the column sums to `terms`. */
INLINE void add_state_tile(int64_t first, int rows, const tile *sum, int token, const float *decays,
                           const float *keys, float *gradient, float *terms) {
    UNROLLED (v, PANEL_VECTORS) {
        const int i = token + v * LANES;
        vec term = {0};
        UNROLLED (key, rows) {
            const int64_t at = (first + key) * CHUNK + i;
            term = vec_fma(sum->at[key][v], vec_load(keys + at), term);
            vec_store(gradient + at,
                      vec_fma(sum->at[key][v], vec_load(decays + i), vec_load(gradient + at)));
        }
        vec_store(terms + i, vec_fma(term, vec_load(decays + i), vec_load(terms + i)));
    }
}

INLINE void add_state_term_as(product_unit unit, const back_task *task, const float *state,
                              const float *transposed, const float *decays, const float *keys,
                              float *gradient, float *terms) {
    product p = over_columns(unit, task, state, task->keys, transposed);
    for (int token = 0; token < CHUNK; token += PANEL, p.b += PANEL)
        OVER_PRODUCT(add_state_tile, p, task->keys, token, decays, keys, gradient, terms);
}

static void add_state_term(const back_task *task, const float *state, const float *transposed,
                           const float *decays, const float *keys, float *gradient, float *terms) {
    WITH_UNIT(add_state_term_as, task->unit, task, state, transposed, decays, keys, gradient,
              terms);
}

INLINE void multiply_by_u(product_unit unit, const chunk_gradients *x, const float *panels,
                          square to) {
    product p = over_columns(unit, x->c.task, panels, CHUNK, x->u_t);
    for (int token = 0; token < CHUNK; token += PANEL, p.b += PANEL)
        multiply(p, CHUNK, &to[0][token], CHUNK);
}

/* Computes M from dy, or N from dv. Adds it to the sum over heads, and adds its terms to
 * pair_terms. */
static void add_pair_terms(chunk_gradients *x, bool is_n) {
    const chunk *c = &x->c;
    _Alignas(vec) square sums;
    WITH_UNIT(multiply_by_u, c->task->unit, x, is_n ? x->d_v : x->d_y, sums);
    for (int i = 0; i < CHUNK; i++)
        for (int j = 0; j < CHUNK; j += LANES) {
            vec weight = vec_load(&sums[i][j]) * vec_load(&c->g[i][j]);
            float *sum = &x->pairs[is_n ? N : M][i][j];
            if (is_n)
                weight = vec_select(vec_indices(j) < (float)i, -weight, (vec){0});
            vec_store(sum, vec_load(sum) + weight);
            vec_store(&x->pair_terms[i][j],
                      vec_fma(weight, vec_load(is_n ? &c->kk[i][j] : &c->qk[i][j]),
                              is_n ? vec_load(&x->pair_terms[i][j]) : (vec){0}));
        }
}

static void find_terms(chunk_gradients *x) {
    const chunk *c = &x->c;
    const back_task *task = c->task;
    memset(x->through, 0, sizeof x->through);
    memset(x->after, 0, sizeof x->after);
    transpose_values(x);
    add_state_term(task, x->state, x->d_y_t, c->from_start, task->q_t, task->d_q_t, x->through);
    add_state_term(task, x->d_state, x->u_t, c->g[CHUNK - 1], task->k_t, task->d_k_t, x->after);
    add_pair_terms(x, false);
    if (!task->r->delta_rule)
        return;
    add_state_term(task, x->state, x->d_v_t, c->from_start, task->k_t, task->d_k_t, x->through);
    add_pair_terms(x, true);
}

static float dot_states(const float *a, const float *b, int64_t count) {
    vec sums[4] = {{0}};
    for (int64_t i = 0; i < count; i += 4 * LANES)
        UNROLLED (v, 4)
            sums[v] = vec_fma(vec_load(a + i + v * LANES), vec_load(b + i + v * LANES), sums[v]);
    return vec_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
}

static void store_gates(chunk_gradients *x) {
    const chunk *c = &x->c;
    const recurrence *r = c->task->r;
    float d_log_decay[CHUNK];
    float through = c->from_start[CHUNK - 1] *
                    dot_states(x->state, x->d_state, c->task->keys * c->task->columns);
    /* For each j, its own terms and those of its pairs with i >= t. */
    vec after[CHUNK / LANES];
    memcpy(after, x->after, sizeof after);
    for (int t = CHUNK - 1; t >= 0; t--) {
        vec sum = {0};
        UNROLLED (v, CHUNK / LANES) {
            after[v] += vec_load(&x->pair_terms[t][v * LANES]);
            sum += vec_select(vec_indices(v * LANES) < (float)t, after[v], (vec){0});
        }
        through += x->through[t];
        d_log_decay[t] = through + vec_sum(sum);
    }
    float sums[2] = {0};
    for (int t = 0; t < c->tokens && (r->delta_rule || r->unit_beta); t++) {
        x->d_beta[t] *= c->slope[t];
        sums[0] += c->rate_slope[t] * d_log_decay[t];
        d_log_decay[t] *= c->decay_slope[t];
        sums[1] += d_log_decay[t];
    }
    for (int t = 0; t < c->tokens && !r->delta_rule && !r->unit_beta; t++) {
        const float d_delta = x->d_beta[t] + (isinf(c->A) ? 0 : c->A * d_log_decay[t]);
        x->d_beta[t] = c->slope[t] == 0 ? 0 : d_delta * c->slope[t];
        sums[0] += c->beta[t] * d_log_decay[t];
        sums[1] += x->d_beta[t];
    }
    x->sums[0] += sums[0];
    x->sums[1] += sums[1];
    copy_row(gate_row(c, &r->grads.log_decay), float_row(d_log_decay), c->tokens);
    copy_row(gate_row(c, &r->grads.beta), float_row(r->unit_beta ? d_log_decay : x->d_beta),
             c->tokens);
}

/* ---- The state's gradient, and the whole chunk ---- */

/* Computes to <- factor to + a b, where a is q_operand or k_operand. With two terms it adds K^T
 * times the CHUNK rows that follow b. b has the pitch of the result, and is packed in place. */
INLINE void add_tokens(product_unit unit, const back_task *task, float *to, int64_t pitch,
                       float factor, const float *a, float *b, int terms) {
    product p = product_of(unit, task->backward_prefetch, a, b, pitch, CHUNK);
    p.terms = terms;
    p.a_step = task->k_operand - a;
    p.b_step = CHUNK * pitch;
    for (int i = 0; i < terms; i++)
        operand_b(unit, b + i * p.b_step, CHUNK, PANEL, b + i * p.b_step);
    multiply_add(p, task->keys, to, pitch, to, factor);
}

static void update_state_gradient(const chunk_gradients *x) {
    const chunk *c = &x->c;
    const back_task *task = c->task;
    _Alignas(vec) float rows[2][TOKEN_PANEL];
    float against[CHUNK];
    for (int i = 0; i < CHUNK; i++)
        against[i] = -c->from_start[i];
    for (int64_t column = 0; column < task->columns; column += PANEL) {
        scale_rows(rows[0], x->d_y + column * CHUNK, c->from_start);
        if (task->r->delta_rule)
            scale_rows(rows[1], x->d_v + column * CHUNK, against);
        WITH_UNIT(add_tokens, task->unit, task, x->d_state + column * task->keys, PANEL,
                  c->from_start[CHUNK - 1], task->q_operand, rows[0], 1 + task->r->delta_rule);
    }
}

static void add_triangles(chunk_gradients *x) {
    const back_task *task = x->c.task;
    _Alignas(vec) square m_t;
    _Alignas(vec) square n_t;
    transpose_rows(m_t[0], x->pairs[M][0], CHUNK, CHUNK);
    transpose_rows(n_t[0], x->pairs[N][0], CHUNK, CHUNK);
    for (int i = 0; i < CHUNK; i++)
        for (int j = 0; j < CHUNK; j += LANES)
            vec_store(&x->pairs[N][i][j], vec_load(&n_t[i][j]) + vec_load(&x->pairs[N][i][j]));
    for (int token = 0; token < CHUNK; token += PANEL) {
        WITH_UNIT(add_tokens, task->unit, task, task->d_q_t + token, CHUNK, 1, task->k_operand,
                  &m_t[0][token], 1);
        WITH_UNIT(add_tokens, task->unit, task, task->d_k_t + token, CHUNK, 1, task->q_operand,
                  &x->pairs[M][0][token], 1 + task->r->delta_rule);
    }
    transpose_rows(task->q, task->d_q_t, task->keys, CHUNK);
    transpose_rows(task->k, task->d_k_t, task->keys, CHUNK);
}

void FOR_ISA(chunk_backward)(const back_task *task, int64_t begin, const float *before,
                             const float *e, float *d_states) {
    const recurrence *r = task->r;
    chunk_gradients x;
    float **const arrays[TOKEN_ARRAYS] = {&x.d_y, &x.w, &x.d_v, &x.d_y_t, &x.d_v_t, &x.u_t};
    for (int i = 0; i < TOKEN_ARRAYS; i++)
        *arrays[i] = task->by_token + i * task->columns * CHUNK;
    memset(x.pairs, 0, sizeof x.pairs);
    memset(task->d_q_t, 0, (size_t)task->keys * CHUNK * sizeof(float));
    memset(task->d_k_t, 0, (size_t)task->keys * CHUNK * sizeof(float));
    start_chunk(&x.c, task, begin, -1);
    task = take_k(&x.c);
    load_keys(&x.c, &r->args.q, r->scale, task->q, task->q_t, task->q_operand);
    multiply_by_keys(&x.c, x.c.qk, task->q);

    for (int64_t h = 0; h < task->heads; h++) {
        x.state = before ? before + h * task->keys * task->columns : NULL;
        x.e = e ? e + h * CHUNK * task->columns : NULL;
        x.d_state = d_states + h * task->keys * task->columns;
        x.sums = task->sums + h * (2 + task->columns);
        load_gates(&x.c, task->first_head + h);
        find_values(&x);
        if (r->wants_keys || r->wants_gates)
            find_terms(&x);
        if (r->wants_gates)
            store_gates(&x);
        update_state_gradient(&x);
    }
    if (r->wants_keys)
        add_triangles(&x);
}
