/* The gated delta rule on OpenCL. */
#include "backend_opencl/runtime.h"

static head_op describe_op(const job *j) {
    const lr_gated_delta_args *a = &j->args.gated_delta;
    return (head_op){
        .q = &a->q,
        .k = &a->k,
        .v = &a->v,
        .out = &a->out,
        .state_in = &a->state_in,
        .state_out = &a->state_out,
        .algorithm = a->algorithm,
        .strips = 1,
        .record_matrices = 2,
        .record_vectors = 3,
        .source = opencl_gated_delta_cl,
        .recurrent_source = opencl_gated_delta_recurrent_cl,
        .chunked_source = opencl_gated_delta_chunked_cl,
        .recurrent = "delta_recurrent",
        .prepare = "delta_prepare",
        .walk = "delta_walk",
        .transfer = BY_MATRIX,
    };
}

lr_status opencl_gated_delta_plan(const job *j, plan *p) {
    const head_op op = describe_op(j);
    return j->backward ? opencl_recurrence_plan(j, p) : plan_heads(j, &op, p);
}

lr_status opencl_gated_delta_forward(const job *j, const plan *p) {
    const lr_gated_delta_args *a = &j->args.gated_delta;
    const head_op op = describe_op(j);
    delta_call call = {
        .log_decay = make_layout(&a->log_decay),
        .beta = make_layout(&a->beta),
        .scale = a->scale,
        .l2norm = a->qk_l2norm,
    };
    void *const buffers[] = {a->log_decay.data, a->beta.data};
    return run_heads(j, &op, p, &call.walk,
                     (arguments){&call, sizeof call, buffers, COUNT_OF(buffers), 0});
}

lr_status opencl_gated_delta_backward(const job *j, const plan *p) {
    return opencl_recurrence_backward(j, p);
}
