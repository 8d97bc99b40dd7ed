/* The causal convolution on OpenCL: chooses the kernels and the length of their runs. */
#include "backend_opencl/runtime.h"

enum {
    TOKENS_A_TAP = 16,     /* a run by channel is this much longer than what it reads twice */
    RUN_BY_TIME = 2048,    /* tokens */
    SHORTEST_BY_TIME = 16, /* a shorter sequence would leave most items idle */
    MOST_QUAD_TAPS = 4,    /* four channels of a wider filter would not fit an item's registers */
};

static bool runs_by_time(const job *j) {
    const int64_t *strides = j->args.causal_conv.x.strides;
    return strides[1] == 1 && strides[2] != 1 && j->size.of[TIME] >= SHORTEST_BY_TIME &&
           !is_decode_step(j);
}

/* A decode step moves mostly states and filters, whose channels make no quads. */
static int item_channels(const job *j) {
    const lr_causal_conv_args *a = &j->args.causal_conv;
    const bool quads = has_quads(&a->x, j->act) && has_quads(&a->out, a->out.dtype);
    return quads && j->size.of[TAPS] <= MOST_QUAD_TAPS && !is_decode_step(j) ? 4 : 1;
}

lr_status opencl_causal_conv_plan(const job *j, plan *p) {
    p->name = runs_by_time(j) ? "by time" : "by channel";
    plan_sequences(j, 0, p);
    return opencl_fits((const opencl_device *)j->device, PLAIN_ITEMS, 0);
}

static lr_status find_kernel(const job *j, const char *name, cl_kernel *function) {
    recipe r = {.sources = {opencl_sequences_cl, opencl_segments_cl, opencl_quads_cl,
                            opencl_causal_conv_cl}};
    append_text(r.options, sizeof r.options, "-DACT=%d -DOUT=%d -DTAPS=%d -DSIDE=%d", j->act,
                j->args.causal_conv.out.dtype, (int)j->size.of[TAPS], item_channels(j));
    return opencl_kernel((opencl_device *)j->device, &r, name, function);
}

lr_status opencl_causal_conv_forward(const job *j, const plan *p) {
    const lr_causal_conv_args *a = &j->args.causal_conv;
    cl_kernel by_time = NULL;
    cl_kernel by_channel = NULL;
    if (runs_by_time(j))
        TRY(find_kernel(j, "conv_by_time", &by_time));
    if (!by_time || a->seq_offsets.dtype)
        TRY(find_kernel(j, "conv_by_channel", &by_channel));

    conv_call call = {
        .x = make_layout(&a->x),
        .weight = make_layout(&a->weight),
        .bias = make_layout(&a->bias),
        .out = make_layout(&a->out),
        .state_in = make_layout(&a->state_in),
        .state_out = make_layout(&a->state_out),
        .segments = make_segments(j, p, job_runs(j, RUN_BY_TIME)),
        .shortest_by_time = by_time ? SHORTEST_BY_TIME : INT64_MAX,
        .channels = (int32_t)j->size.of[CHANNELS],
        .silu = a->silu,
    };
    void *const buffers[] = {a->x.data,        a->weight.data,    a->bias.data,
                             a->out.data,      a->state_in.data,  a->state_out.data,
                             a->slots_in.data, a->slots_out.data, j->workspace.data};
    const arguments list = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    TRY(run_schedule(j, &call.segments.sequences));
    if (by_time)
        TRY(opencl_launch(j->queue, by_time, &list,
                          call.segments.ids * divide_up(call.channels, CONV_ITEMS / LANES),
                          CONV_ITEMS));
    if (!by_channel)
        return LR_OK;

    /* Sequences that are not cut need no search for their runs. */
    const bool short_ones = by_time || is_decode_step(j);
    const int64_t run = TOKENS_A_TAP * greatest(j->size.of[TAPS], MOST_QUAD_TAPS);
    call.segments = make_segments(j, p, job_runs(j, short_ones ? MAX_BYTES : run));
    const int64_t slabs = divide_up(call.channels / item_channels(j), CONV_ITEMS);
    return opencl_launch(j->queue, by_channel, &list, call.segments.ids * slabs, CONV_ITEMS);
}
