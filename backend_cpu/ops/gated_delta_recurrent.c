/* The gated delta rule, a token at a time:
 *
 *     u = beta (v - decay S^T k);   S <- decay S + k u^T;   out = S^T q
 *
 * Each token passes over the state twice. An f32 pool with whole vectors is updated where it lies,
 * in either memory order; any other goes through panels. Both orders sum over the keys in the same
 * way, as LANES interleaved partial sums that are then added in turn, so they give the
 * same bits. */
#include "backend_cpu/ops/gated_delta.h"

/* Eight sums in flight hide the latency of an FMA, and still fit AVX2's registers. */
enum { STRIP_VECTORS = 8, STRIP = STRIP_VECTORS * LANES };

typedef struct {
    int64_t keys;
    const float *k;
    const float *q;
    float decay;
    float beta;
    float v[MAX_COLUMNS];
    float out[MAX_COLUMNS];
} token;

/* Where a step reads and writes the state. A pitch is the stride of the axis that is
 * not adjacent. */
typedef struct {
    const float *from;
    int64_t from_pitch;
    float *to;
    int64_t to_pitch;
} passage;

INLINE vec correction(const token *x, int64_t column, vec recalled) {
    return vec_fma(vec_splat(-x->decay), recalled, vec_load(x->v + column)) * x->beta;
}

/* `vectors` vectors of columns, where the values of one key are adjacent. */
INLINE void step_by_rows(token *x, passage s, int64_t column, int vectors) {
    const float decay = x->decay;
    vec total[STRIP_VECTORS] = {{0}};
    for (int64_t lane = 0; lane < LANES; lane++) {
        vec sum[STRIP_VECTORS] = {{0}};
        for (int64_t key = lane; key < x->keys; key += LANES)
            UNROLLED (v, vectors)
                sum[v] = vec_fma(vec_splat(x->k[key]),
                                 vec_load(s.from + key * s.from_pitch + v * LANES), sum[v]);
        UNROLLED (v, vectors)
            total[v] += sum[v];
    }

    vec u[STRIP_VECTORS];
    UNROLLED (v, vectors) {
        u[v] = correction(x, column + v * LANES, total[v]);
        total[v] = (vec){0};
    }

    for (int64_t lane = 0; lane < LANES; lane++) {
        vec sum[STRIP_VECTORS] = {{0}};
        for (int64_t key = lane; key < x->keys; key += LANES) {
            const vec k = vec_splat(x->k[key]);
            const vec q = vec_splat(x->q[key]);
            UNROLLED (v, vectors) {
                const vec old = vec_load(s.from + key * s.from_pitch + v * LANES);
                const vec updated = vec_fma(k, u[v], old * decay);
                vec_store(s.to + key * s.to_pitch + v * LANES, updated);
                sum[v] = vec_fma(q, updated, sum[v]);
            }
        }
        UNROLLED (v, vectors)
            total[v] += sum[v];
    }
    UNROLLED (v, vectors)
        vec_store(x->out + column + v * LANES, total[v]);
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
static void step_by_columns(token *x, passage s, int64_t column) {
    const float decay = x->decay;
    vec sums[LANES] = {{0}};
    for (int64_t key = 0; key < x->keys; key += LANES)
        UNROLLED (c, LANES)
            sums[c] =
                vec_fma(vec_load(x->k + key), vec_load(s.from + c * s.from_pitch + key), sums[c]);

    float u[LANES];
    vec_store(u, correction(x, column, add_lanes(sums)));

    UNROLLED (c, LANES)
        sums[c] = (vec){0};
    for (int64_t key = 0; key < x->keys; key += LANES) {
        const vec k = vec_load(x->k + key);
        const vec q = vec_load(x->q + key);
        UNROLLED (c, LANES) {
            const vec old = vec_load(s.from + c * s.from_pitch + key);
            const vec updated = vec_fma(k, vec_splat(u[c]), old * decay);
            vec_store(s.to + c * s.to_pitch + key, updated);
            sums[c] = vec_fma(q, updated, sums[c]);
        }
    }
    vec_store(x->out + column, add_lanes(sums));
}

static passage passage_at(const matrix *from, const matrix *to, int64_t column) {
    const bool by_rows = to->column_step == 1;
    return (passage){
        .from = (const float *)from->data + column * from->column_step,
        .from_pitch = by_rows ? from->row_step : from->column_step,
        .to = (float *)to->data + column * to->column_step,
        .to_pitch = by_rows ? to->row_step : to->column_step,
    };
}

static void step_in_pool(token *x, const matrix *from, const matrix *to) {
    int64_t column = 0;
    for (; to->column_step == 1 && column + STRIP <= to->columns; column += STRIP)
        step_by_rows(x, passage_at(from, to, column), column, STRIP_VECTORS);
    for (; column < to->columns; column += LANES)
        if (to->column_step == 1)
            step_by_rows(x, passage_at(from, to, column), column, 1);
        else
            step_by_columns(x, passage_at(from, to, column), column);
}

static void step_in_panels(token *x, const delta_task *task) {
    for (int64_t column = 0; column < task->columns; column += PANEL) {
        float *panel = task->state + column * task->keys;
        step_by_rows(x, (passage){panel, PANEL, panel, PANEL}, column, PANEL_VECTORS);
    }
}

static bool runs_in_pool(const delta_task *task) {
    const matrix *in = &task->state_in;
    const matrix *out = &task->state_out;
    const bool same_order =
        out->column_step == 1 ? in->column_step == 1 : in->row_step == 1 && out->row_step == 1;
    return in->data && out->data && in->dtype == LR_F32 && out->dtype == LR_F32 && same_order &&
           out->rows == task->keys && out->columns % LANES == 0 &&
           task->tokens.end > task->tokens.begin;
}

void FOR_ISA(gated_delta_recurrent)(const delta_task *task) {
    const lr_gated_delta_args *a = task->args;
    const bool in_pool = runs_in_pool(task);
    float *k = task->k_and_q;
    float *q = task->k_and_q + task->keys;
    token x = {.keys = task->keys, .k = k, .q = q};

    if (!in_pool)
        load_panels(task->state, task->keys, &task->state_in);
    for (int64_t t = task->tokens.begin; t < task->tokens.end; t++) {
        load_key(task, &a->k, t, 1, k);
        load_key(task, &a->q, t, a->scale, q);
        load_row(x.v, columns_at(task, &a->v, t), a->v.dtype, task->columns, task->columns);
        x.decay = expf(load_gate(task, &a->log_decay, t));
        x.beta = load_gate(task, &a->beta, t);
        if (in_pool)
            step_in_pool(&x, t == task->tokens.begin ? &task->state_in : &task->state_out,
                         &task->state_out);
        else
            step_in_panels(&x, task);
        store_row(columns_at(task, &a->out, t), a->out.dtype, x.out, task->columns);
    }
    if (!in_pool)
        store_panels(&task->state_out, task->state, task->keys);
}
