/* The token shift's host code. */
#include "backend_cuda/ops/token_shift.h"

#include "backend_cuda/common/partial_sums.h"
#include "backend_cuda/common/schedule_plan.h"
#include "backend_cuda/ops/passes.h"

enum { PARTIALS = SCHEDULE_REGIONS };

enum { WARP_LANES = 32, LANE_ELEMENTS = 4 };

static int64_t slices_of_head(const job *j) {
    return ceil_div(j->size.of[HEAD_DIM], (int64_t)WARP_LANES * LANE_ELEMENTS);
}

/* Returns the size of one weight's partial gradients, [slices][heads][tokens]. */
static int64_t partial_floats(const job *j) {
    const int64_t weights = j->size.of[BATCH] * j->size.of[TIME] * j->size.of[HEADS];
    return j->backward && slices_of_head(j) > 1 ? slices_of_head(j) * weights : 0;
}

lr_status plan_token_shift(const job *j, plan *p) {
    p->name = "runs";
    plan_bounds(j, p);
    p->region[PARTIALS] = plan_reserve(p, partial_floats(j), 2 * sizeof(float));
    return LR_OK;
}

static shift_views make_views(const lr_token_shift_args *a) {
    return (shift_views){make_view(&a->x),   make_view(&a->prev_weight), make_view(&a->curr_weight),
                         make_view(&a->out), make_view(&a->state_in),    make_view(&a->state_out)};
}

static shift_call describe_call(const job *j) {
    shift_call c = {
        .args = make_views(&j->args.token_shift),
        .grads = make_views(&j->grads.token_shift),
        .split = job_runs(j, SHIFT_TOKENS),
        .heads = (int32_t)j->size.of[HEADS],
        .head_dim = (int32_t)j->size.of[HEAD_DIM],
        .slices = (int32_t)slices_of_head(j),
    };
    c.row_lanes = (int32_t)min64(double_up(ceil_div(c.head_dim, LANE_ELEMENTS), 1), WARP_LANES);
    c.warps = ceil_div(c.heads, WARP_LANES / c.row_lanes) * c.slices;
    return c;
}

cudaError_t enqueue_token_shift_forward(const job *j, const plan *p) {
    shift_call c = describe_call(j);
    CUDA_TRY(enqueue_sequences(j, p, &c.sequences));
    return c.sequences.count ? launch_token_shift(&c, false, j->queue) : cudaSuccess;
}

/* Redirects a weight's gradient to `parts`, and returns the sum that takes those to its real
 * place. */
static partial_sums through_parts(const job *j, const shift_call *c, view *gradient, float *parts) {
    const int64_t tokens = j->size.of[BATCH] * j->size.of[TIME];
    partial_sums f =
        token_partials(&c->sequences, tokens, *gradient, parts, c->slices, c->heads * tokens);
    f.rows = c->heads;
    f.to.strides[3] = f.to.strides[2];
    if (gradient->dtype)
        *gradient = (view){
            .data = (char *)parts, .strides = {f.time, 1, tokens, f.part_pitch}, .dtype = LR_F32};
    return f;
}

cudaError_t enqueue_token_shift_backward(const job *j, const plan *p) {
    shift_call c = describe_call(j);
    CUDA_TRY(enqueue_sequences(j, p, &c.sequences));
    if (c.slices == 1)
        return launch_token_shift(&c, true, j->queue);
    float *parts = job_region(j, p, PARTIALS);
    const partial_sums sums[] = {
        through_parts(j, &c, &c.grads.prev_weight, parts),
        through_parts(j, &c, &c.grads.curr_weight, parts + partial_floats(j)),
    };
    CUDA_TRY(launch_token_shift(&c, true, j->queue));
    return launch_partial_sums(sums, COUNT_OF(sums), j->queue);
}
