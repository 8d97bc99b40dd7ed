/* wkv4's host code, which splits time, sizes the workspace and launches the kernels. */
#include "backend_opencl/common/partial_sums.h"
#include "backend_opencl/scan/passes.h"
#include "backend_opencl/scan/scan.h"

EMBEDDED scan_wkv4_cl[];

enum { BOUNDARY_STATES = SEQUENCE_REGIONS, PARAMETERS };

enum { LOCAL_BYTES = 8 << 10 };

static int64_t slices_of(const job *j) {
    return ceil_div(j->size.of[CHANNELS], RUN_CHANNELS);
}

lr_status opencl_wkv4_plan(const job *j, plan *p) {
    const segmentation split = split_time(j, slices_of(j));
    const int64_t row = j->size.of[CHANNELS] * (int64_t)sizeof(float);
    p->name = split.row_parts > 1 ? "runs, split in time" : "runs";
    p->saved_bytes = capped_product(j->size.of[BATCH] * j->size.of[TIME] / run_tokens(j),
                                    WKV_STATE_FLOATS * row);
    STORE_CHOICE(p, split);
    plan_sequences(j, 0, p);
    p->region[BOUNDARY_STATES] = plan_reserve(p, split.most_boundaries, WKV_STATE_FLOATS * row);
    p->region[PARAMETERS] = plan_reserve(p, j->backward ? split.most_ids : 0, 2 * row);
    return opencl_fits(device_of(j), PLAIN_ITEMS, LOCAL_BYTES);
}

static wkv_call describe_call(const job *j, const plan *p) {
    const lr_wkv4_args *a = &j->args.wkv4;
    segmentation split;
    LOAD_CHOICE(p, split);
    return (wkv_call){
        .k = make_layout(&a->k),
        .v = make_layout(&a->v),
        .log_decay = make_layout(&a->log_decay),
        .bonus = make_layout(&a->bonus),
        .state_in = make_layout(&a->state_in),
        .d_k = make_layout(&j->grads.wkv4.k),
        .d_v = make_layout(&j->grads.wkv4.v),
        .d_state_in = make_layout(&j->grads.wkv4.state_in),
        .segments = make_segments(j, p, split),
        .boundaries = region_floats(j, p, BOUNDARY_STATES),
        .parameters = region_floats(j, p, PARAMETERS),
        .checkpoints = j->saved.dtype ? (int64_t)(j->saved.offset / sizeof(float)) : -1,
        .channels = (int32_t)j->size.of[CHANNELS],
        .slices = (int32_t)slices_of(j),
        .in_place = views_equal(&a->state_in, &a->state_out),
    };
}

/* A call that splits no sequence has only the second pass. In the forward pass, that merges the
 * summaries itself. */
static lr_status run_passes(const job *j, wkv_call call, bool backward) {
    const lr_wkv4_args *a = &j->args.wkv4;
    const lr_wkv4_args *g = &j->grads.wkv4;
    const lr_wkv4_args *outputs = backward ? g : a;
    call.out = make_layout(&outputs->out);
    call.state_out = make_layout(&outputs->state_out);
    void *const buffers[] = {
        a->k.data,        a->v.data,         a->log_decay.data,       a->bonus.data,
        a->state_in.data, outputs->out.data, outputs->state_out.data, g->k.data,
        g->v.data,        g->state_in.data,  SLOT_BUFFERS(j),         j->workspace.data,
        j->saved.data};
    const arguments list = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    cl_kernel function;
    TRY(scan_kernel(j, scan_wkv4_cl, backward ? "wkv_backward" : "wkv_forward", &function));
    if (call.segments.row_parts > 1) {
        TRY(launch_segments(j, &call.segments, function, list, call.slices, WKV_STATE_FLOATS));
        if (backward)
            TRY(propagate_carries(j, &call.segments, call.boundaries, 2 * j->size.of[CHANNELS],
                                  true));
    }
    call.second_pass = true;
    return launch_segments(j, &call.segments, function, list, call.slices, WKV_STATE_FLOATS);
}

lr_status opencl_wkv4_forward(const job *j, const plan *p) {
    const wkv_call call = describe_call(j, p);
    TRY(run_schedule(j, &call.segments.sequences));
    return run_passes(j, call, false);
}

lr_status opencl_wkv4_backward(const job *j, const plan *p) {
    const wkv_call call = describe_call(j, p);
    const int64_t channels = call.channels;
    TRY(run_schedule(j, &call.segments.sequences));
    if (j->recomputes)
        TRY(run_passes(j, call, false));
    TRY(run_passes(j, call, true));
    TRY(sum_parameter_parts(j, &j->grads.wkv4.log_decay, call.parameters, call.segments.ids,
                            2 * channels));
    return sum_parameter_parts(j, &j->grads.wkv4.bonus, call.parameters + channels,
                               call.segments.ids, 2 * channels);
}
