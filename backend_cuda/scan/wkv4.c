/* wkv4's host code, which splits time, sizes the workspace and launches the kernels. */
#include "backend_cuda/scan/wkv4.h"

#include "backend_cuda/common/partial_sums.h"
#include "backend_cuda/common/schedule_plan.h"
#include "backend_cuda/scan/passes.h"

enum { BOUNDARY_STATES = SCHEDULE_REGIONS, PARAMETERS };

/* Splitting reads k and v twice, so it pays only if it multiplies the warps by more than
 * MOST_UNSPLIT. */
enum { MOST_UNSPLIT = 3, SHORTEST_SEGMENT = 64 };

static wkv_call size_call(const job *j) {
    wkv_call c = {.act = j->act, .channels = (int32_t)j->size.of[CHANNELS]};
    c.slices = (int32_t)ceil_div(c.channels, RUN_CHANNELS);
    const int warps = WKV_WARPS * device_of(j)->multiprocessors;
    c.split = job_segments(j, (split_rule){warps / c.slices, MOST_UNSPLIT, SHORTEST_SEGMENT, 0});
    return c;
}

lr_status plan_wkv4(const job *j, plan *p) {
    const wkv_call c = size_call(j);
    const int64_t row = c.channels * (int64_t)sizeof(float);
    p->name = c.split.row_parts > 1 ? "runs, split in time" : "runs";
    p->saved_bytes =
        capped_product(j->size.of[BATCH] * j->size.of[TIME] / RUN, WKV_STATE_FLOATS * row);
    plan_bounds(j, p);
    STORE_CHOICE(p, c);
    p->region[BOUNDARY_STATES] = plan_reserve(p, c.split.most_boundaries, WKV_STATE_FLOATS * row);
    p->region[PARAMETERS] = plan_reserve(p, j->backward ? c.split.most_ids : 0, 2 * row);
    return LR_OK;
}

static wkv_call describe_call(const job *j, const plan *p) {
    const lr_wkv4_args *a = &j->args.wkv4;
    wkv_call c;
    LOAD_CHOICE(p, c);
    c.inputs[WKV_K] = make_run_view(&a->k);
    c.inputs[WKV_V] = make_run_view(&a->v);
    c.outputs[0] = make_run_view(&a->out);
    c.log_decay = make_view(&a->log_decay);
    c.bonus = make_view(&a->bonus);
    c.state_in = make_view(&a->state_in);
    c.state_out = make_view(&a->state_out);
    c.boundaries = job_region(j, p, BOUNDARY_STATES);
    c.checkpoints = view_start(&j->saved);
    c.parameters = job_region(j, p, PARAMETERS);
    return c;
}

cudaError_t enqueue_wkv4_forward(const job *j, const plan *p) {
    wkv_call c = describe_call(j, p);
    CUDA_TRY(enqueue_sequences(j, p, &c.sequences));
    return c.sequences.count ? launch_wkv_forward(&c, j->queue) : cudaSuccess;
}

cudaError_t enqueue_wkv4_backward(const job *j, const plan *p) {
    const lr_wkv4_args *g = &j->grads.wkv4;
    const int64_t width = 2 * j->size.of[CHANNELS];
    wkv_call c = describe_call(j, p);
    CUDA_TRY(enqueue_sequences(j, p, &c.sequences));
    if (j->recomputes)
        CUDA_TRY(launch_wkv_forward(&c, j->queue));

    c.inputs[WKV_D_OUT] = make_run_view(&g->out);
    c.outputs[WKV_K] = make_run_view(&g->k);
    c.outputs[WKV_V] = make_run_view(&g->v);
    c.d_state_in = make_view(&g->state_in);
    c.d_state_out = make_view(&g->state_out);
    if (c.split.row_parts > 1) {
        CUDA_TRY(launch_wkv_backward(&c, true, j->queue));
        CUDA_TRY(launch_carry(&c.sequences, &c.split, c.boundaries, width, true, j->queue));
    }
    CUDA_TRY(launch_wkv_backward(&c, false, j->queue));

    const partial_sums sums[] = {
        parameter_partials(&g->log_decay, c.parameters, c.split.ids, width),
        parameter_partials(&g->bonus, c.parameters + c.channels, c.split.ids, width),
    };
    return launch_partial_sums(sums, COUNT_OF(sums), j->queue);
}
