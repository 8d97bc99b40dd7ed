/* One token's pass over a state [keys, columns], which gated_delta and ssd share:
 *
 *     S <- decay S + k u^T;   out = S^T q
 *
 * An f32 pool with whole vectors is updated where it lies, in either memory order; any other goes
 * through panels. Both orders sum over the keys in the same way, as LANES interleaved partial sums
 * that are then added in turn, so they give the same bits. */
#ifndef BACKEND_CPU_STEPS_H
#define BACKEND_CPU_STEPS_H

#include "backend_cpu/panel.h"

enum {
    KEY_MULTIPLE = LANES > TILE_ROWS ? LANES : TILE_ROWS,
    /* Eight sums in flight hide the latency of an FMA, and still fit AVX2's registers. */
    STEP_VECTORS = 8,
};

typedef struct {
    int64_t keys; /* padded to KEY_MULTIPLE */
    const float *k;
    const float *q;
    float decay;
} step;

/* Where a step reads and writes the state. A pitch is the stride of the axis that is
 * not adjacent. */
typedef struct {
    const float *from;
    int64_t from_pitch;
    float *to;
    int64_t to_pitch;
} passage;

static inline passage passage_at(const matrix *from, const matrix *to, int64_t column) {
    const bool by_rows = to->column_step == 1;
    return (passage){
        .from = (const float *)from->data + column * from->column_step,
        .from_pitch = by_rows ? from->row_step : from->column_step,
        .to = (float *)to->data + column * to->column_step,
        .to_pitch = by_rows ? to->row_step : to->column_step,
    };
}

/* Whether steps can go from one pool to the other with no panels between. */
static inline bool steps_in_pool(const matrix *in, const matrix *out) {
    const bool same_order =
        out->column_step == 1 ? in->column_step == 1 : in->row_step == 1 && out->row_step == 1;
    return in->data && out->data && in->dtype == LR_F32 && out->dtype == LR_F32 && same_order &&
           out->rows % KEY_MULTIPLE == 0 && out->columns % LANES == 0;
}

/* `vectors` vectors of columns, where the values of one key are adjacent. */
INLINE void advance_rows(step x, passage s, const vec *u, float *out, int vectors) {
    vec total[STEP_VECTORS] = {{0}};
    for (int64_t lane = 0; lane < LANES; lane++) {
        vec sum[STEP_VECTORS] = {{0}};
        for (int64_t key = lane; key < x.keys; key += LANES) {
            const vec k = vec_splat(x.k[key]);
            const vec q = vec_splat(x.q[key]);
            UNROLLED (v, vectors) {
                const vec old = vec_load(s.from + key * s.from_pitch + v * LANES);
                const vec updated = vec_fma(k, u[v], old * x.decay);
                vec_store(s.to + key * s.to_pitch + v * LANES, updated);
                sum[v] = vec_fma(q, updated, sum[v]);
            }
        }
        UNROLLED (v, vectors)
            total[v] += sum[v];
    }
    UNROLLED (v, vectors)
        vec_store(out + v * LANES, total[v]);
}

/* Lane c of the result is the sum of the lanes of sums[c]. */
INLINE vec add_lanes(vec sums[LANES]) {
    vec_transpose(sums);
    vec total = {0};
    UNROLLED (lane, LANES)
        total += sums[lane];
    return total;
}

/* LANES columns, where the keys of one value are adjacent. */
INLINE void advance_columns(step x, passage s, const float *u, float *out) {
    vec sums[LANES] = {{0}};
    for (int64_t key = 0; key < x.keys; key += LANES) {
        const vec k = vec_load(x.k + key);
        const vec q = vec_load(x.q + key);
        UNROLLED (c, LANES) {
            const vec old = vec_load(s.from + c * s.from_pitch + key);
            const vec updated = vec_fma(k, vec_splat(u[c]), old * x.decay);
            vec_store(s.to + c * s.to_pitch + key, updated);
            sums[c] = vec_fma(q, updated, sums[c]);
        }
    }
    vec_store(out, add_lanes(sums));
}

#endif
