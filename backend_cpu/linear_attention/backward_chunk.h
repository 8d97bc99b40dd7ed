/* Loads one chunk's keys, gates and values as f32, for both directions of the backward pass. Tokens
 * past the sequence's end are zeros with no decay, so they change nothing. */
#ifndef BACKEND_CPU_LINEAR_ATTENTION_BACKWARD_CHUNK_H
#define BACKEND_CPU_LINEAR_ATTENTION_BACKWARD_CHUNK_H

#include "backend_cpu/linear_attention/backward_task.h"
#include "backend_cpu/linear_attention/conditioning.h"
#include "backend_cpu/linear_attention/gates.h"
#include "backend_cpu/primitives/rows.h"

enum { CHUNK = BACK_CHUNK, TOKEN_PANEL = CHUNK * PANEL };

typedef float square[CHUNK][CHUNK];

typedef struct {
    const back_task *task;
    /* In an ill-conditioned chunk, `task` points to this copy. */
    back_task in_f32;
    int64_t begin;
    int64_t tokens;
    prefetcher *next;
    _Alignas(vec) square kk;
    _Alignas(vec) square qk;
    /* The rest belong to one head. */
    int64_t head;
    /* g_ij, which is 0 above the diagonal. Its last row is c_j. */
    _Alignas(vec) square g;
    float beta[CHUNK];
    /* The derivatives of gates.h. */
    float slope[CHUNK];
    float decay_slope[CHUNK];
    float rate_slope[CHUNK];
    float from_start[CHUNK]; /* a_i */
    float A;
} chunk;

static inline void start_chunk(chunk *c, const back_task *task, int64_t begin, int direction) {
    c->task = task;
    c->begin = begin;
    c->tokens = min64(CHUNK, task->tokens.end - begin);
    c->next = direction > 0 ? task->forward_prefetch : task->backward_prefetch;
    start_prefetch(c->next, begin + (int64_t)direction * CHUNK, CHUNK);
}

static inline void load_keys(const chunk *c, const lr_tensor *view, float scale, float *rows,
                             float *transposed, float *left) {
    const back_task *task = c->task;
    const span tokens = {task->tokens.row, c->begin, c->begin + c->tokens};
    load_key_rows(task->r, view, tokens, CHUNK, task->key_head, scale, rows);
    transpose_rows(transposed, rows, CHUNK, task->keys);
    if (is_packed(task->unit)) {
        pack_a(rows, rows, CHUNK * task->keys);
        pack_a(left, transposed, CHUNK * task->keys);
    }
}

INLINE void multiply_keys_as(product_unit unit, const chunk *c, float *to, int64_t pitch,
                             const float *rows, const float *b) {
    const back_task *task = c->task;
    b = operand_b(unit, b, task->keys, PANEL, task->spare);
    multiply(product_of(unit, c->next, rows, b, pitch, task->keys), CHUNK, to, pitch);
}

/* Computes to = rows b, where `rows` are the chunk's q or k, and b is one panel wide. The result
 * and b have the same pitch. */
INLINE void multiply_keys(const chunk *c, float *to, int64_t pitch, const float *rows,
                          const float *b) {
    WITH_UNIT(multiply_keys_as, c->task->unit, c, to, pitch, rows, b);
}

static inline void multiply_by_keys(const chunk *c, square to, const float *rows) {
    for (int j = 0; j < CHUNK; j += PANEL)
        multiply_keys(c, &to[0][j], CHUNK, rows, c->task->k_t + j);
}

/* Returns the head's tokens of this chunk in a gate [batch, time, heads]. */
static inline row gate_row(const chunk *c, const lr_tensor *view) {
    return (row){view->dtype ? element_at(view, c->task->tokens.row, c->begin, c->head) : NULL,
                 view->dtype, view->strides[1]};
}

static inline float head_parameter(const chunk *c, const lr_tensor *view) {
    return view->dtype ? load_float(element_at(view, c->head, 0, 0), view->dtype, 0) : 0;
}

/* Returns the head's gates of LANES tokens, from token i of the chunk on. */
INLINE gates gates_from(const chunk *c, int i) {
    const recurrence *r = c->task->r;
    return find_gates(r, row_load(gate_row(c, &r->args.log_decay), 0, i, c->tokens),
                      row_load(gate_row(c, &r->args.beta), 0, i, c->tokens),
                      vec_splat(head_parameter(c, &r->args.A)),
                      vec_splat(head_parameter(c, &r->args.dt_bias)), c->tokens - i);
}

static inline bool has_ill_conditioned_head(chunk *c) {
    gram_measure keys;
    float beta[CHUNK];
    measure_gram(&keys, c->kk[0], CHUNK);
    for (int64_t h = 0; h < c->task->heads; h++) {
        c->head = c->task->first_head + h;
        for (int i = 0; i < CHUNK; i += LANES)
            vec_store(beta + i, gates_from(c, i).beta);
        if (needs_f32_products(&keys, beta, CHUNK))
            return true;
    }
    return false;
}

static inline void take_k_as_is(chunk *c) {
    const back_task *task = c->task;
    load_keys(c, &task->r->args.k, 1, task->k, task->k_t, task->k_operand);
    if (task->r->delta_rule)
        multiply_by_keys(c, c->kk, task->k);
}

/* Loads k and computes K K^T. Returns the task to use for this chunk, which is one on FMAs
 * if any head is ill-conditioned. */
static inline const back_task *take_k(chunk *c) {
    take_k_as_is(c);
    if (is_packed(c->task->unit) && c->task->r->delta_rule && has_ill_conditioned_head(c)) {
        back_task *own = &c->in_f32;
        *own = *c->task;
        own->unit = UNIT_FMA;
        own->q_operand = own->q_t;
        own->k_operand = own->k_t;
        c->task = own;
        take_k_as_is(c);
    }
    return c->task;
}

/* Loads one head's gates and builds its decays. They are products of steps and never quotients, so
 * they are exact at any strength. */
static inline void load_gates(chunk *c, int64_t head) {
    const recurrence *r = c->task->r;
    float decay[CHUNK];
    c->head = head;
    c->A = head_parameter(c, &r->args.A);
    for (int i = 0; i < CHUNK; i += LANES) {
        const gates own = gates_from(c, i);
        vec_store(c->beta + i, own.beta);
        vec_store(c->slope + i, own.slope);
        vec_store(c->decay_slope + i, own.decay_slope);
        vec_store(c->rate_slope + i, own.rate_slope);
        vec_store(decay + i, own.decay);
    }

    float from_start = 1;
    vec g[CHUNK / LANES] = {{0}};
    for (int i = 0; i < CHUNK; i++) {
        from_start *= decay[i];
        c->from_start[i] = from_start;
        UNROLLED (v, CHUNK / LANES) {
            g[v] = vec_select(vec_indices(v * LANES) == (float)i, vec_splat(1), g[v] * decay[i]);
            vec_store(&c->g[i][v * LANES], g[v]);
        }
    }
}

/* One panel's columns of the chunk's tokens, in one of the head's activations. */
typedef struct {
    row first;
    int64_t pitch; /* in elements */
    int64_t width;
} block;

static inline block block_at(const chunk *c, const lr_tensor *view, int64_t column) {
    const int64_t size = float_bytes(view->dtype);
    return (block){
        {(char *)element_at(view, c->task->tokens.row, c->begin, c->head) + column * size,
         view->dtype, 1},
        view->strides[1],
        min64(c->task->r->value_dim - column, PANEL)};
}

INLINE void move_rows(int32_t dense, bool store, block b, int64_t tokens, float *panel,
                      int64_t first, int64_t end) {
    for (int64_t i = 0; i < tokens && first < end; i++)
        for (int64_t at = first; at < end; at += LANES)
            if (store)
                row_store(b.first, dense, i * b.pitch + at, i * b.pitch + end,
                          vec_load(panel + i * PANEL + at));
            else
                vec_store(panel + i * PANEL + at,
                          row_load(b.first, dense, i * b.pitch + at, i * b.pitch + end));
}

static inline void load_block(const chunk *c, const lr_tensor *view, int64_t column, float *panel) {
    const block b = block_at(c, view, column);
    if (b.width < PANEL || c->tokens < CHUNK)
        memset(panel, 0, TOKEN_PANEL * sizeof *panel);
    OVER_ROW(move_rows, view->dtype, true, b.width, false, b, c->tokens, panel);
}

static inline void store_block(const chunk *c, const lr_tensor *view, int64_t column,
                               float *panel) {
    const block b = block_at(c, view, column);
    OVER_ROW(move_rows, view->dtype, true, b.width, true, b, c->tokens, panel);
}

/* Computes to = diag(factors) from, for a panel of tokens. */
INLINE void scale_rows(float *to, const float *from, const float *factors) {
    for (int i = 0; i < CHUNK; i++)
        UNROLLED (v, PANEL_VECTORS)
            vec_store(to + i * PANEL + v * LANES,
                      vec_load(from + i * PANEL + v * LANES) * factors[i]);
}

/* Solves x = panel + l x in place. It uses the part of l below the diagonal, or the part above it
 * if `upper` is set. The rows that are already known come in as one product, which leaves only
 * short dependencies within a tile. */
INLINE void substitute(float *panel, square l, bool upper) {
#pragma GCC unroll 1
    for (int64_t done = 0; done < CHUNK; done += TILE_ROWS) {
        const int64_t first = upper ? CHUNK - TILE_ROWS - done : done;
        const int64_t known = upper ? CHUNK - done : 0;
        tile x;
        tile_load(&x, TILE_ROWS, panel + first * PANEL, PANEL, 1);
        tile_multiply(&x, TILE_ROWS, l[first] + known, CHUNK, panel + known * PANEL, PANEL, done,
                      PANEL_VECTORS);
        UNROLLED (later, TILE_ROWS)
            UNROLLED (earlier, later) {
                const int i = upper ? TILE_ROWS - 1 - later : later;
                const int j = upper ? TILE_ROWS - 1 - earlier : earlier;
                UNROLLED (v, PANEL_VECTORS)
                    x.at[i][v] =
                        vec_fma(vec_splat(l[first + i][first + j]), x.at[j][v], x.at[i][v]);
            }
        tile_store(panel + first * PANEL, PANEL, &x, TILE_ROWS, PANEL_VECTORS);
    }
}

#endif
