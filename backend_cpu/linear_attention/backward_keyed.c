/* Both directions of the backward pass through one chunk, in the keyed form. core/families/keyed.h
 * has the equations and the names. */
#include "backend_cpu/linear_attention/backward_task.h"
#include "backend_cpu/linear_attention/keyed_chunk.h"
#include "backend_cpu/primitives/rows.h"

enum { CHUNK = BACK_CHUNK, TOKEN_PANEL = CHUNK * PANEL };

static keyed_chunk empty_chunk(const back_task *task, int64_t begin, bool backwards) {
    prefetcher *next = backwards ? task->backward_prefetch : task->forward_prefetch;
    start_prefetch(next, begin + (backwards ? -CHUNK : CHUNK), CHUNK);
    return (keyed_chunk){
        .r = task->r,
        .length = CHUNK,
        .keys = task->keys,
        .next = next,
        .rows = task->keyed + (KEYED_OPERANDS + 1) * CHUNK * task->keys,
        .tokens = {task->tokens.row, begin, min64(begin + CHUNK, task->tokens.end)}};
}

void FOR_ISA(keyed_forward)(const back_task *task, int64_t begin, const float *before, float *after,
                            float *e) {
    keyed_chunk c = empty_chunk(task, begin, false);
    _Alignas(vec) float v[TOKEN_PANEL];
    for (int64_t h = 0; h < task->heads; h++) {
        FOR_ISA(start_keyed_chunk)(&c, c.tokens, task->first_head + h, false);
        for (int64_t column = 0; column < task->columns; column += PANEL, e += TOKEN_PANEL) {
            const int64_t at = (h * task->columns + column) * task->keys;
            FOR_ISA(load_token_panel)(&c, &task->r->args.v, column, v);
            FOR_ISA(take_keyed_panel)(&c, before + at, v, e, NULL, after ? after + at : NULL);
        }
    }
}

/* ---- The gradients of the operands and of the triangles ---- */

typedef struct {
    keyed_chunk c;
    /* F, dO, E and V, which go with the operands of those indices. Each is in panels, and also
     * transposed as [columns, CHUNK]. */
    const float *tokens[KEYED_OPERANDS];
    float *transposed[KEYED_OPERANDS];
    bool has[KEYED_OPERANDS];
    float *d_operand[KEYED_OPERANDS];         /* [CHUNK, keys] */
    _Alignas(vec) float d_decay[MAX_KEY_DIM]; /* d_lambda */
    _Alignas(vec) keyed_triangle d_triangle[2][2];
} chunk_gradients;

/* Computes some rows of to = x y, where x is `count` rows in panels and y is [columns, CHUNK]. */
INLINE void sum_over_columns(int64_t first, int rows, const back_task *task, float *to,
                             const float *x, int64_t count, const float *y) {
    for (int64_t token = 0; token < CHUNK; token += PANEL) {
        prefetch_share(task->backward_prefetch);
        tile sum = {0};
        for (int64_t column = 0; column < task->columns; column += PANEL)
            tile_multiply(&sum, rows, x + column * count + first * PANEL, PANEL,
                          y + column * CHUNK + token, CHUNK, PANEL, PANEL_VECTORS);
        tile_store(to + first * CHUNK + token, CHUNK, &sum, rows, PANEL_VECTORS);
    }
}

static void multiply_rows(const back_task *task, float *to, const float *x, int64_t count,
                          const float *y) {
    OVER_TILES(sum_over_columns, count, task, to, x, count, y);
}

static void differentiate_operand(const back_task *task, chunk_gradients *x, int which,
                                  const float *state) {
    float *by_key = task->keyed + KEYED_OPERANDS * CHUNK * task->keys;
    if (!x->has[which]) {
        memset(x->d_operand[which], 0, (size_t)(CHUNK * task->keys) * sizeof(float));
        return;
    }
    for (int64_t at = 0; at < task->columns * CHUNK; at += TOKEN_PANEL)
        transpose_rows(x->transposed[which] + at, x->tokens[which] + at, CHUNK, PANEL);
    multiply_rows(task, by_key, state, task->keys, x->transposed[which]);
    transpose_rows(x->d_operand[which], by_key, task->keys, CHUNK);
}

static void differentiate_triangles(const back_task *task, chunk_gradients *x) {
    memset(x->d_triangle, 0, sizeof x->d_triangle);
    for (int reader = 0; reader < 2; reader++)
        for (int writer = 0; writer < 2; writer++)
            if (x->has[reader] && x->has[WRITER_B + writer])
                multiply_rows(task, x->d_triangle[reader][writer][0], x->tokens[reader], CHUNK,
                              x->transposed[WRITER_B + writer]);
}

static void differentiate_decay(const back_task *task, chunk_gradients *x, const float *state,
                                const float *d_state) {
    for (int64_t key = 0; key < task->keys; key++) {
        vec sum = {0};
        for (int64_t at = key * PANEL; at < task->columns * task->keys; at += PANEL * task->keys)
            UNROLLED (n, PANEL_VECTORS)
                sum = vec_fma(vec_load(state + at + n * LANES), vec_load(d_state + at + n * LANES),
                              sum);
        x->d_decay[key] = vec_sum(sum);
    }
}

/* ---- The sweep over the tokens ---- */

/* The gradients of one token's readers and writers, and of its log_decay, for LANES keys. */
typedef struct {
    vec of[KEYED_OPERANDS];
    vec log_decay;
} token_gradients;

INLINE token_gradients sweep_token(chunk_gradients *x, int64_t t, int64_t key) {
    const keyed_chunk *c = &x->c;
    const vec w = vec_load(token_row(c, t, DECAY_ROW) + key);
    const vec b = vec_load(token_row(c, t, WRITER_B) + key);
    const vec k = vec_load(token_row(c, t, WRITER_K) + key);
    token_gradients d = {.log_decay = vec_load(x->d_decay + key)};
    UNROLLED (which, KEYED_OPERANDS)
        d.of[which] = vec_load(x->d_operand[which] + t * c->keys + key);
    vec_store(x->d_decay + key, d.log_decay * w + d.of[WRITER_B] * b + d.of[WRITER_K] * k);
    for (int64_t i = CHUNK - 1; i > t; i--) {
        vec through = {0};
        vec by_writer[2] = {{0}};
        UNROLLED (reader, 2) {
            float *at = x->d_operand[reader] + i * c->keys + key;
            const vec own = vec_load(token_row(c, i, reader) + key);
            const float by_b = x->d_triangle[reader][WITH_E][i][t];
            const float by_k = x->d_triangle[reader][WITH_V][i][t];
            through += vec_load(at) * own;
            by_writer[WITH_E] += own * by_b;
            by_writer[WITH_V] += own * by_k;
            vec_store(at, vec_load(at) * w + b * by_b + k * by_k);
        }
        const vec later = vec_load(token_row(c, i, DECAY_ROW) + key);
        d.log_decay = vec_fma(d.log_decay, later, through);
        UNROLLED (writer, 2)
            d.of[WRITER_B + writer] = vec_fma(d.of[WRITER_B + writer], later, by_writer[writer]);
    }
    d.log_decay *= w;
    return d;
}

INLINE void add_to(float *sum, vec x) {
    vec_store(sum, vec_load(sum) + x);
}

INLINE row gradient_row(const keyed_chunk *c, const lr_tensor *view, int64_t t) {
    void *first =
        view->dtype ? element_at(view, c->tokens.row, c->tokens.begin + t, c->head) : NULL;
    return (row){first, view->dtype, view->strides[3]};
}

/* Takes the gradients of a token's readers and writers back to the op's inputs. */
static void finish_token(const back_task *task, chunk_gradients *x, int64_t t, float *sums) {
    const keyed_chunk *c = &x->c;
    const recurrence *r = task->r;
    const float own_b = x->d_triangle[READER_Q][WITH_E][t][t];
    const float own_k = x->d_triangle[READER_Q][WITH_V][t][t];
    vec d_beta = {0};
    vec d_given = {0};
    vec d_A_log = {0};
    for (int64_t key = 0; key < task->keys; key += LANES) {
        const float *rows = token_row(c, t, 0) + key;
        const vec w = vec_load(rows + DECAY_ROW * c->keys);
        const vec q = vec_load(rows + Q_ROW * c->keys);
        const vec k = vec_load(rows + K_ROW * c->keys);
        const vec bonus = load_by_key(&r->args.bonus, c->head, key, 1);
        token_gradients d = sweep_token(x, t, key);
        const vec d_q = r->args.bonus.dtype ? d.of[READER_Q] : d.of[READER_Q] * w;
        const vec d_b = d.of[WRITER_B] + q * own_b;
        vec d_k = d.of[WRITER_K] + q * bonus * own_k;
        if (!r->args.bonus.dtype)
            d.log_decay += d_q * q;
        if (r->delta_rule) {
            d_k = d_b * c->betas[t].beta - d.of[READER_A] * w;
            d.log_decay -= d.of[READER_A] * w * k;
            d_beta += d_b * k;
        }
        const vec own = d.log_decay * vec_load(rows + DECAY_SLOPE_ROW * c->keys);
        d_given += own;
        d_A_log += d.log_decay * vec_load(rows + RATE_SLOPE_ROW * c->keys);
        add_to(task->q + t * c->keys + key,
               d_q + vec_load(rows + WRITER_B * c->keys) * own_b + k * bonus * own_k);
        add_to(task->k + t * c->keys + key, d_k);
        add_to(sums + 2 + key, own);
        add_to(sums + 2 + c->keys + key, q * k * own_k);
        row_store(gradient_row(c, &r->grads.a, t), 0, key, r->key_dim, d.of[READER_A]);
        row_store(gradient_row(c, &r->grads.b, t), 0, key, r->key_dim, d_b);
        if (r->grads.log_decay.rank == 4)
            row_store(gradient_row(c, &r->grads.log_decay, t), 0, key, r->key_dim, own);
    }
    sums[0] += vec_sum(d_A_log);
    sums[1] += vec_sum(d_given);
    row_store(gradient_row(c, &r->grads.beta, t), 0, 0, 1,
              vec_splat(vec_sum(d_beta) * c->betas[t].beta_slope));
    if (r->grads.log_decay.rank == 3)
        row_store(gradient_row(c, &r->grads.log_decay, t), 0, 0, 1, vec_splat(vec_sum(d_given)));
}

/* ---- The whole chunk ---- */

/* What needs dS as it is after the chunk comes first. */
static void run_head(const back_task *task, chunk_gradients *x, const float *state,
                     float *d_state) {
    const recurrence *r = task->r;
    float *f = task->by_token + KEYED_OPERANDS * CHUNK * task->columns;
    float *d_out = f + CHUNK * task->columns;
    _Alignas(vec) float d_v[TOKEN_PANEL];
    x->tokens[READER_A] = x->tokens[WRITER_K] = f; /* which holds V until F replaces it */
    x->tokens[READER_Q] = d_out;
    if (state) {
        for (int64_t column = 0; column < task->columns && x->has[WRITER_K]; column += PANEL)
            FOR_ISA(load_token_panel)(&x->c, &r->args.v, column, f + column * CHUNK);
        differentiate_operand(task, x, WRITER_B, d_state);
        differentiate_operand(task, x, WRITER_K, d_state);
        differentiate_decay(task, x, state, d_state);
    }
    for (int64_t column = 0; column < task->columns; column += PANEL) {
        float *panel = d_state + column * task->keys;
        FOR_ISA(load_token_panel)(&x->c, &r->grads.out, column, d_out + column * CHUNK);
        FOR_ISA(take_keyed_panel)(&x->c, panel, d_out + column * CHUNK, f + column * CHUNK,
                                  r->grads.v.dtype ? d_v : NULL, panel);
        if (r->grads.v.dtype)
            FOR_ISA(store_token_panel)(&x->c, &r->grads.v, column, d_v);
    }
    if (state) {
        differentiate_operand(task, x, READER_A, state);
        differentiate_operand(task, x, READER_Q, state);
        differentiate_triangles(task, x);
    }
}

void FOR_ISA(keyed_backward)(const back_task *task, int64_t begin, const float *before,
                             const float *e, float *d_states) {
    chunk_gradients x = {.c = empty_chunk(task, begin, true)};
    for (int which = 0; which < KEYED_OPERANDS; which++) {
        x.has[which] = has_keyed_operand(task->r, which);
        x.transposed[which] = task->by_token + which * task->columns * CHUNK;
        x.d_operand[which] = task->keyed + which * task->keys * CHUNK;
    }
    memset(task->q, 0, (size_t)(CHUNK * task->keys) * sizeof(float));
    memset(task->k, 0, (size_t)(CHUNK * task->keys) * sizeof(float));
    for (int64_t h = 0; h < task->heads; h++) {
        const int64_t at = h * task->keys * task->columns;
        FOR_ISA(start_keyed_chunk)(&x.c, x.c.tokens, task->first_head + h, true);
        x.tokens[WRITER_B] = e ? e + h * CHUNK * task->columns : NULL;
        run_head(task, &x, before ? before + at : NULL, d_states + at);
        for (int64_t t = 0; t < x.c.tokens.end - begin && before; t++)
            finish_token(task, &x, t, task->sums + h * sums_per_head(task->r));
    }
}
