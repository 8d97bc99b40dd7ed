#include "core/history.h"

enum { LOOKBACKS, CONVOLUTION_WORKSPACE };

static const kernel *conv_kernel(const lr_context *context) {
    return &context->backend->kernels(context->device)[OP_causal_conv];
}

bool needs_history(const lr_context *context, const job *j) {
    const sequence_fields *s = &j->sequences;
    return j->op->id == OP_causal_conv && conv_kernel(context)->store_history &&
           (s->snapshot_slots->dtype || s->history_start->dtype || s->history_extra->dtype);
}

static lr_tensor lookbacks_of(const lr_context *context, const job *j, const plan *p) {
    const int64_t shape[] = {j->size.of[SEQUENCES], j->size.of[CHANNELS], j->size.of[TAPS] - 1};
    lr_tensor lookbacks = view_dense(context->backend->memory, LR_F32, 3, shape);
    lookbacks.strides[1] = 1;
    lookbacks.strides[2] = shape[1];
    return in_workspace(j, p->region[LOOKBACKS], lookbacks);
}

static lr_status plan_convolution(lr_context *context, const request *whole, request *r) {
    const job *j = &whole->job;
    const lr_causal_conv_args *a = &j->args.causal_conv;
    const lr_causal_conv_args args = {
        .size = sizeof args,
        .x = a->x,
        .weight = a->weight,
        .bias = a->bias,
        .out = a->out,
        .state_in = lookbacks_of(context, j, &whole->plan),
        .seq_offsets = a->seq_offsets,
        .silu = a->silu,
    };
    *r = (request){.job = {.op = j->op, .queue = j->queue, .workspace = j->workspace}};
    r->job.workspace.offset += (uint64_t)whole->plan.region[CONVOLUTION_WORKSPACE];
    TRY(validate_request(context, &args, NULL, true, r));
    return plan_request(context, r);
}

lr_status plan_history(lr_context *context, request *r) {
    plan *p = &r->plan;
    const lr_tensor lookbacks = lookbacks_of(context, &r->job, p);
    request convolution;
    p->name = "with its history";
    p->region[LOOKBACKS] = plan_reserve(p, 1, view_bytes(&lookbacks));
    TRY(plan_convolution(context, r, &convolution));
    p->region[CONVOLUTION_WORKSPACE] = plan_reserve(p, 1, convolution.plan.workspace_bytes);
    return LR_OK;
}

lr_status run_history(lr_context *context, request *r) {
    const lr_tensor lookbacks = lookbacks_of(context, &r->job, &r->plan);
    request convolution;
    if (!has_work(&r->job))
        return LR_OK;
    log_request(context, r);
    TRY(plan_convolution(context, r, &convolution));
    if (r->job.size.of[SEQUENCES])
        TRY(conv_kernel(context)->store_history(&r->job, &lookbacks));
    return run_request(context, &convolution);
}
