/* The backward pass of gated_delta and ssd on the CPU. core/recurrence.h has the equations. */
#ifndef BACKEND_CPU_OPS_RECURRENCE_H
#define BACKEND_CPU_OPS_RECURRENCE_H

#include "backend_cpu/kernels.h"
#include "backend_cpu/states.h"
#include "core/recurrence.h"

/* Tokens are the columns of some products, so they fill whole panels. */
enum { BACK_CHUNK = PANEL > 16 ? PANEL : 16 };

lr_status FOR_ISA(recurrence_plan)(const job *j, plan *p);
lr_status FOR_ISA(recurrence_backward)(const job *j, const plan *p);

/* One task: some heads of one sequence that have the same q and k, and so share the work on them.
 * A head's state is in panels of [keys, columns], and its tokens in panels of [BACK_CHUNK,
 * columns].
 */
typedef struct {
    const recurrence *r;
    span tokens;
    int64_t key_head;
    int64_t first_head;
    int64_t heads;
    int64_t keys;    /* key_dim, padded to KEY_MULTIPLE */
    int64_t columns; /* value_dim, padded to PANEL */
    float *sums;     /* [heads, 2 + columns]: the gradients of A, dt_bias and D */
    bool paired;     /* products are in bf16. Then BACK_CHUNK is PANEL */
    /* Scratch, for one chunk: */
    float *q;   /* [BACK_CHUNK, keys], after the norm and the scale, as a product's left side */
    float *k;   /* the same */
    float *q_t; /* [keys, BACK_CHUNK] */
    float *k_t;
    float *q_left; /* q_t, or its pairs */
    float *k_left;
    float *d_q_t;
    float *d_k_t;
    float *by_token; /* TOKEN_ARRAYS of one head's tokens */
    float *spare;    /* for the pairs of one head's state or tokens */
    /* For each direction: */
    lookahead *advancing;
    lookahead *retreating;
} back_task;

enum { KEY_ARRAYS = 6, TOKEN_ARRAYS = 6 };

/* Takes the heads' states through the chunk at token `begin`, and writes its e. With no `after`
 * there is only e to find. */
void FOR_ISA(recurrence_advance)(const back_task *task, int64_t begin, const float *before,
                                 float *after, float *e);

/* Takes `d_states` back through it, and writes the gradients of its values and gates. It leaves
 * those of task->q and task->k in their place. The history may be null if nothing needs it. */
void FOR_ISA(recurrence_retreat)(const back_task *task, int64_t begin, const float *before,
                                 const float *e, float *d_states);

static inline bool needs_history(const recurrence *r) {
    return r->wants_keys || r->wants_gates || r->grads.z.dtype;
}

INLINE float dot_rows(const float *a, const float *b, int64_t count) {
    vec sums[2] = {{0}};
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES)
        UNROLLED (v, 2)
            sums[v] = vec_fma(vec_load(a + i + v * LANES), vec_load(b + i + v * LANES), sums[v]);
    if (i < count)
        sums[0] = vec_fma(vec_load(a + i), vec_load(b + i), sums[0]);
    return vec_sum(sums[0] + sums[1]);
}

/* A token's q or k as f32, and the factor that normalises it if the call asks for that. */
INLINE float load_key_row(const recurrence *r, const lr_tensor *view, int64_t row, int64_t t,
                          int64_t key_head, float *to) {
    const int64_t keys = round_up(r->key_dim, KEY_MULTIPLE);
    load_row(to, element_at(view, row, t, key_head), view->dtype, r->key_dim, keys);
    return r->l2norm ? 1 / __builtin_sqrtf(dot_rows(to, to, keys) + 1e-6F) : 1;
}

#endif
