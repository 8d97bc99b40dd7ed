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

/* The registers hold this many tokens' u. A chunk has this many tokens, or twice as many. */
enum { SOLVED_AT_ONCE = 16 };

typedef struct {
    int64_t begin;
    int64_t tokens;
    prefetcher next;
    /* These belong to one head of q and k. */
    /* The Gram matrices K K^T and then Q K^T. */
    _Alignas(vec) float gram[2 * CHUNK][CHUNK];
    /* The keys are operands for this unit. */
    product_unit unit;
    /* The measure of K K^T as bf16 products give it. */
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

static void take_keys(product_unit unit, const forward_task *task, const slice *s, chunk *c) {
    c->unit = unit;
    load_chunk_keys(task, s, c->begin, c->tokens);
    WITH_CHUNK_UNIT(multiply_keys, unit, task, &c->next, task->k, 2 * CHUNK, c->gram);
}

/* Loads the gates and, if they are new, the keys. bf16 products are used only where the head's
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
        take_keys(task->unit, task, s, c);
        if (is_packed(task->unit))
            measure_gram(&c->rounded, c->gram[0], CHUNK);
    }
    if (!is_packed(task->unit))
        return;
    const product_unit unit =
        needs_f32_products(&c->rounded, c->beta, CHUNK) ? UNIT_FMA : task->unit;
    if (unit != c->unit)
        take_keys(unit, task, s, c);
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

/* Computes K S and Q S. Rows that no token or output needs are zeros. */
INLINE void recall(product_unit unit, const forward_task *task, const float *panel, chunk *c) {
    const float *state = operand_b(unit, panel, task->keys, PANEL, task->spare);
    product p = product_of(unit, &c->next, task->k, state, PANEL, task->keys);
    for (int first = 0; first < 2 * CHUNK; first += CHUNK, p.a += CHUNK * p.a_pitch) {
        const bool is_needed = first == 0 || task->r->args.out.dtype;
        const int64_t rows = is_needed ? round_up(c->tokens, row_multiple(unit)) : 0;
        multiply(p, rows, c->recalled[first], PANEL);
        if (rows < CHUNK)
            memset(c->recalled[first + rows], 0, (size_t)(CHUNK - rows) * sizeof *c->recalled);
    }
}

/* For the tokens after the first SOLVED_AT_ONCE, scales K S and Q S by a_i, and adds the earlier
 * tokens' terms to them as one product. */
static void add_solved(chunk *c) {
    for (int row = SOLVED_AT_ONCE; row < 2 * CHUNK; row += TILE_ROWS) {
        if (row % CHUNK < SOLVED_AT_ONCE)
            continue;
        tile sum;
        UNROLLED (i, TILE_ROWS)
            UNROLLED (v, PANEL_VECTORS)
                sum.at[i][v] =
                    vec_load(&c->recalled[row + i][v * LANES]) * c->from_start[row % CHUNK + i];
        tile_multiply(&sum, TILE_ROWS, c->weighted[row], CHUNK, c->recalled[0], PANEL,
                      SOLVED_AT_ONCE, PANEL_VECTORS);
        tile_store(c->recalled[row], PANEL, &sum, TILE_ROWS, PANEL_VECTORS);
    }
}

/* Finds u for SOLVED_AT_ONCE tokens by forward substitution. It leaves the outputs in place of Q S,
 * and u in place of K S if later tokens need it. c->u gets u decayed to the chunk's end. */
INLINE void solve_from(int first, chunk *c) {
    for (int v = 0; v < PANEL; v += LANES) {
        vec u[SOLVED_AT_ONCE];
        UNROLLED (own, SOLVED_AT_ONCE) {
            const int i = first + own;
            const float from_start = first ? 1 : c->from_start[i];
            vec known = vec_load(&c->recalled[i][v]) * from_start;
            vec out = vec_load(&c->recalled[CHUNK + i][v]) * from_start;
            UNROLLED (j, own) {
                known = vec_fma(vec_splat(c->weighted[i][first + j]), u[j], known);
                out = vec_fma(vec_splat(c->weighted[CHUNK + i][first + j]), u[j], out);
            }
            u[own] = (vec_load(&c->u[i][v]) - known) * c->beta[i];
            if (first + SOLVED_AT_ONCE < CHUNK)
                vec_store(&c->recalled[i][v], u[own]);
            vec_store(&c->recalled[CHUNK + i][v],
                      vec_fma(vec_splat(c->weighted[CHUNK + i][i]), u[own], out));
            vec_store(&c->u[i][v], u[own] * c->to_end[i]);
        }
    }
}

static void solve(chunk *c) {
#pragma GCC unroll 1
    for (int first = 0; first < CHUNK; first += SOLVED_AT_ONCE) {
        if (first)
            add_solved(c);
        solve_from(first, c);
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
    WITH_CHUNK_UNIT(recall, c->unit, task, panel, c);
    solve(c);
    for (int64_t i = 0; i < c->tokens && out_row; i++)
        store_row(out_row + i * out_pitch, out->dtype, c->recalled[CHUNK + i], width);
    WITH_CHUNK_UNIT(update_panel, c->unit, &c->next, panel, panel, task->keys,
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
