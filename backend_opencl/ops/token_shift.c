/* The token shift's host code. */
#include "backend_opencl/common/sequences.h"
#include "backend_opencl/ops/calls.h"
#include "backend_opencl/ops/passes.h"

EMBEDDED ops_token_shift_cl[];

enum { GROUP_ITEMS = SHIFT_TOKENS * LANES };

lr_status opencl_token_shift_plan(const job *j, plan *p) {
    p->name = "runs";
    plan_sequences(j, 0, p);
    return opencl_fits(device_of(j), GROUP_ITEMS,
                       (int64_t)sizeof(float) * 2 * SHIFT_HEADS * (GROUP_ITEMS + 1));
}

static lr_status run_pass(const job *j, const plan *p, const lr_token_shift_args *outputs,
                          const char *name) {
    const lr_token_shift_args *a = &j->args.token_shift;
    const lr_token_shift_args *g = &j->grads.token_shift;
    const int32_t out = outputs->out.dtype == LR_F32 ? LR_F32 : j->act;
    const bool vec4s =
        has_vec4s(&a->x, j->act) && has_vec4s(&g->x, j->act) && has_vec4s(&outputs->out, out);
    recipe r = {.sources = ops_token_shift_cl};
    append_text(r.options, sizeof r.options, "-DACT=%d -DOUT=%d", vec4s ? j->act : 0,
                vec4s ? out : 0);
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &r, name, &function));

    const shift_call call = {
        .x = make_layout(&a->x),
        .prev_weight = make_layout(&a->prev_weight),
        .curr_weight = make_layout(&a->curr_weight),
        .state_in = make_layout(&a->state_in),
        .out = make_layout(&outputs->out),
        .state_out = make_layout(&outputs->state_out),
        .d_x = make_layout(&g->x),
        .d_prev_weight = make_layout(&g->prev_weight),
        .d_curr_weight = make_layout(&g->curr_weight),
        .d_state_in = make_layout(&g->state_in),
        .segments = make_segments(j, p, job_runs(j, SHIFT_TOKENS)),
        .heads = (int32_t)j->size.of[HEADS],
        .head_dim = (int32_t)j->size.of[HEAD_DIM],
    };
    void *const buffers[] = {a->x.data,        a->prev_weight.data, a->curr_weight.data,
                             a->state_in.data, outputs->out.data,   outputs->state_out.data,
                             g->x.data,        g->prev_weight.data, g->curr_weight.data,
                             g->state_in.data, SLOT_BUFFERS(j),     j->workspace.data};
    const arguments list = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    TRY(run_schedule(j, &call.segments.sequences));
    return opencl_launch(j->queue, function, &list,
                         call.segments.ids * ceil_div(call.heads, SHIFT_HEADS), GROUP_ITEMS);
}

lr_status opencl_token_shift_forward(const job *j, const plan *p) {
    return run_pass(j, p, &j->args.token_shift, "shift_forward");
}

lr_status opencl_token_shift_backward(const job *j, const plan *p) {
    return run_pass(j, p, &j->grads.token_shift, "shift_backward");
}
