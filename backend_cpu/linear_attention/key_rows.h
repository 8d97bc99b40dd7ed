/* Loads q and k as rows of f32, which are padded to KEY_MULTIPLE, for every form and both passes.
 */
#ifndef BACKEND_CPU_LINEAR_ATTENTION_KEY_ROWS_H
#define BACKEND_CPU_LINEAR_ATTENTION_KEY_ROWS_H

#include "backend_cpu/linear_attention/state_panels.h"
#include "core/families/recurrence.h"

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

/* Loads one token, or zeros from an absent view. Returns the factor that normalises it, or 1 if the
 * call does not ask for that. */
INLINE float load_key_row(const recurrence *r, const lr_tensor *view, int64_t row, int64_t t,
                          int64_t key_head, float *to) {
    const int64_t keys = round_up(r->key_dim, KEY_MULTIPLE);
    load_row(to, view->dtype ? element_at(view, row, t, key_head) : NULL, view->dtype,
             view->dtype ? r->key_dim : 0, keys);
    return r->l2norm ? 1 / __builtin_sqrtf(dot_rows(to, to, keys) + 1e-6F) : 1;
}

INLINE void scale_key_row(const recurrence *r, float factor, float *key) {
    const int64_t keys = round_up(r->key_dim, KEY_MULTIPLE);
    for (int64_t i = 0; i < keys && factor != 1; i += LANES)
        vec_store(key + i, vec_load(key + i) * factor);
}

/* Loads one token, times its norm and `scale`. */
static inline void load_key(const recurrence *r, const lr_tensor *view, int64_t row, int64_t t,
                            int64_t key_head, float scale, float *to) {
    scale_key_row(r, scale * load_key_row(r, view, row, t, key_head, to), to);
}

/* The same for a chunk's tokens, with zeros after them up to `padded` rows. A norm ends in a long
 * chain of latencies, so all are started before the first is used. */
static inline void load_key_rows(const recurrence *r, const lr_tensor *view, span tokens,
                                 int64_t padded, int64_t key_head, float scale, float *to) {
    const int64_t keys = round_up(r->key_dim, KEY_MULTIPLE);
    const int64_t count = tokens.end - tokens.begin;
    float norms[MOST_CHUNK_TOKENS];
    for (int64_t i = 0; i < count; i++)
        norms[i] = load_key_row(r, view, tokens.row, tokens.begin + i, key_head, to + i * keys);
    for (int64_t i = 0; i < count; i++)
        scale_key_row(r, scale * norms[i], to + i * keys);
    memset(to + count * keys, 0, (size_t)((padded - count) * keys) * sizeof *to);
}

#endif
