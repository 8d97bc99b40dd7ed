/* The Mamba-2 scan, CHUNK tokens at a time, as matrix products. With a_i the decay from the chunk's
 * start through token i, and g_ij the decay from after token j through token i:
 *
 *     y_i = a_i S^T C_i + sum_{j<=i} g_ij (C_i . B_j) delta_j x_j
 *     S <- a_last S + sum_j g_last,j delta_j B_j x_j^T
 *
 * Decays are products of steps, never quotients, so any strength is exact. A task finds C_i . B_j
 * once for all its heads, and finishes a chunk on one panel of the state before it touches the
 * next. Inputs are read and outputs written once; the next chunk's are prefetched meanwhile. */
#include "backend_cpu/ops/ssd.h"
#include "backend_cpu/rows.h"

enum { CHUNK_VECTORS = CHUNK / LANES };

typedef struct {
    int64_t begin;
    int64_t tokens;
    lookahead next;
    _Alignas(vec) float overlap[CHUNK][CHUNK]; /* C_i . B_j */
    /* For one head: */
    _Alignas(vec) float weight[CHUNK][CHUNK]; /* of x_j in y_i */
    _Alignas(vec) float carry[CHUNK];         /* g_last,j delta_j */
    float from_start[CHUNK];                  /* a_i */
    /* For one panel: */
    _Alignas(vec) float x[CHUNK][PANEL];
    _Alignas(vec) float carried[CHUNK][PANEL];
    _Alignas(vec) float y[CHUNK][PANEL];
    vec D[PANEL_VECTORS];
} chunk;

static void load_projections(const ssd_task *task, const chunk *c) {
    const int64_t keys = task->keys;
    for (int64_t i = 0; i < c->tokens; i++) {
        load_projection(task, &task->args->B, c->begin + i, task->B + i * keys);
        load_projection(task, &task->args->C, c->begin + i, task->C + i * keys);
    }
    memset(task->B + c->tokens * keys, 0, (size_t)((CHUNK - c->tokens) * keys) * sizeof(float));
    memset(task->C + c->tokens * keys, 0, (size_t)((CHUNK - c->tokens) * keys) * sizeof(float));
    transpose_rows(task->B_t, task->B, CHUNK, keys);
}

/* With pairs it leaves C and B_t in pairs. */
INLINE void multiply_projections(bool paired, const ssd_task *task, chunk *c) {
    enum { VECTORS = LANES == CHUNK ? 1 : PANEL_VECTORS };
    const int64_t depth = task->keys >> paired;
    const float *B_t = right_side(paired, task->B_t, task->keys, CHUNK, task->pairs);
    if (paired) {
        pair_along_rows(task->C, task->C, CHUNK * task->keys);
        pair_along_rows(task->B_t, task->B_t, CHUNK * task->keys);
    }
    for (int i = 0; i < CHUNK; i += TILE_ROWS)
        for (int column = 0; column < CHUNK; column += VECTORS * LANES) {
            tile sum = {0};
            if (column < i + TILE_ROWS)
                tile_multiply_as(paired, &sum, TILE_ROWS, task->C + i * depth, depth, B_t + column,
                                 CHUNK, depth, VECTORS);
            tile_store(&c->overlap[i][column], CHUNK, &sum, TILE_ROWS, VECTORS);
        }
}

static void apply_steps(const ssd_task *task, int64_t head, chunk *c) {
    static const float index[CHUNK] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    float decay[CHUNK];
    vec delta[CHUNK_VECTORS];
    UNROLLED (v, CHUNK_VECTORS) {
        const steps s = load_steps(task, head, c->begin + min64(v * LANES, c->tokens - 1),
                                   c->tokens - v * LANES, false);
        vec_store(decay + v * LANES, s.decay);
        delta[v] = s.delta;
    }
    float from_start = 1;
    vec weights[CHUNK_VECTORS] = {{0}}; /* g_ij delta_j */
    for (int i = 0; i < CHUNK; i++) {
        from_start *= decay[i];
        c->from_start[i] = from_start;
        UNROLLED (v, CHUNK_VECTORS) {
            const vec j = vec_load(index + v * LANES);
            weights[v] = vec_select(j < index[i], weights[v] * decay[i], delta[v]);
            vec_store(&c->weight[i][v * LANES],
                      vec_select(j > index[i], (vec){0},
                                 weights[v] * vec_load(&c->overlap[i][v * LANES])));
        }
    }
    UNROLLED (v, CHUNK_VECTORS)
        vec_store(c->carry + v * LANES, weights[v]);
}

static void list_streams(const ssd_task *task, lookahead *next) {
    const lr_ssd_args *a = task->args;
    const lr_tensor *const views[] = {&a->x, &a->out, &a->z};
    *next = (lookahead){.tokens = task->tokens};
    add_stream(next, &a->B, task->group, 0, a->B.shape[3]);
    add_stream(next, &a->C, task->group, 0, a->C.shape[3]);
    for (int v = 0; v < COUNT_OF(views); v++)
        for (const piece *p = task->pieces; p < task->pieces + task->piece_count; p++)
            add_stream(next, views[v], p->head, p->first_column, p->columns);
}

INLINE void find_output_tile(int64_t first, int rows, bool paired, const ssd_task *task,
                             const float *state, chunk *c) {
    fetch_share(&c->next);
    tile sum = {0};
    const int64_t depth = task->keys >> paired;
    tile_multiply_as(paired, &sum, rows, task->C + first * depth, depth, state, PANEL, depth,
                     PANEL_VECTORS);
    UNROLLED (i, rows)
        UNROLLED (v, PANEL_VECTORS)
            sum.at[i][v] = vec_fma(c->D[v], vec_load(&c->x[first + i][v * LANES]),
                                   sum.at[i][v] * c->from_start[first + i]);
    tile_multiply(&sum, rows, c->weight[first], CHUNK, c->x[0], PANEL, first + rows, PANEL_VECTORS);
    tile_store(c->y[first], PANEL, &sum, rows, PANEL_VECTORS);
}

INLINE void find_outputs(bool paired, const ssd_task *task, const float *panel, chunk *c) {
    const float *state = right_side(paired, panel, task->keys, PANEL, task->pairs);
    OVER_TILES(find_output_tile, round_up(c->tokens, TILE_ROWS), paired, task, state, c);
}

/* A panel's columns of a chunk's tokens, in x, z or out. */
typedef struct {
    row first;
    int64_t pitch; /* in elements */
} block;

static block block_at(const ssd_task *task, const lr_tensor *view, const piece *p, int64_t column,
                      const chunk *c) {
    return (block){{column_at(task, view, p, c->begin, column), view->dtype, 1}, view->strides[1]};
}

INLINE void load_inputs(int32_t dense, chunk *c, block x, int64_t first, int64_t end) {
    for (int64_t i = 0; i < c->tokens && first < end; i++)
        for (int64_t at = first; at < end; at += LANES) {
            const vec own = row_load(x.first, dense, i * x.pitch + at, i * x.pitch + end);
            vec_store(&c->x[i][at], own);
            vec_store(&c->carried[i][at], own * c->carry[i]);
        }
}

INLINE void apply_gate(int32_t dense, chunk *c, block z, int64_t first, int64_t end) {
    for (int64_t i = 0; i < c->tokens && first < end; i++)
        for (int64_t at = first; at < end; at += LANES)
            vec_store(&c->y[i][at],
                      vec_load(&c->y[i][at]) *
                          vec_silu(row_load(z.first, dense, i * z.pitch + at, i * z.pitch + end)));
}

/* Unrolled, or GCC makes each short row a slow string copy. */
INLINE void store_outputs(int32_t dense, const chunk *c, block out, int64_t first, int64_t end) {
    for (int64_t i = 0; i < c->tokens && first < end; i++)
        UNROLLED (v, PANEL_VECTORS) {
            const int64_t at = first + v * LANES;
            if (at < end)
                row_store(out.first, dense, i * out.pitch + at, i * out.pitch + end,
                          vec_load(&c->y[i][at]));
        }
}

static void run_panel(const ssd_task *task, const piece *p, int64_t column, chunk *c) {
    const lr_ssd_args *a = task->args;
    const int64_t width = min64(p->columns - column, PANEL);
    const block x = block_at(task, &a->x, p, column, c);
    const block out = block_at(task, &a->out, p, column, c);
    float *panel = p->panels + column * task->keys;
    if (width < PANEL || c->tokens < CHUNK) {
        memset(c->x, 0, sizeof c->x);
        memset(c->carried, 0, sizeof c->carried);
    }
    UNROLLED (v, PANEL_VECTORS)
        c->D[v] = load_skip(&a->D, p, column + v * LANES);

    OVER_ROW(load_inputs, a->x.dtype, true, width, c, x);
    WITH_PAIRS(find_outputs, task->paired, task, panel, c);
    if (a->z.dtype) {
        const block z = block_at(task, &a->z, p, column, c);
        OVER_ROW(apply_gate, a->z.dtype, true, width, c, z);
    }
    OVER_ROW(store_outputs, a->out.dtype, true, width, c, out);
    WITH_PAIRS(update_panel, task->paired, &c->next, panel, panel, task->keys,
               c->from_start[CHUNK - 1], task->B_t, c->carried[0], CHUNK, c->tokens);
}

void FOR_ISA(ssd_chunked)(const ssd_task *task) {
    const lr_ssd_args *a = task->args;
    const piece *const end = task->pieces + task->piece_count;
    for (const piece *p = task->pieces; p < end; p++) {
        const matrix in = piece_state(task, p, &a->state_in, &a->slots_in);
        FOR_ISA(load_panels)(p->panels, task->keys, &in);
    }
    chunk c;
    list_streams(task, &c.next);
    for (c.begin = task->tokens.begin; c.begin < task->tokens.end; c.begin += CHUNK) {
        c.tokens = min64(CHUNK, task->tokens.end - c.begin);
        look_ahead(&c.next, c.begin + CHUNK, CHUNK);
        load_projections(task, &c);
        WITH_PAIRS(multiply_projections, task->paired, task, &c);
        for (const piece *p = task->pieces; p < end; p++) {
            apply_steps(task, p->head, &c);
            for (int64_t column = 0; column < p->columns; column += PANEL)
                run_panel(task, p, column, &c);
        }
    }
    for (const piece *p = task->pieces; p < end; p++) {
        const matrix out = piece_state(task, p, &a->state_out, &a->slots_out);
        FOR_ISA(store_panels)(&out, p->panels, task->keys);
    }
}
