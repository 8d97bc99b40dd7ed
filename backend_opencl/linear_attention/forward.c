/* The forward pass of linear attention, unless it is keyed. */
#include "backend_opencl/linear_attention/keyed.h"
#include "backend_opencl/linear_attention/passes.h"
#include "backend_opencl/linear_attention/state_pass.h"
#include "backend_opencl/linear_attention/tiles.h"

EMBEDDED linear_attention_chunked_delta_cl[], linear_attention_chunked_ssd_cl[],
    linear_attention_tiles_intra_cl[], linear_attention_tiles_state_cl[];

static const chunked_program delta_program = {
    linear_attention_chunked_delta_cl, "delta_intra", "delta_state_pass", 2, 3, BY_MATRIX};
static const chunked_program ssd_program = {
    linear_attention_chunked_ssd_cl, "ssd_intra", "ssd_state_pass", 1, 2, BY_SCALAR};

static lr_status plan_forward(const job *j, bool on_tiles, plan *p) {
    const recurrence r = describe_recurrence(j);
    /* Intel's GPUs have the registers for only one strip, and share rows between lanes at no cost.
     */
    const int strips = r.delta_rule || device_of(j)->sub_groups ? 1 : 2;
    geometry g;
    TRY(plan_state_pass(j, &r, r.delta_rule ? &delta_program : &ssd_program, strips, on_tiles, p,
                        &g));
    STORE_CHOICE(p, g);
    return LR_OK;
}

lr_status opencl_attention_plan_forward(const job *j, plan *p) {
    static const trial t = {{linear_attention_tiles_intra_cl, linear_attention_tiles_state_cl},
                            shrink_attention,
                            attention_trial_gives,
                            plan_forward,
                            opencl_attention_forward};
    return is_keyed(j) ? opencl_keyed_plan_forward(j, p)
                       : plan_forward(j, attention_takes_tiles(j, &t), p);
}

lr_status opencl_attention_forward(const job *j, const plan *p) {
    const recurrence r = describe_recurrence(j);
    if (r.keyed)
        return opencl_keyed_forward(j, p);
    geometry g;
    LOAD_CHOICE(p, g);
    attention_call call = describe_attention(j, &r, p, &g);
    return run_state_pass(j, &r, &g, &call);
}
