/* What the two forms of the gated delta rule share on the CPU. */
#ifndef BACKEND_CPU_OPS_GATED_DELTA_H
#define BACKEND_CPU_OPS_GATED_DELTA_H

#include "backend_cpu/kernels.h"
#include "backend_cpu/steps.h"

#include <math.h>

enum {
    /* The products among a chunk's tokens cost CHUNK / 128 of the rest at head size 128, and a
     * shorter chunk would pass over the state too often. */
    CHUNK = 16,
    MAX_COLUMNS = 128, /* of a piece */
    MAX_PIECES = 8,
};

/* Some value columns of one head. */
typedef struct {
    int64_t head;
    int64_t key_head;
    int64_t first_column;
    int64_t columns;
    matrix state_in;
    matrix state_out;
    float *panels; /* scratch */
} piece;

/* One task: neighbouring pieces of one sequence. Together their rows fill more of each page that
 * they touch, and those of one key head share the work on q and k. Columns do not depend on each
 * other, so how they are shared out changes no bits. */
typedef struct {
    const lr_gated_delta_args *args;
    span tokens;
    int64_t keys;   /* key_dim, padded to KEY_MULTIPLE */
    float *k_and_q; /* scratch: [2 * CHUNK, keys] */
    float *k_t;     /* scratch: [keys, CHUNK] */
    float *pairs;   /* scratch: [keys / 2, PANEL] */
    bool paired;    /* chunks multiply in bf16 */
    int piece_count;
    piece pieces[MAX_PIECES];
} delta_task;

void FOR_ISA(gated_delta_recurrent)(const delta_task *task);
void FOR_ISA(gated_delta_chunked)(const delta_task *task);

static inline bool has_new_keys(const delta_task *task, const piece *p) {
    return p == task->pieces || p->key_head != p[-1].key_head;
}

/* A token's q or k, as f32: normalised if the call asks for it, then multiplied by `factor`. */
static inline void load_key(const delta_task *task, const lr_tensor *view, const piece *p,
                            int64_t t, float factor, float *row) {
    load_row(row, element_at(view, task->tokens.row, t, p->key_head), view->dtype, view->shape[3],
             task->keys);
    if (task->args->qk_l2norm) {
        vec squares = {0};
        for (int64_t i = 0; i < task->keys; i += LANES)
            squares = vec_fma(vec_load(row + i), vec_load(row + i), squares);
        factor /= sqrtf(vec_sum(squares) + 1e-6F);
    }
    for (int64_t i = 0; i < task->keys; i += LANES)
        vec_store(row + i, vec_load(row + i) * factor);
}

/* A token's log_decay or beta; 0 if the tensor is absent. */
INLINE float load_gate(const delta_task *task, const lr_tensor *view, const piece *p, int64_t t) {
    if (!view->dtype)
        return 0;
    return load_float(element_at(view, task->tokens.row, t, p->head), view->dtype, 0);
}

/* A piece's columns of a token's v or out. */
INLINE void *columns_at(const delta_task *task, const lr_tensor *view, const piece *p, int64_t t) {
    return (char *)element_at(view, task->tokens.row, t, p->head) +
           p->first_column * float_size(view->dtype);
}

#endif
