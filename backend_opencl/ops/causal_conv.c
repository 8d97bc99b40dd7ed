/* The causal convolution on OpenCL: chooses the kernels and the length of their runs. */
#include "backend_opencl/runtime.h"
#include "core/convolution.h"

enum { FILTER_PARTS = SEQUENCE_REGIONS };

enum {
    TOKENS_A_TAP = 16,  /* a run by channel is this much longer than what it reads twice */
    BACKWARD_RUN = 128, /* by channel: its partial gradients add 5% to the traffic */
    MOST_QUAD_TAPS = 4, /* four channels of a wider filter would not fit an item's registers */
};

/* Backward's out and state_out are their gradients. */
static const lr_causal_conv_args *outputs_of(const job *j) {
    return j->backward ? &j->grads.causal_conv : &j->args.causal_conv;
}

/* A decode step moves mostly states and filters, whose channels make no quads. Intel's GPUs have
 * the registers for only the usual filter's, going forwards. */
static int item_channels(const job *j) {
    const lr_tensor *out = &outputs_of(j)->out;
    const bool usual = j->size.of[TAPS] <= MOST_QUAD_TAPS;
    const bool quads = has_quads(&j->args.causal_conv.x, j->act) && out->dtype &&
                       has_quads(out, out->dtype) && has_quads(&j->grads.causal_conv.x, j->act);
    if (!usual || !quads || is_decode_step(j) || runs_by_time(j))
        return 1;
    return j->backward && ((const opencl_device *)j->device)->sub_groups ? 1 : 4;
}

lr_status opencl_causal_conv_plan(const job *j, plan *p) {
    const int64_t runs =
        j->size.of[BATCH] * j->size.of[TIME] / BACKWARD_RUN + j->size.of[SEQUENCES];
    p->name = runs_by_time(j) ? "by time" : "by channel";
    plan_sequences(j, 0, p);
    p->region[FILTER_PARTS] =
        plan_reserve(p, wants_filter(j) ? runs : 0, filter_floats(j) * (int64_t)sizeof(float));
    return opencl_fits((const opencl_device *)j->device, PLAIN_ITEMS,
                       j->backward ? (int64_t)sizeof(float) * 4 * CONV_RUN_BY_TIME : 0);
}

static lr_status find_kernel(const job *j, const char *name, cl_kernel *function) {
    recipe r = {
        .sources = {opencl_sequences_cl, opencl_segments_cl, opencl_quads_cl, opencl_causal_conv_cl,
                    j->backward ? opencl_causal_conv_backward_cl : opencl_causal_conv_forward_cl}};
    append_text(r.options, sizeof r.options, "-DACT=%d -DOUT=%d -DTAPS=%d -DSIDE=%d", j->act,
                outputs_of(j)->out.dtype, (int)j->size.of[TAPS], item_channels(j));
    return opencl_kernel((opencl_device *)j->device, &r, name, function);
}

static conv_call describe_call(const job *j, const plan *p, int64_t run) {
    const lr_causal_conv_args *a = &j->args.causal_conv;
    return (conv_call){
        .x = make_layout(&a->x),
        .weight = make_layout(&a->weight),
        .bias = make_layout(&a->bias),
        .out = make_layout(&outputs_of(j)->out),
        .state_in = make_layout(&a->state_in),
        .state_out = make_layout(&outputs_of(j)->state_out),
        .segments = make_segments(j, p, job_runs(j, run)),
        .channels = (int32_t)j->size.of[CHANNELS],
        .silu = a->silu,
    };
}

lr_status opencl_causal_conv_forward(const job *j, const plan *p) {
    const lr_causal_conv_args *a = &j->args.causal_conv;
    cl_kernel by_time = NULL;
    cl_kernel by_channel = NULL;
    if (runs_by_time(j))
        TRY(find_kernel(j, "conv_by_time", &by_time));
    if (!by_time || a->seq_offsets.dtype)
        TRY(find_kernel(j, "conv_by_channel", &by_channel));

    conv_call call = describe_call(j, p, CONV_RUN_BY_TIME);
    call.shortest_by_time = by_time ? SHORTEST_BY_TIME : INT64_MAX;
    void *const buffers[] = {a->x.data,       a->weight.data,   a->bias.data,
                             a->out.data,     a->state_in.data, a->state_out.data,
                             SLOT_BUFFERS(j), j->workspace.data};
    const arguments list = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    TRY(run_schedule(j, &call.segments.sequences));
    if (by_time)
        TRY(opencl_launch(j->queue, by_time, &list,
                          call.segments.ids * ceil_div(call.channels, CONV_ITEMS / LANES),
                          CONV_ITEMS));
    if (!by_channel)
        return LR_OK;

    /* Sequences that are not cut need no search for their runs. */
    const bool short_ones = by_time || is_decode_step(j);
    const int64_t run = TOKENS_A_TAP * max64(j->size.of[TAPS], MOST_QUAD_TAPS);
    call.segments = make_segments(j, p, job_runs(j, short_ones ? MAX_BYTES : run));
    const int64_t slabs = ceil_div(call.channels / item_channels(j), CONV_ITEMS);
    return opencl_launch(j->queue, by_channel, &list, call.segments.ids * slabs, CONV_ITEMS);
}

lr_status opencl_causal_conv_backward(const job *j, const plan *p) {
    const lr_causal_conv_args *a = &j->args.causal_conv;
    const lr_causal_conv_args *g = &j->grads.causal_conv;
    const bool by_time = runs_by_time(j);
    cl_kernel function;
    TRY(find_kernel(j, by_time ? "conv_backward_by_time" : "conv_backward_by_channel", &function));
    const conv_backward_call call = {describe_call(j, p, by_time ? CONV_RUN_BY_TIME : BACKWARD_RUN),
                                     make_layout(&g->x), make_layout(&g->state_in),
                                     wants_filter(j) ? region_floats(j, p, FILTER_PARTS) : -1};
    void *const buffers[] = {a->x.data,        a->weight.data,   a->bias.data,
                             a->state_in.data, g->out.data,      g->state_out.data,
                             g->x.data,        g->state_in.data, j->workspace.data};
    const arguments list = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    const int64_t channels = call.conv.channels;
    const int64_t ids = call.conv.segments.ids;
    TRY(run_schedule(j, &call.conv.segments.sequences));
    TRY(opencl_launch(j->queue, function, &list,
                      ids *
                          (by_time ? channels : ceil_div(channels / item_channels(j), CONV_ITEMS)),
                      CONV_ITEMS));
    TRY(fold_parameter_parts(j, &g->weight, call.filter_parts, ids, filter_floats(j)));
    return fold_parameter_parts(j, &g->bias, call.filter_parts + j->size.of[TAPS] * channels, ids,
                                filter_floats(j));
}
