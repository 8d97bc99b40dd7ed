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

enum { CHUNK_VECTORS = CHUNK / LANES };

typedef struct {
    int64_t begin;
    int64_t tokens;
    _Alignas(vec) float overlap[CHUNK][CHUNK]; /* C_i . B_j */
    /* For one head: */
    _Alignas(vec) float weight[CHUNK][CHUNK]; /* of x_j in y_i */
    _Alignas(vec) float carry[CHUNK];         /* g_last,j delta_j */
    float from_start[CHUNK];                  /* a_i */
    /* For one panel: */
    _Alignas(vec) float x[CHUNK][PANEL];
    _Alignas(vec) float carried[CHUNK][PANEL];
} chunk;

static void multiply_projections(const ssd_task *task, chunk *c) {
    enum { VECTORS = LANES == CHUNK ? 1 : PANEL_VECTORS };
    const int64_t keys = task->keys;
    for (int64_t i = 0; i < c->tokens; i++) {
        load_projection(task, &task->args->B, c->begin + i, task->B + i * keys);
        load_projection(task, &task->args->C, c->begin + i, task->C + i * keys);
    }
    memset(task->B + c->tokens * keys, 0, (size_t)((CHUNK - c->tokens) * keys) * sizeof(float));
    memset(task->C + c->tokens * keys, 0, (size_t)((CHUNK - c->tokens) * keys) * sizeof(float));
    transpose_rows(task->B_t, task->B, CHUNK, keys);
    for (int row = 0; row < CHUNK; row += TILE_ROWS)
        for (int column = 0; column < CHUNK; column += VECTORS * LANES) {
            tile sum = {0};
            if (column < row + TILE_ROWS)
                tile_multiply(&sum, task->C + row * keys, keys, task->B_t + column, CHUNK, keys,
                              VECTORS);
            tile_store(&c->overlap[row][column], CHUNK, &sum, VECTORS);
        }
}

static void apply_steps(const ssd_task *task, int64_t head, chunk *c) {
    static const float index[CHUNK] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    float decay[CHUNK];
    vec delta[CHUNK_VECTORS];
    UNROLLED (v, CHUNK_VECTORS) {
        const steps s = load_steps(task, head, c->begin + least(v * LANES, c->tokens - 1),
                                   c->tokens - v * LANES);
        vec_store(decay + v * LANES, s.decay);
        delta[v] = s.delta;
    }
    float from_start = 1;
    vec row[CHUNK_VECTORS] = {{0}}; /* g_ij delta_j */
    for (int i = 0; i < CHUNK; i++) {
        from_start *= decay[i];
        c->from_start[i] = from_start;
        UNROLLED (v, CHUNK_VECTORS) {
            const vec j = vec_load(index + v * LANES);
            row[v] = vec_select(j < index[i], row[v] * decay[i], delta[v]);
            vec_store(
                &c->weight[i][v * LANES],
                vec_select(j > index[i], (vec){0}, row[v] * vec_load(&c->overlap[i][v * LANES])));
        }
    }
    UNROLLED (v, CHUNK_VECTORS)
        vec_store(c->carry + v * LANES, row[v]);
}

/* Rows of a panel are far apart, which the processor's own prefetcher does not follow. */
INLINE void prefetch_rows(const ssd_task *task, const lr_tensor *view, const piece *p, int64_t t,
                          int64_t column) {
    if (!view->dtype || t + TILE_ROWS > task->tokens.end)
        return;
    const int64_t size = float_size(view->dtype);
    const char *last = column_at(task, view, p, t, column) + PANEL * size - 1;
    UNROLLED (row, TILE_ROWS)
        for (int64_t back = 0; back < PANEL * size; back += CACHE_LINE)
            __builtin_prefetch(last + row * view->strides[1] * size - back, 0, 2);
}

static void write_outputs(const ssd_task *task, const piece *p, int64_t column, const chunk *c) {
    const lr_ssd_args *a = task->args;
    vec D[PANEL_VECTORS];
    UNROLLED (v, PANEL_VECTORS)
        D[v] = load_skip(&a->D, p, column + v * LANES);
    for (int64_t first = 0; first < c->tokens; first += TILE_ROWS) {
        prefetch_rows(task, &a->x, p, c->begin + CHUNK + first, column);
        prefetch_rows(task, &a->z, p, c->begin + CHUNK + first, column);
        prefetch_rows(task, &a->out, p, c->begin + CHUNK + first, column);
        tile sum = {0};
        tile_multiply(&sum, task->C + first * task->keys, task->keys,
                      p->panels + column * task->keys, PANEL, task->keys, PANEL_VECTORS);
        UNROLLED (row, TILE_ROWS)
            UNROLLED (v, PANEL_VECTORS)
                sum.at[row][v] = vec_fma(D[v], vec_load(&c->x[first + row][v * LANES]),
                                         sum.at[row][v] * c->from_start[first + row]);
        tile_multiply(&sum, c->weight[first], CHUNK, c->x[0], PANEL, first + TILE_ROWS,
                      PANEL_VECTORS);

        float y[TILE_ROWS][PANEL];
        tile_store(y[0], PANEL, &sum, PANEL_VECTORS);
        for (int64_t row = 0; row < least(TILE_ROWS, c->tokens - first); row++)
            UNROLLED (v, PANEL_VECTORS)
                store_output(task, p, c->begin + first + row, column + v * LANES,
                             vec_load(&y[row][v * LANES]));
    }
}

static void run_panel(const ssd_task *task, const piece *p, int64_t column, chunk *c) {
    const lr_tensor *x = &task->args->x;
    const char *first = column_at(task, x, p, c->begin, column);
    for (int64_t i = 0; i < CHUNK; i++) {
        load_row(c->x[i], first + least(i, c->tokens - 1) * x->strides[1] * float_size(x->dtype),
                 x->dtype, i < c->tokens ? p->columns - column : 0, PANEL);
        UNROLLED (v, PANEL_VECTORS)
            vec_store(&c->carried[i][v * LANES], vec_load(&c->x[i][v * LANES]) * c->carry[i]);
    }
    write_outputs(task, p, column, c);
    update_panel(p->panels + column * task->keys, task->keys, c->from_start[CHUNK - 1], task->B_t,
                 c->carried[0], CHUNK);
}

void FOR_ISA(ssd_chunked)(const ssd_task *task) {
    const lr_ssd_args *a = task->args;
    const piece *const end = task->pieces + task->piece_count;
    for (const piece *p = task->pieces; p < end; p++) {
        const matrix in = piece_state(task, p, &a->state_in, &a->slots_in);
        load_panels(p->panels, task->keys, &in);
    }
    chunk c;
    for (c.begin = task->tokens.begin; c.begin < task->tokens.end; c.begin += CHUNK) {
        c.tokens = least(CHUNK, task->tokens.end - c.begin);
        multiply_projections(task, &c);
        for (const piece *p = task->pieces; p < end; p++) {
            apply_steps(task, p->head, &c);
            for (int64_t column = 0; column < p->columns; column += PANEL)
                run_panel(task, p, column, &c);
        }
    }
    for (const piece *p = task->pieces; p < end; p++) {
        const matrix out = piece_state(task, p, &a->state_out, &a->slots_out);
        store_panels(&out, p->panels, task->keys);
    }
}
