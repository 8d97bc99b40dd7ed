/* Both passes of the token shift on the CPU. A task streams through a run of whole tokens, and
 * finds each token's neighbour in the cache. A sequence's first run both reads and writes its
 * state, so an update in place needs no order between tasks. */
#include "backend_cpu/common/sequences.h"
#include "backend_cpu/ops/passes.h"
#include "backend_cpu/primitives/rows.h"
#include "backend_cpu/runtime/threads.h"

enum { BOUNDS };

/* A run is long enough that reading the token before it costs little. */
enum { TASK_ELEMENTS = 1 << 16 };

typedef struct {
    const job *job;
    const int64_t *bounds;
    segmentation split;
} shift_call;

lr_status FOR_ISA(token_shift_plan)(const job *j, plan *p) {
    const int64_t tokens = ceil_div(TASK_ELEMENTS, j->size.of[HEADS] * j->size.of[HEAD_DIM]);
    const segmentation runs = job_runs(j, max64(tokens, SEGMENT_MULTIPLE));
    STORE_CHOICE(p, runs);
    p->name = "runs";
    p->region[BOUNDS] = plan_offsets(j, p);
    return LR_OK;
}

INLINE row token_row(const lr_tensor *view, const segment *s, int64_t t, int64_t h) {
    return (row){view->dtype ? element_at(view, s->tokens.row, t, h) : NULL, view->dtype,
                 view->strides[3]};
}

static row state_row(const lr_tensor *pool, const lr_tensor *slots, const segment *s, int64_t h) {
    const row r = {sequence_state(pool, slots, s->sequence), pool->dtype, pool->strides[2]};
    return row_below(r, 0, h * pool->strides[1]);
}

INLINE float weight_at(const lr_tensor *view, const segment *s, int64_t t, int64_t h) {
    return load_float(element_at(view, s->tokens.row, t, h), view->dtype, 0);
}

INLINE void mix_as(int32_t dense, row to, float a, row p, float b, row q, int64_t first,
                   int64_t end) {
    for (int64_t i = first; i < end; i += LANES)
        row_store(
            to, dense, i, end,
            vec_fma(vec_splat(a), row_load(p, dense, i, end), b * row_load(q, dense, i, end)));
}

/* Computes to = a p + b q. */
INLINE void mix(row to, float a, row p, float b, row q, int64_t width) {
    const bool dense = is_dense(to, p.dtype) && is_dense(p, p.dtype) && is_dense(q, p.dtype);
    if (to.data)
        OVER_ROW(mix_as, p.dtype, dense, width, to, a, p, b, q);
}

INLINE void add_products(int32_t dense, vec *sum, row p, row q, int64_t first, int64_t end) {
    for (int64_t i = first; i < end; i += LANES)
        *sum = vec_fma(row_load(p, dense, i, end), row_load(q, dense, i, end), *sum);
}

INLINE void store_dot(const lr_tensor *to, const segment *s, int64_t t, int64_t h, row p, row q,
                      int64_t width) {
    if (!to->dtype)
        return;
    vec sum = {0};
    OVER_ROW(add_products, p.dtype, is_dense(p, p.dtype) && is_dense(q, p.dtype), width, &sum, p,
             q);
    store_float(element_at(to, s->tokens.row, t, h), to->dtype, 0, vec_sum(sum));
}

/* Returns the token before t. For a sequence's first token, that is its state. */
INLINE row previous(const lr_token_shift_args *a, const segment *s, int64_t t, int64_t h) {
    return s->first && t == s->tokens.begin ? state_row(&a->state_in, &a->slots_in, s, h)
                                            : token_row(&a->x, s, t - 1, h);
}

static void forward_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    const shift_call *call = shared;
    const lr_token_shift_args *a = &call->job->args.token_shift;
    const segment s = find_segment(call->job, call->bounds, &call->split, index);
    if (!s.exists)
        return;
    for (int64_t t = s.tokens.begin; t < s.tokens.end; t++)
        for (int64_t h = 0; h < a->x.shape[2]; h++)
            mix(token_row(&a->out, &s, t, h), weight_at(&a->curr_weight, &s, t, h),
                token_row(&a->x, &s, t, h), weight_at(&a->prev_weight, &s, t, h),
                previous(a, &s, t, h), a->x.shape[3]);
    const int64_t end = sequence_span(call->job, call->bounds, s.sequence).end;
    for (int64_t h = 0; s.first && h < a->x.shape[2]; h++)
        copy_row(state_row(&a->state_out, &a->slots_out, &s, h), previous(a, &s, end, h),
                 a->x.shape[3]);
}

typedef struct {
    float weight;
    row gradient;
} message;

/* Returns the gradient that token t sends to its predecessor. After the last token, the outgoing
 * state sends it. */
INLINE message sent_back(const job *j, const segment *s, int64_t t, int64_t h) {
    const lr_token_shift_args *g = &j->grads.token_shift;
    if (s->last && t == s->tokens.end)
        return (message){1, state_row(&g->state_out, &g->slots_out, s, h)};
    return (message){weight_at(&j->args.token_shift.prev_weight, s, t, h),
                     token_row(&g->out, s, t, h)};
}

static void backward_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    const shift_call *call = shared;
    const lr_token_shift_args *a = &call->job->args.token_shift;
    const lr_token_shift_args *g = &call->job->grads.token_shift;
    const int64_t width = a->x.shape[3];
    const segment s = find_segment(call->job, call->bounds, &call->split, index);
    if (!s.exists)
        return;
    for (int64_t t = s.tokens.begin; t < s.tokens.end; t++)
        for (int64_t h = 0; h < a->x.shape[2]; h++) {
            const row d_out = token_row(&g->out, &s, t, h);
            const message next = sent_back(call->job, &s, t + 1, h);
            mix(token_row(&g->x, &s, t, h), weight_at(&a->curr_weight, &s, t, h), d_out,
                next.weight, next.gradient, width);
            store_dot(&g->curr_weight, &s, t, h, d_out, token_row(&a->x, &s, t, h), width);
            store_dot(&g->prev_weight, &s, t, h, d_out, previous(a, &s, t, h), width);
        }
    for (int64_t h = 0; s.first && h < a->x.shape[2]; h++) {
        const message first = sent_back(call->job, &s, s.tokens.begin, h);
        mix(state_row(&g->state_in, &g->slots_in, &s, h), first.weight, first.gradient, 0, (row){0},
            width);
    }
}

static lr_status run_tasks(const job *j, const plan *p, task_function *function) {
    int64_t *bounds = job_region(j, p, BOUNDS);
    shift_call call = {.job = j, .bounds = bounds};
    LOAD_CHOICE(p, call.split);
    resolve_offsets(j, bounds);
    parallel_for(j->device->threads, call.split.ids, true, function, &call);
    return LR_OK;
}

lr_status FOR_ISA(token_shift_forward)(const job *j, const plan *p) {
    return run_tasks(j, p, forward_task);
}

lr_status FOR_ISA(token_shift_backward)(const job *j, const plan *p) {
    return run_tasks(j, p, backward_task);
}
