/* One chunk of one head in the keyed form, for both passes. core/families/keyed.h has the
 * equations and the names. */
#ifndef BACKEND_CPU_LINEAR_ATTENTION_KEYED_CHUNK_H
#define BACKEND_CPU_LINEAR_ATTENTION_KEYED_CHUNK_H

#include "backend_cpu/linear_attention/state_panels.h"
#include "core/families/recurrence.h"

/* The backward pass has tokens as the columns of some products, so its chunks fill a panel. */
enum { LONGEST_KEYED_CHUNK = PANEL > KEYED_CHUNK ? PANEL : KEYED_CHUNK };

/* The rows of one token. The first KEYED_OPERANDS are its readers and writers. */
enum { DECAY_ROW = KEYED_OPERANDS, Q_ROW, K_ROW, DECAY_SLOPE_ROW, RATE_SLOPE_ROW, TOKEN_ROWS };

typedef struct {
    float beta;
    float beta_slope;
} token_beta;

/* Fills rows [TOKEN_ROWS, keys] with a token's, as f32. q and k have their norms and the scale.
 * What the op lacks is zero, and so are the slopes unless it `trains`. */
token_beta FOR_ISA(load_keyed_token)(const recurrence *r, int64_t row, int64_t t, int64_t head,
                                     bool trains, float *rows);

/* Returns LANES keys of a head's parameter [heads, key_dim], or `otherwise` if it is absent. */
INLINE vec load_by_key(const lr_tensor *view, int64_t head, int64_t key, float otherwise) {
    if (!view->dtype)
        return vec_splat(otherwise);
    return vec_gather(element_at(view, head, 0, 0), view->dtype, key * view->strides[1],
                      view->strides[1], view->shape[1] - key);
}

/* Has a prefetcher fetch a head's a, b and decay. */
static inline void add_keyed_streams(prefetcher *next, const recurrence_tensors *t, int64_t head) {
    const lr_tensor *const views[] = {&t->a, &t->b, &t->log_decay};
    for (int i = 0; i < COUNT_OF(views); i++)
        if (views[i]->strides[3] == 1)
            add_stream(next, views[i], head, 0, views[i]->shape[3]);
}

typedef float keyed_triangle[LONGEST_KEYED_CHUNK][LONGEST_KEYED_CHUNK];

typedef struct {
    const recurrence *r;
    int64_t length; /* of a whole chunk */
    int64_t keys;   /* key_dim, padded to KEY_MULTIPLE */
    prefetcher *next;
    float *rows; /* [length, TOKEN_ROWS, keys], and then room for the operands */

    /* start_keyed_chunk sets the rest. In the backward direction, readers and writers change
     * places and the triangles are transposed. Operands that the op lacks are null. */
    span tokens;
    int64_t head;
    bool backwards;
    const float *readers[2];                     /* [length, keys] */
    const float *writers[2];                     /* [keys, length] */
    float *decay;                                /* [keys] */
    _Alignas(vec) keyed_triangle triangle[2][2]; /* by reader and by writer */
    token_beta betas[LONGEST_KEYED_CHUNK];
} keyed_chunk;

/* Returns the floats that `rows` needs. */
static inline int64_t keyed_chunk_floats(int64_t length, int64_t keys) {
    return (length * (TOKEN_ROWS + KEYED_OPERANDS + 2) + 1) * keys;
}

INLINE float *token_row(const keyed_chunk *c, int64_t t, int which) {
    return c->rows + (t * TOKEN_ROWS + which) * c->keys;
}

/* Does all the work that does not depend on the state. `tokens` may be fewer than a whole chunk. */
void FOR_ISA(start_keyed_chunk)(keyed_chunk *c, span tokens, int64_t head, bool backwards);

/* Moves one panel's columns of the chunk's tokens between an activation and [length, PANEL]. */
void FOR_ISA(load_token_panel)(const keyed_chunk *c, const lr_tensor *view, int64_t column,
                               float *panel);
void FOR_ISA(store_token_panel)(const keyed_chunk *c, const lr_tensor *view, int64_t column,
                                const float *panel);

/* Takes one panel of a state through the chunk, given its v. It finds e, and also `out` and `after`
 * unless they are null. `after` may be `before`. */
void FOR_ISA(take_keyed_panel)(const keyed_chunk *c, const float *before, const float *v, float *e,
                               float *out, float *after);

#endif
