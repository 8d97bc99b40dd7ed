/* A task of the forward pass of linear attention on the CPU, and the loads that its recurrent
 * and chunked forms share. core/families/recurrence.h says how ssd maps to q, k and v. */
#ifndef BACKEND_CPU_LINEAR_ATTENTION_FORWARD_TASK_H
#define BACKEND_CPU_LINEAR_ATTENTION_FORWARD_TASK_H

#include "backend_cpu/linear_attention/gates.h"
#include "backend_cpu/linear_attention/key_rows.h"
#include "backend_cpu/linear_attention/keyed_chunk.h"

enum {
    /* At 128 keys, the products among a chunk's tokens cost CHUNK / 128 of the rest for the delta
     * rule, and less for ssd. A shorter chunk would pass over the state too often. */
    VECTOR_CHUNK = 16,
    /* AMX sums over 32 tokens at a time. The chunked forms are compiled once more for it. */
    AMX_CHUNK = 2 * AMX_SIDE,
#ifdef AMX_CHUNKS
    CHUNK = AMX_CHUNK,
#else
    CHUNK = VECTOR_CHUNK,
#endif
    /* A task has at most this many columns, so its state stays in the second-level cache. */
    TASK_COLUMNS = 768,
    MAX_SLICES = TASK_COLUMNS / PANEL,
};

/* A slice is some columns of one head. */
typedef struct {
    int64_t head;
    int64_t key_head;
    int64_t first_column;
    int64_t columns;
    float *panels; /* scratch memory for its state */
} slice;

/* A task takes slices of consecutive heads over one sequence. Together their rows fill more of each
 * page that they touch, and slices of one key head share the work on q and k. Columns are
 * independent, so how they are divided among tasks changes no bits. */
typedef struct {
    const recurrence *r;
    span tokens;
    void *state_in; /* the sequence's row of each pool, or NULL */
    void *state_out;
    const index_tables *drafts; /* or NULL if there are no snapshots */
    int64_t sequence;
    int64_t keys; /* key_dim, padded to KEY_MULTIPLE */
    product_unit unit;
    bool resumes; /* the recurrent form finds the states in the slices' panels */

    /* These are scratch memory. In the keyed form, k has room for a keyed_chunk's rows. */
    float *k;     /* [CHUNK, keys] */
    float *q;     /* [CHUNK, keys], directly after k */
    float *k_t;   /* [keys, CHUNK] */
    float *spare; /* [keys / 2, PANEL], to pack operand B in */

    int slice_count;
    slice slices[MAX_SLICES];
} forward_task;

void FOR_ISA(attention_recurrent)(const forward_task *task);

/* These take the slices' states, which are in their panels, through the whole sequence. */
void FOR_ISA(chunked_delta)(const forward_task *task);
void FOR_ISA(chunked_ssd)(const forward_task *task);
void FOR_ISA(chunked_keyed)(const forward_task *task);
void cpu_chunked_delta_amx(const forward_task *task);
void cpu_chunked_ssd_amx(const forward_task *task);

/* As WITH_UNIT, for the two units that take chunks of this length. */
#define WITH_CHUNK_UNIT(function, unit, ...)                                                       \
    (is_packed(unit) ? function(CHUNK == AMX_CHUNK ? UNIT_AMX : UNIT_DOTS, __VA_ARGS__)            \
                     : function(UNIT_FMA, __VA_ARGS__))

#define EACH_SLICE(s, task)                                                                        \
    for (const slice *s = (task)->slices; s < (task)->slices + (task)->slice_count; s++)

static inline bool has_new_keys(const forward_task *task, const slice *s) {
    return s == task->slices || s->key_head != s[-1].key_head;
}

/* Returns a slice's part of `row`, which is a row of `pool` or NULL. */
static inline matrix slice_state(const forward_task *task, const slice *s, const lr_tensor *pool,
                                 void *row) {
    const int64_t corner = s->head * pool->strides[1] + s->first_column * pool->strides[3];
    return (matrix){
        .data = row ? (char *)row + corner * float_bytes(pool->dtype) : NULL,
        .dtype = pool->dtype,
        .rows = task->r->key_dim,
        .columns = s->columns,
        .row_step = pool->strides[2],
        .column_step = pool->strides[3],
    };
}

/* Returns the address of a slice's column `column`, in token t of v, z or out. */
INLINE char *column_at(const forward_task *task, const lr_tensor *view, const slice *s, int64_t t,
                       int64_t column) {
    return (char *)element_at(view, task->tokens.row, t, s->head) +
           (s->first_column + column) * float_bytes(view->dtype);
}

/* Fills k, q and k_t with `tokens` tokens from `begin` on. The rest of the chunk gets zeros. */
static inline void load_chunk_keys(const forward_task *task, const slice *s, int64_t begin,
                                   int64_t tokens) {
    const recurrence *r = task->r;
    const span own = {task->tokens.row, begin, begin + tokens};
    load_key_rows(r, &r->args.k, own, CHUNK, s->key_head, 1, task->k);
    load_key_rows(r, &r->args.q, own, CHUNK, s->key_head, r->scale, task->q);
    transpose_rows(task->k_t, task->k, CHUNK, task->keys);
}

/* Multiplies `count` rows of k and q, from `rows` on, by K^T. Each CHUNK rows of the result are
 * valid on and below the diagonal. It leaves those rows and k_t as operands, so that every product
 * sees the same rounded keys. */
INLINE void multiply_keys(product_unit unit, const forward_task *task, prefetcher *next,
                          float *rows, int count, float gram[][CHUNK]) {
    enum { VECTORS = LANES == CHUNK ? 1 : PANEL_VECTORS };
    const float *k_t = operand_b(unit, task->k_t, task->keys, CHUNK, task->spare);
    operand_a(unit, rows, count * task->keys, rows);
    operand_a(unit, task->k_t, CHUNK * task->keys, task->k_t);
    const product p = product_of(unit, next, rows, k_t, CHUNK, task->keys);
    if (is_amx(unit)) {
        multiply(p, count, gram[0], CHUNK);
        return;
    }
    for (int row = 0; row < count; row += TILE_ROWS)
        for (int column = 0; column < CHUNK; column += VECTORS * LANES) {
            tile sum = {0};
            if (column < row % CHUNK + TILE_ROWS)
                tile_multiply_as(is_packed(unit), &sum, TILE_ROWS, rows + row * p.depth, p.depth,
                                 k_t + column, CHUNK, p.depth, VECTORS);
            tile_store(&gram[row][column], CHUNK, &sum, TILE_ROWS, VECTORS);
        }
}

/* Starts a prefetcher on everything that the task reads or writes in each token. */
static inline void list_streams(const forward_task *task, prefetcher *next) {
    const recurrence_tensors *a = &task->r->args;
    const lr_tensor *const keys[] = {&a->k, &a->q};
    const lr_tensor *const values[] = {&a->v, &a->out, &a->z};
    *next = (prefetcher){.tokens = task->tokens};
    for (int i = 0; i < COUNT_OF(keys); i++)
        EACH_SLICE (s, task)
            if (has_new_keys(task, s))
                add_stream(next, keys[i], s->key_head, 0, task->r->key_dim);
    for (int i = 0; i < COUNT_OF(values); i++)
        EACH_SLICE (s, task)
            add_stream(next, values[i], s->head, s->first_column, s->columns);
    EACH_SLICE (s, task)
        if (task->r->keyed)
            add_keyed_streams(next, a, s->head);
}

INLINE vec load_parameter(const lr_tensor *view, int64_t head, int64_t heads, bool by_head) {
    if (!view->dtype)
        return (vec){0};
    const void *first = element_at(view, head, 0, 0);
    return by_head ? vec_gather(first, view->dtype, 0, view->strides[0], heads)
                   : vec_splat(load_float(first, view->dtype, 0));
}

INLINE vec load_gate(const lr_tensor *view, int64_t row, int64_t t, int64_t head, int64_t count,
                     bool by_head) {
    return view->dtype ? vec_gather(element_at(view, row, t, head), view->dtype, 0,
                                    view->strides[by_head ? 2 : 1], count)
                       : (vec){0};
}

/* Returns the gates of `count` tokens from t on, one in each lane. With `by_head`, the lanes are
 * `count` heads of token t instead. */
INLINE gates load_gates(const forward_task *task, int64_t head, int64_t t, int64_t count,
                        bool by_head) {
    const recurrence_tensors *a = &task->r->args;
    const int64_t row = task->tokens.row;
    return find_gates(task->r, load_gate(&a->log_decay, row, t, head, count, by_head),
                      load_gate(&a->beta, row, t, head, count, by_head),
                      load_parameter(&a->A, head, count, by_head),
                      load_parameter(&a->dt_bias, head, count, by_head), count);
}

/* Returns ssd's D for one vector of a slice's columns. */
INLINE vec load_skip(const lr_tensor *D, const slice *s, int64_t column) {
    if (!D->dtype || column >= s->columns)
        return (vec){0};
    const void *first = element_at(D, s->head, s->first_column + column, 0);
    return D->strides[1] ? vec_gather(first, D->dtype, 0, D->strides[1], s->columns - column)
                         : vec_splat(load_float(first, D->dtype, 0));
}

#endif
