/* The Mamba-2 scan on OpenCL. */
#include "backend_opencl/runtime.h"

static head_op describe_op(const job *j) {
    const lr_ssd_args *a = &j->args.ssd;
    /* Intel's GPUs have the registers for one, and share rows between lanes at no cost. */
    const bool one_strip = ((const opencl_device *)j->device)->sub_groups;
    return (head_op){
        .q = &a->C,
        .k = &a->B,
        .v = &a->x,
        .out = &a->out,
        .state_in = &a->state_in,
        .state_out = &a->state_out,
        .algorithm = a->algorithm,
        .keys_last = true,
        .strips = one_strip ? 1 : 2,
        .record_matrices = 1,
        .record_vectors = 2,
        .source = opencl_ssd_cl,
        .recurrent_source = opencl_ssd_recurrent_cl,
        .chunked_source = opencl_ssd_chunked_cl,
        .recurrent = "ssd_recurrent",
        .prepare = "ssd_prepare",
        .walk = "ssd_walk",
        .transfer = BY_NUMBER,
    };
}

lr_status opencl_ssd_plan(const job *j, plan *p) {
    const head_op op = describe_op(j);
    return j->backward ? opencl_recurrence_plan(j, p) : plan_heads(j, &op, p);
}

lr_status opencl_ssd_forward(const job *j, const plan *p) {
    const lr_ssd_args *a = &j->args.ssd;
    const head_op op = describe_op(j);
    ssd_call call = {
        .dt = make_layout(&a->dt),
        .A = make_layout(&a->A),
        .D = make_layout(&a->D),
        .z = make_layout(&a->z),
        .dt_bias = make_layout(&a->dt_bias),
        .dt_min = a->dt_min,
        .dt_max = a->dt_max,
        .softplus = a->dt_softplus,
    };
    void *const buffers[] = {a->dt.data, a->A.data, a->D.data, a->z.data, a->dt_bias.data};
    return run_heads(j, &op, p, &call.walk,
                     (arguments){&call, sizeof call, buffers, COUNT_OF(buffers), 0});
}

lr_status opencl_ssd_backward(const job *j, const plan *p) {
    return opencl_recurrence_backward(j, p);
}
