/* What the two forms of the Mamba-2 scan share on the CPU. They see a state as [keys, columns],
 * which are state_dim and head_dim. */
#ifndef BACKEND_CPU_OPS_SSD_H
#define BACKEND_CPU_OPS_SSD_H

#include "backend_cpu/kernels.h"
#include "backend_cpu/simd/functions.h"
#include "backend_cpu/steps.h"

enum {
    /* The products among a chunk's tokens cost CHUNK / 400 of the rest at state size 128, and a
     * shorter chunk would pass over the state too often. */
    CHUNK = 16,
    TASK_COLUMNS = 768, /* a task's state stays in the second-level cache */
    MAX_PIECES = TASK_COLUMNS / PANEL,
};

/* Some columns of one head. */
typedef struct {
    int64_t head;
    int64_t first_column;
    int64_t columns;
    float *panels; /* scratch */
} piece;

/* One task: pieces of one group in one sequence, which share the work on B and C. Columns do not
 * depend on each other, so how they are shared out changes no bits. */
typedef struct {
    const lr_ssd_args *args;
    int64_t sequence;
    span tokens;
    int64_t group;
    int64_t keys; /* state_dim, padded to KEY_MULTIPLE */
    float *B;     /* scratch: [CHUNK, keys] */
    float *C;     /* scratch: [CHUNK, keys] */
    float *B_t;   /* scratch: [keys, CHUNK] */
    float *pairs; /* scratch: [keys / 2, PANEL] */
    bool paired;  /* chunks multiply in bf16 */
    int piece_count;
    piece pieces[MAX_PIECES];
} ssd_task;

void FOR_ISA(ssd_recurrent)(const ssd_task *task);
void FOR_ISA(ssd_chunked)(const ssd_task *task);

static inline matrix piece_state(const ssd_task *task, const piece *p, const lr_tensor *pool,
                                 const lr_tensor *slots) {
    char *row = sequence_state(pool, slots, task->sequence);
    const int64_t corner = p->head * pool->strides[1] + p->first_column * pool->strides[2];
    return (matrix){
        .data = row ? row + corner * float_size(pool->dtype) : NULL,
        .dtype = pool->dtype,
        .rows = task->args->B.shape[3],
        .columns = p->columns,
        .row_step = pool->strides[3],
        .column_step = pool->strides[2],
    };
}

/* A token's B or C, as f32. */
static inline void load_projection(const ssd_task *task, const lr_tensor *view, int64_t t,
                                   float *row) {
    load_row(row, element_at(view, task->tokens.row, t, task->group), view->dtype, view->shape[3],
             task->keys);
}

typedef struct {
    vec delta;
    vec decay;
} steps;

INLINE vec load_parameter(const lr_tensor *view, int64_t head, int64_t heads, bool by_head) {
    const void *first = element_at(view, head, 0, 0);
    return by_head ? vec_gather(first, view->dtype, 0, view->strides[0], heads)
                   : vec_splat(load_float(first, view->dtype, 0));
}

/* Those of `count` tokens from t on, or of `count` heads, a lane to each. The other lanes change
 * nothing. */
INLINE steps load_steps(const ssd_task *task, int64_t head, int64_t t, int64_t count,
                        bool by_head) {
    const lr_ssd_args *a = task->args;
    vec delta = vec_gather(element_at(&a->dt, task->tokens.row, t, head), a->dt.dtype, 0,
                           a->dt.strides[by_head ? 2 : 1], count);
    if (a->dt_bias.dtype)
        delta += load_parameter(&a->dt_bias, head, count, by_head);
    if (a->dt_softplus)
        delta = vec_softplus(delta);
    delta = vec_at_most(vec_at_least(delta, vec_splat(a->dt_min)), vec_splat(a->dt_max));
    for (int64_t lane = max64(count, 0); lane < LANES; lane++)
        delta[lane] = 0;
    const vec A = vec_finite_decay(load_parameter(&a->A, head, count, by_head));
    return (steps){delta, vec_exp2(delta * A * LOG2_E)};
}

/* Column `column` of a piece, in a token of x, z or out. */
INLINE char *column_at(const ssd_task *task, const lr_tensor *view, const piece *p, int64_t t,
                       int64_t column) {
    return (char *)element_at(view, task->tokens.row, t, p->head) +
           (p->first_column + column) * float_size(view->dtype);
}

/* D, for a vector of a piece's columns. */
INLINE vec load_skip(const lr_tensor *D, const piece *p, int64_t column) {
    if (!D->dtype || column >= p->columns)
        return (vec){0};
    const void *first = element_at(D, p->head, p->first_column + column, 0);
    return D->strides[1] ? vec_gather(first, D->dtype, 0, D->strides[1], p->columns - column)
                         : vec_splat(load_float(first, D->dtype, 0));
}

#endif
