/* The token shift on CUDA. */
#include "backend_cuda/ops/token_shift.h"

#include "backend_cuda/runtime.h"

enum { PARTIALS = SCHEDULE_REGIONS };

enum { WARP_LANES = 32, LANE_ELEMENTS = 4 };

static int64_t pieces_of_head(const job *j) {
    return divide_up(j->size.of[HEAD_DIM], (int64_t)WARP_LANES * LANE_ELEMENTS);
}

/* Of the partial gradients of one weight, [pieces][heads][tokens]. */
static int64_t partial_floats(const job *j) {
    const int64_t weights = j->size.of[BATCH] * j->size.of[TIME] * j->size.of[HEADS];
    return j->backward && pieces_of_head(j) > 1 ? pieces_of_head(j) * weights : 0;
}

lr_status cuda_token_shift_plan(const job *j, plan *p) {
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
        .pieces = (int32_t)pieces_of_head(j),
    };
    c.team = (int32_t)least(double_up(divide_up(c.head_dim, LANE_ELEMENTS), 1), WARP_LANES);
    c.warps = divide_up(c.heads, WARP_LANES / c.team) * c.pieces;
    return c;
}

cudaError_t enqueue_token_shift_forward(const job *j, const plan *p) {
    shift_call c = describe_call(j);
    CUDA_TRY(enqueue_sequences(j, p, &c.sequences));
    return c.sequences.count ? launch_token_shift(&c, false, j->queue) : cudaSuccess;
}

/* Points a weight's gradient at `parts`, and returns the fold that takes those to where it was. */
static fold through_parts(const job *j, const shift_call *c, view *gradient, float *parts) {
    const int64_t tokens = j->size.of[BATCH] * j->size.of[TIME];
    fold f = token_fold(&c->sequences, tokens, *gradient, parts, c->pieces, c->heads * tokens);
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
    if (c.pieces == 1)
        return launch_token_shift(&c, true, j->queue);
    float *parts = job_region(j, p, PARTIALS);
    const fold prev = through_parts(j, &c, &c.grads.prev_weight, parts);
    const fold curr = through_parts(j, &c, &c.grads.curr_weight, parts + partial_floats(j));
    CUDA_TRY(launch_token_shift(&c, true, j->queue));
    CUDA_TRY(launch_fold(&prev, j->queue));
    return launch_fold(&curr, j->queue);
}
