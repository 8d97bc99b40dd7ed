/* The gated delta rule's chunked form, which takes CHUNK tokens at a time as matrix products. Let
 * a_i be the decay from the chunk's start through token i, and g_ij the decay from after token j
 * through token i. Then:
 *
 *     u_i = beta_i (v_i - a_i S^T k_i - sum_{j<i} g_ij (k_i . k_j) u_j)
 *     out_i = a_i S^T q_i + sum_{j<=i} g_ij (q_i . k_j) u_j
 *     S <- a_last S + sum_j g_last,j k_j u_j^T
 *
 * The first line is solved by forward substitution, so the WY form's inverse is never built. Decays
 * are products of steps and never quotients, so they are exact at any strength.
 *
 * A task keeps its state in panels, and finishes a chunk on one panel before it touches the next.
 * It reads each input and writes each output once, and prefetches the next chunk's meanwhile. */
#include "backend_cpu/linear_attention/conditioning.h"
#include "backend_cpu/linear_attention/forward_task.h"

typedef struct {
    int64_t begin;
    int64_t tokens;
    prefetcher next;
    /* These belong to one head of q and k. */
    /* The Gram matrices K K^T and then Q K^T. */
    _Alignas(vec) float gram[2 * CHUNK][CHUNK];
    /* The keys are in the form for bf16 dot products. */
    bool bf16_dots;
    /* The measure of K K^T as bf16 dot products give it. */
    gram_measure rounded;
    /* These belong to one slice. */
    float beta[CHUNK];
    float decay[CHUNK];
    float from_start[CHUNK]; /* a_i */
    float to_end[CHUNK];     /* g_last,j */
    /* The Gram matrices times g_ij, on and below the diagonal. */
    _Alignas(vec) float weighted[2 * CHUNK][CHUNK];
    /* These belong to one panel. */
    /* K S and then Q S. */
    _Alignas(vec) float recalled[2 * CHUNK][PANEL];
    _Alignas(vec) float u[CHUNK][PANEL];
} chunk;

/* Computes the Gram matrices. For bf16 dot products it packs both K and K^T, so that every product
 * sees the same rounded keys. */
INLINE void multiply_keys(bool bf16_dots, const forward_task *task, chunk *c) {
    enum { VECTORS = LANES == CHUNK ? 1 : PANEL_VECTORS };
    const int64_t depth = task->keys >> bf16_dots;
    const float *k_t = operand_b(bf16_dots, task->k_t, task->keys, CHUNK, task->spare);
    if (bf16_dots) {
        pack_a(task->k, task->k, 2 * CHUNK * task->keys);
        pack_a(task->k_t, task->k_t, CHUNK * task->keys);
    }
    for (int row = 0; row < 2 * CHUNK; row += TILE_ROWS)
        for (int column = 0; column < CHUNK; column += VECTORS * LANES) {
            tile sum = {0};
            if (column < row % CHUNK + TILE_ROWS)
                tile_multiply_as(bf16_dots, &sum, TILE_ROWS, task->k + row * depth, depth,
                                 k_t + column, CHUNK, depth, VECTORS);
            tile_store(&c->gram[row][column], CHUNK, &sum, TILE_ROWS, VECTORS);
        }
}

static void take_keys(bool bf16_dots, const forward_task *task, const slice *s, chunk *c) {
    c->bf16_dots = bf16_dots;
    load_chunk_keys(task, s, c->begin, c->tokens);
    WITH_BF16_DOTS(multiply_keys, bf16_dots, task, c);
}

/* Loads the gates and, if they are new, the keys. bf16 dot products are used only where the head's
 * chunk is well conditioned. That is always judged from the bf16 products, so the result does not
 * depend on which slices share a task. */
static void start_slice(const forward_task *task, const slice *s, chunk *c) {
    for (int i = 0; i < CHUNK; i += LANES) {
        const gates own =
            load_gates(task, s->head, c->begin + min64(i, c->tokens - 1), c->tokens - i, false);
        vec_store(c->beta + i, own.beta);
        vec_store(c->decay + i, own.decay);
    }
    if (has_new_keys(task, s)) {
        take_keys(task->bf16_dots, task, s, c);
        if (task->bf16_dots)
            measure_gram(&c->rounded, c->gram[0], CHUNK);
    }
    if (task->bf16_dots && needs_f32_products(&c->rounded, c->beta, CHUNK) == c->bf16_dots)
        take_keys(!c->bf16_dots, task, s, c);
}

/* Tokens past the sequence's end have no decay and a beta of 0, so they change nothing. */
static void apply_gates(chunk *c) {
    float from_start = 1;
    memset(c->to_end, 0, sizeof c->to_end);
    for (int i = 0; i < CHUNK; i++) {
        const float decay = c->decay[i];
        from_start *= decay;
        c->from_start[i] = from_start;
        /* Until the last row, to_end holds row i of g. */
        for (int j = 0; j < CHUNK; j++) {
            c->to_end[j] = j == i ? 1 : c->to_end[j] * decay;
            c->weighted[i][j] = c->gram[i][j] * c->to_end[j];
            c->weighted[CHUNK + i][j] = c->gram[CHUNK + i][j] * c->to_end[j];
        }
    }
}

INLINE void recall(bool bf16_dots, const forward_task *task, const float *panel, chunk *c) {
    const int64_t depth = task->keys >> bf16_dots;
    const float *state = operand_b(bf16_dots, panel, task->keys, PANEL, task->spare);
    for (int row = 0; row < 2 * CHUNK; row += TILE_ROWS) {
        prefetch_share(&c->next);
        tile sum = {0};
        if (row % CHUNK < c->tokens && (row < CHUNK || task->r->args.out.dtype))
            tile_multiply_as(bf16_dots, &sum, TILE_ROWS, task->k + row * depth, depth, state, PANEL,
                             depth, PANEL_VECTORS);
        tile_store(c->recalled[row], PANEL, &sum, TILE_ROWS, PANEL_VECTORS);
    }
}

/* Finds u by forward substitution, and leaves the outputs in place of Q S. The stored u is already
 * decayed to the chunk's end. */
static void solve(chunk *c) {
    for (int v = 0; v < PANEL; v += LANES) {
        vec u[CHUNK];
        UNROLLED (i, CHUNK) {
            vec known = vec_load(&c->recalled[i][v]) * c->from_start[i];
            vec out = vec_load(&c->recalled[CHUNK + i][v]) * c->from_start[i];
            UNROLLED (j, i) {
                known = vec_fma(vec_splat(c->weighted[i][j]), u[j], known);
                out = vec_fma(vec_splat(c->weighted[CHUNK + i][j]), u[j], out);
            }
            u[i] = (vec_load(&c->u[i][v]) - known) * c->beta[i];
            vec_store(&c->recalled[CHUNK + i][v],
                      vec_fma(vec_splat(c->weighted[CHUNK + i][i]), u[i], out));
            vec_store(&c->u[i][v], u[i] * c->to_end[i]);
        }
    }
}

static void run_panel(const forward_task *task, const slice *s, int64_t column, chunk *c) {
    const lr_tensor *v = &task->r->args.v;
    const lr_tensor *out = &task->r->args.out;
    const int64_t width = min64(PANEL, s->columns - column);
    const char *v_row = column_at(task, v, s, c->begin, column);
    char *out_row = out->dtype ? column_at(task, out, s, c->begin, column) : NULL;
    const int64_t v_pitch = v->strides[1] * float_bytes(v->dtype);
    const int64_t out_pitch = out->strides[1] * float_bytes(out->dtype);
    float *panel = s->panels + column * task->keys;

    for (int64_t i = 0; i < CHUNK; i++)
        load_row(c->u[i], v_row + min64(i, c->tokens - 1) * v_pitch, v->dtype,
                 i < c->tokens ? width : 0, PANEL);
    WITH_BF16_DOTS(recall, c->bf16_dots, task, panel, c);
    solve(c);
    for (int64_t i = 0; i < c->tokens && out_row; i++)
        store_row(out_row + i * out_pitch, out->dtype, c->recalled[CHUNK + i], width);
    WITH_BF16_DOTS(update_panel, c->bf16_dots, &c->next, panel, panel, task->keys,
                   c->from_start[CHUNK - 1], task->k_t, c->u[0], CHUNK, c->tokens);
}

void FOR_ISA(chunked_delta)(const forward_task *task) {
    chunk c;
    list_streams(task, &c.next);
    for (c.begin = task->tokens.begin; c.begin < task->tokens.end; c.begin += CHUNK) {
        c.tokens = min64(CHUNK, task->tokens.end - c.begin);
        start_prefetch(&c.next, c.begin + CHUNK, CHUNK);
        EACH_SLICE (s, task) {
            start_slice(task, s, &c);
            apply_gates(&c);
            for (int64_t column = 0; column < s->columns; column += PANEL)
                run_panel(task, s, column, &c);
        }
    }
}
