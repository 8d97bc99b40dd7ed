/* A task of the backward pass of gated_delta and ssd on the CPU. core/families/recurrence.h has the
 * equations. */
#ifndef BACKEND_CPU_LINEAR_ATTENTION_BACKWARD_TASK_H
#define BACKEND_CPU_LINEAR_ATTENTION_BACKWARD_TASK_H

#include "backend_cpu/linear_attention/key_rows.h"

/* Tokens are the columns of some products, so a chunk must fill whole panels. */
enum { BACK_CHUNK = PANEL > 16 ? PANEL : 16 };

/* A task takes some heads of one sequence that have the same q and k, and so share the work on
 * them. A head's state is held in panels of [keys, columns], and its tokens in panels of
 * [BACK_CHUNK, columns]. */
typedef struct {
    const recurrence *r;
    span tokens;
    int64_t key_head;
    int64_t first_head;
    int64_t heads;
    int64_t keys;    /* key_dim, padded to KEY_MULTIPLE */
    int64_t columns; /* value_dim, padded to PANEL */
    float *sums;     /* [heads, sums_per_head] */
    /* If it packs its operands, BACK_CHUNK is PANEL. */
    product_unit unit;
    /* The rest is scratch memory for one chunk. */
    /* [BACK_CHUNK, keys], after the norm and the scale, as operand A of a product. */
    float *q;
    float *k;
    float *q_t; /* [keys, BACK_CHUNK] */
    float *k_t;
    /* q_t as operand A: either q_t itself, or its packed copy. */
    float *q_operand;
    float *k_operand;
    float *d_q_t;
    float *d_k_t;
    /* TOKEN_ARRAYS arrays of one head's tokens. */
    float *by_token;
    /* Room to pack one head's state or tokens. */
    float *spare;
    /* In the keyed form, KEYED_OPERANDS + 1 arrays like q, and then a keyed_chunk's rows. */
    float *keyed;
    /* Each direction has its own prefetcher. */
    prefetcher *forward_prefetch;
    prefetcher *backward_prefetch;
} back_task;

enum { KEY_ARRAYS = 6, TOKEN_ARRAYS = 6 };

/* Takes the heads' states through the chunk that starts at token `begin`, and writes the chunk's e.
 * If `after` is null, it only finds e. */
void FOR_ISA(chunk_forward)(const back_task *task, int64_t begin, const float *before, float *after,
                            float *e);

/* Takes `d_states` back through the same chunk, and stores the gradients of its values and gates.
 * It overwrites task->q and task->k with their gradients. `before` and `e` may be null unless
 * needs_checkpoints(). */
void FOR_ISA(chunk_backward)(const back_task *task, int64_t begin, const float *before,
                             const float *e, float *d_states);

/* These two do the same in the keyed form. */
void FOR_ISA(keyed_forward)(const back_task *task, int64_t begin, const float *before, float *after,
                            float *e);
void FOR_ISA(keyed_backward)(const back_task *task, int64_t begin, const float *before,
                             const float *e, float *d_states);

/* A head's sums are the gradients of A and dt_bias, and then of D for each padded column. In the
 * keyed form, those of dt_bias and of bonus for each padded key take the place of D's. */
static inline int64_t sums_per_head(const recurrence *r) {
    return 2 + (r->keyed ? 2 * round_up(r->key_dim, KEY_MULTIPLE) : round_up(r->value_dim, PANEL));
}

static inline bool needs_checkpoints(const recurrence *r) {
    return r->wants_keys || r->wants_gates || r->grads.z.dtype;
}

#endif
