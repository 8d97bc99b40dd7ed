/* The forward pass of gated_delta and ssd. */
#include "backend_opencl/linear_attention/passes.h"
#include "backend_opencl/linear_attention/state_pass.h"

EMBEDDED linear_attention_chunked_delta_cl[], linear_attention_chunked_ssd_cl[];

static const chunked_program delta_program = {
    linear_attention_chunked_delta_cl, "delta_intra", "delta_state_pass", 2, 3, BY_MATRIX};
static const chunked_program ssd_program = {
    linear_attention_chunked_ssd_cl, "ssd_intra", "ssd_state_pass", 1, 2, BY_SCALAR};

lr_status opencl_attention_plan_forward(const job *j, plan *p) {
    const recurrence r = describe_recurrence(j);
    /* Intel's GPUs have the registers for only one strip, and share rows between lanes at no cost.
     */
    const int strips = r.delta_rule || device_of(j)->sub_groups ? 1 : 2;
    geometry g;
    TRY(plan_state_pass(j, &r, r.delta_rule ? &delta_program : &ssd_program, strips, p, &g));
    STORE_CHOICE(p, g);
    return LR_OK;
}

lr_status opencl_attention_forward(const job *j, const plan *p) {
    const recurrence r = describe_recurrence(j);
    geometry g;
    LOAD_CHOICE(p, g);
    attention_call call = describe_attention(j, &r, p, &g);
    return run_state_pass(j, &r.args, &g, &call);
}
