/* The gated norm's host code. */
#include "backend_cuda/ops/rms_norm.h"

#include "backend_cuda/common/partial_sums.h"
#include "backend_cuda/ops/passes.h"

enum { WEIGHT_PARTS };

static int64_t count_runs(const job *j) {
    return ceil_div(j->size.of[BATCH] * j->size.of[TIME], NORM_RUN);
}

/* The weight's partial gradients have one part for each run, and one more for their sum, which a
 * weight that the groups share needs as an intermediate. */
lr_status plan_rms_norm(const job *j, plan *p) {
    p->name = "rows";
    p->region[WEIGHT_PARTS] =
        plan_reserve(p, j->grads.rms_norm.weight.dtype ? count_runs(j) + 1 : 0,
                     j->size.of[GROUPS] * j->size.of[WIDTH] * (int64_t)sizeof(float));
    return LR_OK;
}

static norm_call describe_call(const job *j) {
    const lr_rms_norm_args *a = &j->args.rms_norm;
    const int64_t *size = j->size.of;
    return (norm_call){
        .x = make_view(&a->x),
        .gate = make_view(&a->gate),
        .weight = make_view(&a->weight),
        .out = make_view(&a->out),
        .tokens = size[BATCH] * size[TIME],
        .time = size[TIME],
        .groups = (int32_t)size[GROUPS],
        .width = (int32_t)size[WIDTH],
        .eps = a->eps,
        .gate_first = a->gate_first,
        .gate_sigmoid = a->gate_sigmoid,
    };
}

cudaError_t enqueue_rms_norm_forward(const job *j, const plan *p) {
    (void)p;
    const norm_call c = describe_call(j);
    return launch_rms_norm(&c, j->queue);
}

cudaError_t enqueue_rms_norm_backward(const job *j, const plan *p) {
    const lr_rms_norm_args *g = &j->grads.rms_norm;
    const norm_call c = describe_call(j);
    float *parts = g->weight.dtype ? job_region(j, p, WEIGHT_PARTS) : NULL;
    const norm_gradients grads = {make_view(&g->x), make_view(&g->gate), make_view(&g->out), parts};
    if (c.tokens)
        CUDA_TRY(launch_rms_norm_backward(&c, &grads, j->queue));
    if (!parts)
        return cudaSuccess;

    const bool shared = g->weight.rank == 1;
    float *sums = parts + count_runs(j) * c.groups * c.width;
    const partial_sums over_runs = matrix_partials(
        shared ? (view){(char *)sums, {c.width, 1}, .dtype = LR_F32} : make_view(&g->weight),
        c.groups, c.width, parts, count_runs(j));
    const partial_sums over_groups = parameter_partials(&g->weight, sums, c.groups, c.width);
    CUDA_TRY(launch_partial_sums(&over_runs, 1, j->queue));
    return shared ? launch_partial_sums(&over_groups, 1, j->queue) : cudaSuccess;
}

cudaError_t enqueue_rescale(const job *j, const lr_tensor *norm_input) {
    const lr_mamba2_args *a = &j->args.mamba2;
    const int64_t *size = j->size.of;
    const rescale_call c = {
        .norm_input = make_view(norm_input),
        .squares = make_view(&a->squares),
        .out = make_view(&a->out),
        .bias = norm_input->dtype ? (view){0} : make_view(&a->out_bias),
        .tokens = size[BATCH] * size[TIME],
        .time = size[TIME],
        .inner = (int32_t)size[INNER],
        .model_dim = (int32_t)size[MODEL_DIM],
        .ranks = a->norm_ranks,
        .eps = a->eps,
    };
    return launch_rescale(&c, j->queue);
}
