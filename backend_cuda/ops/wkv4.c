/* wkv4 on CUDA: splits time, sizes the workspace and launches. */
#include "backend_cuda/ops/wkv4.h"

#include "backend_cuda/runtime.h"

enum { SEAMS = SCHEDULE_REGIONS, PARAMETERS };

/* Splitting reads k and v twice, so it has to multiply the warps by more than MOST_UNSPLIT. */
enum { MOST_UNSPLIT = 3, SHORTEST_SEGMENT = 64 };

static wkv_call size_call(const job *j) {
    wkv_call c = {.act = j->act, .channels = (int32_t)j->size.of[CHANNELS]};
    c.slices = (int32_t)divide_up(c.channels, STRIP_CHANNELS);
    const int warps = WKV_WARPS * ((const cuda_device *)j->device)->multiprocessors;
    c.split = job_segments(j, (split_rule){warps / c.slices, MOST_UNSPLIT, SHORTEST_SEGMENT, 0});
    return c;
}

lr_status cuda_wkv4_plan(const job *j, plan *p) {
    const wkv_call c = size_call(j);
    const int64_t row = c.channels * (int64_t)sizeof(float);
    p->name = c.split.row_parts > 1 ? "runs, split in time" : "runs";
    p->saved_bytes =
        capped_product(j->size.of[BATCH] * j->size.of[TIME] / RUN, WKV_STATE_FLOATS * row);
    plan_bounds(j, p);
    p->region[SEAMS] = plan_reserve(p, c.split.most_seams, WKV_STATE_FLOATS * row);
    p->region[PARAMETERS] = plan_reserve(p, j->backward ? c.split.most_ids : 0, 2 * row);
    return LR_OK;
}

static wkv_call describe_call(const job *j, const plan *p) {
    const lr_wkv4_args *a = &j->args.wkv4;
    wkv_call c = size_call(j);
    c.inputs[WKV_K] = make_strip(&a->k);
    c.inputs[WKV_V] = make_strip(&a->v);
    c.outputs[0] = make_strip(&a->out);
    c.log_decay = make_view(&a->log_decay);
    c.bonus = make_view(&a->bonus);
    c.state_in = make_view(&a->state_in);
    c.state_out = make_view(&a->state_out);
    c.seams = job_region(j, p, SEAMS);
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

    c.inputs[WKV_D_OUT] = make_strip(&g->out);
    c.outputs[WKV_K] = make_strip(&g->k);
    c.outputs[WKV_V] = make_strip(&g->v);
    c.d_state_in = make_view(&g->state_in);
    c.d_state_out = make_view(&g->state_out);
    if (c.split.row_parts > 1) {
        CUDA_TRY(launch_wkv_backward(&c, true, j->queue));
        CUDA_TRY(launch_chain(&c.sequences, &c.split, c.seams, width, true, j->queue));
    }
    CUDA_TRY(launch_wkv_backward(&c, false, j->queue));

    const fold log_decay = parameter_fold(&g->log_decay, c.parameters, c.split.ids, width);
    const fold bonus = parameter_fold(&g->bonus, c.parameters + c.channels, c.split.ids, width);
    CUDA_TRY(launch_fold(&log_decay, j->queue));
    return launch_fold(&bonus, j->queue);
}
