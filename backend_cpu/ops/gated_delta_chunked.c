/* The gated delta rule, CHUNK tokens at a time, as matrix products. With a_i the decay from the
 * chunk's start through token i, and g_ij the decay from after token j through token i:
 *
 *     u_i = beta_i (v_i - a_i S^T k_i - sum_{j<i} g_ij (k_i . k_j) u_j)
 *     out_i = a_i S^T q_i + sum_{j<=i} g_ij (q_i . k_j) u_j
 *     S <- a_last S + sum_j g_last,j k_j u_j^T
 *
 * Decays are products of steps, never quotients, so any strength is exact. A task keeps its state
 * in panels, and finishes a chunk on one panel before it touches the next. Inputs are read and
 * outputs written once; the next chunk's are prefetched meanwhile. */
#include "backend_cpu/ops/conditioning.h"
#include "backend_cpu/ops/gated_delta.h"

typedef struct {
    int64_t begin;
    int64_t tokens;
    lookahead next;
    /* For one key head: */
    _Alignas(vec) float products[2 * CHUNK][CHUNK]; /* rows of k, then of q, against k */
    bool paired;                                    /* the form that the keys are in */
    key_overlaps rounded;                           /* with pairs */
    /* For one piece: */
    float beta[CHUNK];
    float from_start[CHUNK]; /* a_i */
    float to_end[CHUNK];     /* g_last,j */
    /* The products, weighted by g_ij on and below the diagonal. */
    _Alignas(vec) float overlap[2 * CHUNK][CHUNK];
    /* For one panel: */
    _Alignas(vec) float recalled[2 * CHUNK][PANEL]; /* rows of k, then of q, times S */
    _Alignas(vec) float u[CHUNK][PANEL];
} chunk;

/* Tokens past the sequence's end get zero keys, no decay and beta 0, and so change nothing. */
static void load_keys(const delta_task *task, const piece *p, const chunk *c) {
    const int64_t keys = task->keys;
    for (int64_t i = 0; i < CHUNK; i++) {
        float *k = task->k_and_q + i * keys;
        float *q = k + CHUNK * keys;
        if (i < c->tokens) {
            load_key(task, &task->args->k, p, c->begin + i, 1, k);
            load_key(task, &task->args->q, p, c->begin + i, task->args->scale, q);
        } else {
            memset(k, 0, (size_t)keys * sizeof *k);
            memset(q, 0, (size_t)keys * sizeof *q);
        }
    }
    transpose_rows(task->k_t, task->k_and_q, CHUNK, keys);
}

/* With pairs it leaves both forms of the keys in pairs, so every product has the same rounded keys.
 */
INLINE void multiply_keys(bool paired, const delta_task *task, chunk *c) {
    enum { VECTORS = LANES == CHUNK ? 1 : PANEL_VECTORS };
    const int64_t depth = task->keys >> paired;
    const float *k_t = right_side(paired, task->k_t, task->keys, CHUNK, task->pairs);
    if (paired) {
        pair_along_rows(task->k_and_q, task->k_and_q, 2 * CHUNK * task->keys);
        pair_along_rows(task->k_t, task->k_t, CHUNK * task->keys);
    }
    for (int row = 0; row < 2 * CHUNK; row += TILE_ROWS)
        for (int column = 0; column < CHUNK; column += VECTORS * LANES) {
            tile sum = {0};
            if (column < row % CHUNK + TILE_ROWS)
                tile_multiply_as(paired, &sum, TILE_ROWS, task->k_and_q + row * depth, depth,
                                 k_t + column, CHUNK, depth, VECTORS);
            tile_store(&c->products[row][column], CHUNK, &sum, TILE_ROWS, VECTORS);
        }
}

static void take_keys(bool paired, const delta_task *task, const piece *p, chunk *c) {
    c->paired = paired;
    load_keys(task, p, c);
    WITH_PAIRS(multiply_keys, paired, task, c);
}

/* Pairs serve only where the head's chunk is well conditioned. That is always judged from their own
 * products, so that it does not depend on which pieces share a task. */
static void start_piece(const delta_task *task, const piece *p, chunk *c) {
    for (int i = 0; i < CHUNK; i++)
        c->beta[i] = i < c->tokens ? load_gate(task, &task->args->beta, p, c->begin + i) : 0;
    if (has_new_keys(task, p)) {
        take_keys(task->paired, task, p, c);
        if (task->paired)
            measure_overlaps(&c->rounded, c->products[0], CHUNK);
    }
    if (task->paired && needs_f32_products(&c->rounded, c->beta, CHUNK) == c->paired)
        take_keys(!c->paired, task, p, c);
}

static void apply_gates(const delta_task *task, const piece *p, chunk *c) {
    float from_start = 1;
    memset(c->to_end, 0, sizeof c->to_end);
    for (int i = 0; i < CHUNK; i++) {
        const bool real = i < c->tokens;
        const float decay =
            real ? expf(load_gate(task, &task->args->log_decay, p, c->begin + i)) : 1;
        from_start *= decay;
        c->from_start[i] = from_start;
        for (int j = 0; j < CHUNK; j++) { /* to_end holds row i of g for now */
            c->to_end[j] = j == i ? 1 : c->to_end[j] * decay;
            c->overlap[i][j] = c->products[i][j] * c->to_end[j];
            c->overlap[CHUNK + i][j] = c->products[CHUNK + i][j] * c->to_end[j];
        }
    }
}

static void list_streams(const delta_task *task, lookahead *next) {
    const lr_gated_delta_args *a = task->args;
    const lr_tensor *const keys[] = {&a->k, &a->q};
    const lr_tensor *const values[] = {&a->v, &a->out};
    const piece *const end = task->pieces + task->piece_count;
    *next = (lookahead){.tokens = task->tokens};
    for (int v = 0; v < 2; v++) {
        for (const piece *p = task->pieces; p < end; p++)
            if (has_new_keys(task, p))
                add_stream(next, keys[v], p->key_head, 0, a->k.shape[3]);
        for (const piece *p = task->pieces; p < end; p++)
            add_stream(next, values[v], p->head, p->first_column, p->columns);
    }
}

INLINE void recall(bool paired, const delta_task *task, const float *panel, chunk *c) {
    const int64_t depth = task->keys >> paired;
    const float *state = right_side(paired, panel, task->keys, PANEL, task->pairs);
    for (int row = 0; row < 2 * CHUNK; row += TILE_ROWS) {
        fetch_share(&c->next);
        tile sum = {0};
        if (row % CHUNK < c->tokens)
            tile_multiply_as(paired, &sum, TILE_ROWS, task->k_and_q + row * depth, depth, state,
                             PANEL, depth, PANEL_VECTORS);
        tile_store(c->recalled[row], PANEL, &sum, TILE_ROWS, PANEL_VECTORS);
    }
}

/* Forward substitution for u, which leaves out in place of the recalled q rows. */
static void solve(chunk *c) {
    for (int v = 0; v < PANEL; v += LANES) {
        vec u[CHUNK];
        UNROLLED (i, CHUNK) {
            vec known = vec_load(&c->recalled[i][v]) * c->from_start[i];
            vec out = vec_load(&c->recalled[CHUNK + i][v]) * c->from_start[i];
            UNROLLED (j, i) {
                known = vec_fma(vec_splat(c->overlap[i][j]), u[j], known);
                out = vec_fma(vec_splat(c->overlap[CHUNK + i][j]), u[j], out);
            }
            u[i] = (vec_load(&c->u[i][v]) - known) * c->beta[i];
            vec_store(&c->recalled[CHUNK + i][v],
                      vec_fma(vec_splat(c->overlap[CHUNK + i][i]), u[i], out));
            vec_store(&c->u[i][v], u[i] * c->to_end[i]);
        }
    }
}

static void run_panel(const delta_task *task, const piece *p, int64_t column, chunk *c) {
    const lr_tensor *v = &task->args->v;
    const lr_tensor *out = &task->args->out;
    const int64_t width = min64(PANEL, p->columns - column);
    const char *v_row = (char *)columns_at(task, v, p, c->begin) + column * float_size(v->dtype);
    char *out_row = (char *)columns_at(task, out, p, c->begin) + column * float_size(out->dtype);
    const int64_t v_pitch = v->strides[1] * float_size(v->dtype);
    const int64_t out_pitch = out->strides[1] * float_size(out->dtype);
    float *panel = p->panels + column * task->keys;

    for (int64_t i = 0; i < CHUNK; i++)
        load_row(c->u[i], v_row + min64(i, c->tokens - 1) * v_pitch, v->dtype,
                 i < c->tokens ? width : 0, PANEL);
    WITH_PAIRS(recall, c->paired, task, panel, c);
    solve(c);
    for (int64_t i = 0; i < c->tokens; i++)
        store_row(out_row + i * out_pitch, out->dtype, c->recalled[CHUNK + i], width);
    WITH_PAIRS(update_panel, c->paired, &c->next, panel, panel, task->keys,
               c->from_start[CHUNK - 1], task->k_t, c->u[0], CHUNK, c->tokens);
}

void FOR_ISA(gated_delta_chunked)(const delta_task *task) {
    const piece *const end = task->pieces + task->piece_count;
    for (const piece *p = task->pieces; p < end; p++)
        FOR_ISA(load_panels)(p->panels, task->keys, &p->state_in);
    chunk c;
    list_streams(task, &c.next);
    for (c.begin = task->tokens.begin; c.begin < task->tokens.end; c.begin += CHUNK) {
        c.tokens = min64(CHUNK, task->tokens.end - c.begin);
        look_ahead(&c.next, c.begin + CHUNK, CHUNK);
        for (const piece *p = task->pieces; p < end; p++) {
            start_piece(task, p, &c);
            apply_gates(task, p, &c);
            for (int64_t column = 0; column < p->columns; column += PANEL)
                run_panel(task, p, column, &c);
        }
    }
    for (const piece *p = task->pieces; p < end; p++)
        FOR_ISA(store_panels)(&p->state_out, p->panels, task->keys);
}
