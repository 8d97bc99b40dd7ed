/* ssd's chunked form, which takes CHUNK tokens at a time as matrix products (Dao and Gu, 2024).
 * Here q, k and v are the op's C, B and x. Let a_i be the decay from the chunk's start through
 * token i, and g_ij the decay from after token j through token i. Then:
 *
 *     y_i = a_i S^T q_i + sum_{j<=i} g_ij (q_i . k_j) delta_j v_j
 *     S <- a_last S + sum_j g_last,j delta_j k_j v_j^T
 *
 * Decays are products of steps and never quotients, so they are exact at any strength.
 *
 * A task's heads all belong to one group, so it computes Q K^T once for them. It finishes a chunk
 * on one panel of the state before it touches the next. It reads each input and writes each output
 * once, and prefetches the next chunk's meanwhile. */
#include "backend_cpu/linear_attention/forward_task.h"
#include "backend_cpu/primitives/rows.h"

enum { CHUNK_VECTORS = CHUNK / LANES };

typedef struct {
    int64_t begin;
    int64_t tokens;
    prefetcher next;
    _Alignas(vec) float gram[CHUNK][CHUNK]; /* Q K^T */
    /* These belong to one head. */
    /* The weight of v_j in y_i. */
    _Alignas(vec) float weight[CHUNK][CHUNK];
    _Alignas(vec) float carry[CHUNK]; /* g_last,j delta_j */
    float from_start[CHUNK];          /* a_i */
    /* These belong to one panel. */
    _Alignas(vec) float v[CHUNK][PANEL];
    _Alignas(vec) float carried[CHUNK][PANEL];
    _Alignas(vec) float y[CHUNK][PANEL];
    vec D[PANEL_VECTORS];
} chunk;

static void apply_gates(const forward_task *task, int64_t head, chunk *c) {
    float decay[CHUNK];
    vec delta[CHUNK_VECTORS];
    UNROLLED (n, CHUNK_VECTORS) {
        const gates own = load_gates(task, head, c->begin + min64(n * LANES, c->tokens - 1),
                                     c->tokens - n * LANES, false);
        vec_store(decay + n * LANES, own.decay);
        delta[n] = own.beta;
    }
    float from_start = 1;
    vec weights[CHUNK_VECTORS] = {{0}}; /* g_ij delta_j */
    for (int i = 0; i < CHUNK; i++) {
        from_start *= decay[i];
        c->from_start[i] = from_start;
        UNROLLED (n, CHUNK_VECTORS) {
            const vec j = vec_indices(n * LANES);
            weights[n] = vec_select(j < (float)i, weights[n] * decay[i], delta[n]);
            vec_store(
                &c->weight[i][n * LANES],
                vec_select(j > (float)i, (vec){0}, weights[n] * vec_load(&c->gram[i][n * LANES])));
        }
    }
    UNROLLED (n, CHUNK_VECTORS)
        vec_store(c->carry + n * LANES, weights[n]);
}

/* `sum` is a tile of Q S. */
INLINE void finish_outputs(int64_t first, int rows, tile *sum, chunk *c) {
    UNROLLED (i, rows)
        UNROLLED (n, PANEL_VECTORS)
            sum->at[i][n] = vec_fma(c->D[n], vec_load(&c->v[first + i][n * LANES]),
                                    sum->at[i][n] * c->from_start[first + i]);
    tile_multiply(sum, rows, c->weight[first], CHUNK, c->v[0], PANEL, first + rows, PANEL_VECTORS);
    tile_store(c->y[first], PANEL, sum, rows, PANEL_VECTORS);
}

INLINE void find_outputs(product_unit unit, const forward_task *task, const float *panel,
                         chunk *c) {
    const float *state = operand_b(unit, panel, task->keys, PANEL, task->spare);
    const product p = product_of(unit, &c->next, task->q, state, PANEL, task->keys);
    OVER_PRODUCT(finish_outputs, p, round_up(c->tokens, TILE_ROWS), c);
}

/* One panel's columns of a chunk's tokens, in v, z or out. */
typedef struct {
    row first;
    int64_t pitch; /* in elements */
} block;

static block block_at(const forward_task *task, const lr_tensor *view, const slice *s,
                      int64_t column, const chunk *c) {
    return (block){{column_at(task, view, s, c->begin, column), view->dtype, 1}, view->strides[1]};
}

INLINE void load_inputs(int32_t dense, chunk *c, block v, int64_t first, int64_t end) {
    for (int64_t i = 0; i < c->tokens && first < end; i++)
        for (int64_t at = first; at < end; at += LANES) {
            const vec own = row_load(v.first, dense, i * v.pitch + at, i * v.pitch + end);
            vec_store(&c->v[i][at], own);
            vec_store(&c->carried[i][at], own * c->carry[i]);
        }
}

INLINE void apply_z(int32_t dense, chunk *c, block z, int64_t first, int64_t end) {
    for (int64_t i = 0; i < c->tokens && first < end; i++)
        for (int64_t at = first; at < end; at += LANES)
            vec_store(&c->y[i][at],
                      vec_load(&c->y[i][at]) *
                          vec_silu(row_load(z.first, dense, i * z.pitch + at, i * z.pitch + end)));
}

/* The loop is unrolled, because GCC would otherwise turn each short row into a slow string copy. */
INLINE void store_outputs(int32_t dense, const chunk *c, block out, int64_t first, int64_t end) {
    for (int64_t i = 0; i < c->tokens && first < end; i++)
        UNROLLED (n, PANEL_VECTORS) {
            const int64_t at = first + n * LANES;
            if (at < end)
                row_store(out.first, dense, i * out.pitch + at, i * out.pitch + end,
                          vec_load(&c->y[i][at]));
        }
}

static void write_outputs(const forward_task *task, const slice *s, int64_t column,
                          const float *panel, chunk *c) {
    const recurrence_tensors *a = &task->r->args;
    const int64_t width = min64(s->columns - column, PANEL);
    UNROLLED (n, PANEL_VECTORS)
        c->D[n] = load_skip(&a->D, s, column + n * LANES);
    WITH_CHUNK_UNIT(find_outputs, task->unit, task, panel, c);
    if (a->z.dtype) {
        const block z = block_at(task, &a->z, s, column, c);
        OVER_ROW(apply_z, a->z.dtype, true, width, c, z);
    }
    const block out = block_at(task, &a->out, s, column, c);
    OVER_ROW(store_outputs, a->out.dtype, true, width, c, out);
}

static void run_panel(const forward_task *task, const slice *s, int64_t column, chunk *c) {
    const recurrence_tensors *a = &task->r->args;
    const int64_t width = min64(s->columns - column, PANEL);
    const block v = block_at(task, &a->v, s, column, c);
    float *panel = s->panels + column * task->keys;
    if (width < PANEL || c->tokens < CHUNK) {
        memset(c->v, 0, sizeof c->v);
        memset(c->carried, 0, sizeof c->carried);
    }
    OVER_ROW(load_inputs, a->v.dtype, true, width, c, v);
    if (a->out.dtype)
        write_outputs(task, s, column, panel, c);
    WITH_CHUNK_UNIT(update_panel, task->unit, &c->next, panel, panel, task->keys,
                    c->from_start[CHUNK - 1], task->k_t, c->carried[0], CHUNK, c->tokens);
}

void FOR_ISA(chunked_ssd)(const forward_task *task) {
    chunk c;
    list_streams(task, &c.next);
    for (c.begin = task->tokens.begin; c.begin < task->tokens.end; c.begin += CHUNK) {
        c.tokens = min64(CHUNK, task->tokens.end - c.begin);
        start_prefetch(&c.next, c.begin + CHUNK, CHUNK);
        load_chunk_keys(task, task->slices, c.begin, c.tokens);
        WITH_CHUNK_UNIT(multiply_keys, task->unit, task, &c.next, task->q, CHUNK, c.gram);
        EACH_SLICE (s, task) {
            apply_gates(task, s->head, &c);
            for (int64_t column = 0; column < s->columns; column += PANEL)
                run_panel(task, s, column, &c);
        }
    }
}
