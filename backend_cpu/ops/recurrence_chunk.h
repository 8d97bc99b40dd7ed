/* One chunk of the backward pass of gated_delta and ssd: its keys, gates and rows as f32, which
 * both directions need. Tokens past the sequence's end are zeros with no decay, and so change
 * nothing. */
#ifndef BACKEND_CPU_OPS_RECURRENCE_CHUNK_H
#define BACKEND_CPU_OPS_RECURRENCE_CHUNK_H

#include "backend_cpu/ops/conditioning.h"
#include "backend_cpu/ops/recurrence.h"
#include "backend_cpu/rows.h"
#include "backend_cpu/simd/functions.h"

enum { CHUNK = BACK_CHUNK, TOKEN_PANEL = CHUNK * PANEL };

typedef float square[CHUNK][CHUNK];

typedef struct {
    const back_task *task;
    back_task without_pairs; /* what `task` points to in an ill-conditioned chunk */
    int64_t begin;
    int64_t tokens;
    lookahead *next;
    _Alignas(vec) square kk;
    _Alignas(vec) square qk;
    /* For one head: */
    int64_t head;
    _Alignas(vec) square g; /* 0 above the diagonal */
    float beta[CHUNK];
    float slope[CHUNK];      /* of beta, by the caller's value */
    float from_start[CHUNK]; /* a_i; the last row of g is c_j */
    float A;
} chunk;

static inline void start_chunk(chunk *c, const back_task *task, int64_t begin, int direction) {
    c->task = task;
    c->begin = begin;
    c->tokens = min64(CHUNK, task->tokens.end - begin);
    c->next = direction > 0 ? task->advancing : task->retreating;
    look_ahead(c->next, begin + (int64_t)direction * CHUNK, CHUNK);
}

static inline void load_keys(const chunk *c, const lr_tensor *view, float scale, float *rows,
                             float *transposed, float *left) {
    const back_task *task = c->task;
    for (int64_t i = 0; i < c->tokens; i++) {
        float *own = rows + i * task->keys;
        const int64_t t = c->begin + i;
        const float factor =
            scale * load_key_row(task->r, view, task->tokens.row, t, task->key_head, own);
        for (int64_t at = 0; at < task->keys && factor != 1; at += LANES)
            vec_store(own + at, vec_load(own + at) * factor);
    }
    memset(rows + c->tokens * task->keys, 0,
           (size_t)((CHUNK - c->tokens) * task->keys) * sizeof *rows);
    transpose_rows(transposed, rows, CHUNK, task->keys);
    if (task->paired) {
        pair_along_rows(rows, rows, CHUNK * task->keys);
        pair_along_rows(left, transposed, CHUNK * task->keys);
    }
}

INLINE void multiply_tile(int64_t first, int rows, bool paired, const chunk *c, float *to,
                          int64_t pitch, const float *a, const float *b, int64_t depth) {
    fetch_share(c->next);
    tile sum = {0};
    tile_multiply_as(paired, &sum, rows, a + first * depth, depth, b, pitch, depth, PANEL_VECTORS);
    tile_store(to + first * pitch, pitch, &sum, rows, PANEL_VECTORS);
}

INLINE void multiply_keys_as(bool paired, const chunk *c, float *to, int64_t pitch,
                             const float *rows, const float *b) {
    const back_task *task = c->task;
    b = right_side(paired, b, task->keys, PANEL, task->spare);
    OVER_TILES(multiply_tile, CHUNK, paired, c, to, pitch, rows, b, task->keys >> paired);
}

/* to = rows b, for the chunk's rows of q or k and a panel's width of b, whose pitch is the
 * result's. */
INLINE void multiply_keys(const chunk *c, float *to, int64_t pitch, const float *rows,
                          const float *b) {
    WITH_PAIRS(multiply_keys_as, c->task->paired, c, to, pitch, rows, b);
}

static inline void find_overlaps(const chunk *c, square to, const float *rows) {
    for (int j = 0; j < CHUNK; j += PANEL)
        multiply_keys(c, &to[0][j], CHUNK, rows, c->task->k_t + j);
}

/* A head's tokens in a gate [batch, time, heads]. */
static inline row gate_row(const chunk *c, const lr_tensor *view) {
    return (row){view->dtype ? element_at(view, c->task->tokens.row, c->begin, c->head) : NULL,
                 view->dtype, view->strides[1]};
}

static inline bool has_ill_conditioned_head(chunk *c) {
    key_overlaps keys;
    float beta[CHUNK];
    measure_overlaps(&keys, c->kk[0], CHUNK);
    for (int64_t h = 0; h < c->task->heads; h++) {
        c->head = c->task->first_head + h;
        for (int i = 0; i < CHUNK; i += LANES)
            vec_store(beta + i, row_load(gate_row(c, &c->task->r->args.beta), 0, i, c->tokens));
        if (needs_f32_products(&keys, beta, CHUNK))
            return true;
    }
    return false;
}

static inline void take_k_as_is(chunk *c) {
    const back_task *task = c->task;
    load_keys(c, &task->r->args.k, 1, task->k, task->k_t, task->k_left);
    if (task->r->delta_rule)
        find_overlaps(c, c->kk, task->k);
}

/* Loads k and finds K K^T. Returns the task as this chunk takes it. */
static inline const back_task *take_k(chunk *c) {
    take_k_as_is(c);
    if (c->task->paired && c->task->r->delta_rule && has_ill_conditioned_head(c)) {
        back_task *own = &c->without_pairs;
        *own = *c->task;
        own->paired = false;
        own->q_left = own->q_t;
        own->k_left = own->k_t;
        c->task = own;
        take_k_as_is(c);
    }
    return c->task;
}

static inline float head_parameter(const chunk *c, const lr_tensor *view) {
    return view->dtype ? load_float(element_at(view, c->head, 0, 0), view->dtype, 0) : 0;
}

INLINE vec token_indices(int first) {
    vec indices;
    UNROLLED (lane, LANES)
        indices[lane] = (float)(first + lane);
    return indices;
}

/* Decays are products of steps, never quotients, so any strength is exact. */
static inline void load_gates(chunk *c, int64_t head) {
    const recurrence *r = c->task->r;
    float decay[CHUNK];
    c->head = head;
    c->A = head_parameter(c, &r->args.A);
    for (int i = 0; i < CHUNK; i += LANES) {
        vec beta = row_load(gate_row(c, &r->args.beta), 0, i, c->tokens);
        vec log_decay = row_load(gate_row(c, &r->args.log_decay), 0, i, c->tokens);
        if (!r->delta_rule) {
            const vec raw = beta + head_parameter(c, &r->args.dt_bias);
            const vec free = r->softplus ? vec_softplus(raw) : raw;
            vec_store(c->slope + i, vec_select((free < r->dt_min) | (free > r->dt_max), (vec){0},
                                               r->softplus ? vec_sigmoid(raw) : vec_splat(1)));
            beta = vec_at_most(vec_at_least(free, vec_splat(r->dt_min)), vec_splat(r->dt_max));
            beta = vec_select(token_indices(i) < (float)c->tokens, beta, (vec){0});
            log_decay = beta * vec_finite_decay(vec_splat(c->A));
        }
        vec_store(c->beta + i, beta);
        vec_store(decay + i, vec_exp2(log_decay * LOG2_E));
    }
    float from_start = 1;
    vec g[CHUNK / LANES] = {{0}};
    for (int i = 0; i < CHUNK; i++) {
        from_start *= decay[i];
        c->from_start[i] = from_start;
        UNROLLED (v, CHUNK / LANES) {
            g[v] = vec_select(token_indices(v * LANES) == (float)i, vec_splat(1), g[v] * decay[i]);
            vec_store(&c->g[i][v * LANES], g[v]);
        }
    }
}

/* A panel's columns of the chunk's tokens, in an activation of the head. */
typedef struct {
    row first;
    int64_t pitch; /* in elements */
    int64_t width;
} block;

static inline block block_at(const chunk *c, const lr_tensor *view, int64_t column) {
    const int64_t size = float_size(view->dtype);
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

/* to = diag(factors) from, for a panel of tokens. */
INLINE void scale_rows(float *to, const float *from, const float *factors) {
    for (int i = 0; i < CHUNK; i++)
        UNROLLED (v, PANEL_VECTORS)
            vec_store(to + i * PANEL + v * LANES,
                      vec_load(from + i * PANEL + v * LANES) * factors[i]);
}

/* Solves x = panel + l x in place, with the part of l below the diagonal, or else above it. Rows
 * that are known come in as a product, which leaves only short chains within a tile. */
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
