/* The recurrent step works directly on a pool of any type and size, in either memory order. Both
 * orders sum over the keys in the same way, as LANES interleaved partial sums that are then added
 * in turn. They therefore give the same bits. */
#include "backend_cpu/linear_attention/decode_step.h"

/* Eight sums in flight hide the latency of an FMA, and still fit AVX2's registers. */
enum { STRIP_VECTORS = 8, STRIP = STRIP_VECTORS * LANES };

/* A strip is some columns of a state. A pitch is the stride of the axis that is not adjacent in
 * memory. */
typedef struct {
    const void *from;
    void *to;
    int64_t from_pitch;
    int64_t to_pitch;
    int64_t keys;
    /* The strip's first column. */
    int64_t first;
} strip;

INLINE vec load_old(int32_t dtype, strip s, int64_t line, int64_t at, int64_t count) {
    return vec_load_some(s.from, dtype, line * s.from_pitch + at, count);
}

/* Updates up to a vector of adjacent elements, and returns them unrounded. */
INLINE vec update(int32_t dtype, strip s, int64_t line, int64_t at, int64_t count, vec decayed,
                  vec k, vec u) {
    const vec updated = vec_fma(k, u, decayed);
    vec_store_some(s.to, dtype, line * s.to_pitch + at, count, updated);
    return updated;
}

INLINE vec find_u(const step *x, int64_t column, vec recalled) {
    const vec v = vec_load(x->v + column);
    return (x->recall ? vec_fma(vec_splat(x->recall_factor), recalled, v) : v) * x->beta;
}

/* ---- Pools in which one key's columns are adjacent. A strip has up to STRIP columns. ---- */

/* The last of several vectors is placed to end with the strip, so it needs no mask. Where it
 * overlaps the vector before it, both read the old state and write the same values. */
INLINE void step_by_rows(int32_t dtype, step x, strip s, int vectors, int64_t columns) {
    const int64_t count = vectors > 1 ? LANES : columns;
    int64_t at[STRIP_VECTORS];
    UNROLLED (v, vectors)
        at[v] = v + 1 < vectors ? v * LANES : columns - count;

    vec u[STRIP_VECTORS] = {{0}};
    for (int64_t lane = 0; lane < LANES && x.recall; lane++) {
        vec sum[STRIP_VECTORS] = {{0}};
        for (int64_t key = lane; key < s.keys; key += LANES)
            UNROLLED (v, vectors)
                sum[v] = vec_fma(vec_splat(x.recall[key]), load_old(dtype, s, key, at[v], count),
                                 sum[v]);
        UNROLLED (v, vectors)
            u[v] += sum[v];
    }
    UNROLLED (v, vectors)
        u[v] = find_u(&x, s.first + at[v], u[v]);

    vec out[STRIP_VECTORS] = {{0}};
    for (int64_t lane = 0; lane < LANES; lane++) {
        vec sum[STRIP_VECTORS] = {{0}};
        for (int64_t key = lane; key < s.keys; key += LANES) {
            const vec k = vec_splat(x.k[key]);
            const vec q = vec_splat(x.q[key]);
            const vec decay = vec_splat(x.decay[key]);
            const vec last = load_old(dtype, s, key, at[vectors - 1], count);
            UNROLLED (v, vectors) {
                const vec old = v + 1 < vectors ? load_old(dtype, s, key, at[v], count) : last;
                const vec updated = update(dtype, s, key, at[v], count, old * decay, k, u[v]);
                sum[v] = vec_fma(q, updated, sum[v]);
            }
        }
        UNROLLED (v, vectors)
            out[v] += sum[v];
    }
    /* This writes the zeros after the row's end. */
    vec_store(x.out + s.first + (vectors - 1) * LANES, (vec){0});
    UNROLLED (v, vectors)
        vec_store(x.out + s.first + at[v], out[v]);
}

/* Each number of vectors gets its own loops, which then have no branches. */
INLINE void step_by_any_rows(int32_t dtype, step x, strip s, int64_t columns) {
    UNROLLED (whole, STRIP_VECTORS)
        if (whole == (columns - 1) / LANES)
            step_by_rows(dtype, x, s, whole + 1, columns);
}

/* ---- Pools in which one column's keys are adjacent. A strip has up to LANES columns. ---- */

/* This many columns share the loads of k and q. */
enum { AT_ONCE = 4 };

/* Lane c of the result is the sum of the lanes of sums[c]. */
INLINE vec add_lanes(vec sums[LANES]) {
    vec_transpose(sums);
    vec total = {0};
    UNROLLED (lane, LANES)
        total += sums[lane];
    return total;
}

/* Adds one vector of keys to the sums of `count` columns, from column c on. Without u, it sums the
 * old state times `recall`. With u, it updates the state and sums the result times q. */
INLINE void pass_keys(int32_t dtype, step x, strip s, int64_t key, int64_t keys, int64_t c,
                      int count, const float *u, vec *sums) {
    const vec k = vec_load((u ? x.k : x.recall) + key);
    const vec decay = vec_load(x.decay + key);
    const vec q = vec_load(x.q + key);
    UNROLLED (i, count) {
        const vec old = load_old(dtype, s, c + i, key, keys);
        if (u)
            sums[i] = vec_fma(
                q, update(dtype, s, c + i, key, keys, old * decay, k, vec_splat(u[i])), sums[i]);
        else
            sums[i] = vec_fma(k, old, sums[i]);
    }
}

INLINE void pass_columns(int32_t dtype, step x, strip s, int64_t c, int count, const vec *u,
                         vec *sums) {
    vec own[AT_ONCE] = {{0}};
    float own_u[AT_ONCE];
    UNROLLED (i, count)
        own_u[i] = u ? (*u)[c + i] : 0;
    int64_t key = 0;
    for (; key + LANES <= s.keys; key += LANES)
        pass_keys(dtype, x, s, key, LANES, c, count, u ? own_u : NULL, own);
    if (key < s.keys)
        pass_keys(dtype, x, s, key, s.keys - key, c, count, u ? own_u : NULL, own);
    UNROLLED (i, count)
        sums[c + i] = own[i];
}

INLINE vec pass_strip(int32_t dtype, step x, strip s, int64_t columns, const vec *u) {
    vec sums[LANES];
    int64_t c = 0;
    for (; c + AT_ONCE <= columns; c += AT_ONCE)
        pass_columns(dtype, x, s, c, AT_ONCE, u, sums);
    for (; c < columns; c++)
        pass_columns(dtype, x, s, c, 1, u, sums);
    for (; c < LANES; c++)
        sums[c] = (vec){0};
    return add_lanes(sums);
}

INLINE void step_by_columns(int32_t dtype, step x, strip s, int64_t columns) {
    const vec recalled = x.recall ? pass_strip(dtype, x, s, columns, NULL) : (vec){0};
    const vec u = find_u(&x, s.first, recalled);
    vec_store(x.out + s.first, pass_strip(dtype, x, s, columns, &u));
}

/* ---- A whole state ---- */

static bool goes_by_rows(const matrix *from, const matrix *to) {
    return from->column_step == 1 && to->column_step == 1;
}

INLINE void step_in_pool(int32_t dtype, step x, const matrix *from, const matrix *to) {
    const bool by_rows = goes_by_rows(from, to);
    const int64_t widest = by_rows ? STRIP : LANES;
    for (int64_t first = 0; first < to->columns; first += widest) {
        const strip s = {
            .from = (char *)from->data + first * from->column_step * float_bytes(dtype),
            .to = (char *)to->data + first * to->column_step * float_bytes(dtype),
            .from_pitch = by_rows ? from->row_step : from->column_step,
            .to_pitch = by_rows ? to->row_step : to->column_step,
            .keys = to->rows,
            .first = first,
        };
        const int64_t columns = min64(to->columns - first, widest);
        if (by_rows)
            step_by_any_rows(dtype, x, s, columns);
        else
            step_by_columns(dtype, x, s, columns);
    }
}

static int64_t padded_keys(const matrix *m) {
    return round_up(m->rows, KEY_MULTIPLE);
}

static void step_in_panels(step x, const matrix *shape, float *panels) {
    for (int64_t first = 0; first < shape->columns; first += PANEL) {
        float *panel = panels + first * padded_keys(shape);
        const strip s = {panel, panel, PANEL, PANEL, shape->rows, first};
        step_by_rows(LR_F32, x, s, PANEL / LANES, PANEL);
    }
}

/* A state goes through panels if it is absent, or changes its type or its order. A 16-bit state
 * also does if it takes several steps, so that it is not rounded between them. */
moving_state FOR_ISA(begin_steps)(const matrix *in, const matrix *out, int64_t count,
                                  float *panels) {
    const bool alike = in->data && out->data && in->dtype == out->dtype &&
                       (goes_by_rows(in, out) || (in->row_step == 1 && out->row_step == 1));
    if (alike && (count == 1 || (count > 1 && out->dtype == LR_F32)))
        return (moving_state){*in, *out, NULL};
    FOR_ISA(load_panels)(panels, padded_keys(in), in);
    return (moving_state){*in, *out, panels};
}

void FOR_ISA(take_step)(moving_state *state, const step *x) {
    if (state->panels)
        step_in_panels(*x, &state->to, state->panels);
    else if (state->to.dtype == LR_F32)
        step_in_pool(LR_F32, *x, &state->from, &state->to);
    else if (state->to.dtype == LR_F16)
        step_in_pool(LR_F16, *x, &state->from, &state->to);
    else
        step_in_pool(LR_BF16, *x, &state->from, &state->to);
    state->from = state->to;
}

void FOR_ISA(end_steps)(const moving_state *state) {
    if (state->panels)
        FOR_ISA(store_panels)(&state->to, state->panels, padded_keys(&state->to));
}
