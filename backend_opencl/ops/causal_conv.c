/* The causal convolution's host code, which chooses the kernels and the length of their runs. */
#include "backend_opencl/common/partial_sums.h"
#include "backend_opencl/common/sequences.h"
#include "backend_opencl/common/tables.h"
#include "backend_opencl/ops/calls.h"
#include "backend_opencl/ops/passes.h"
#include "core/families/convolution.h"

EMBEDDED ops_causal_conv_forward_cl[], ops_causal_conv_backward_cl[], ops_causal_conv_history_cl[];

enum { FILTER_PARTS = SEQUENCE_REGIONS };

enum {
    /* A forward run by channel is this many times as long as the inputs that it reads twice. */
    TOKENS_A_TAP = 16,
    /* Tokens in a backward run by channel. Its partial gradients then add 5% to the traffic. */
    BACKWARD_RUN = 128,
    /* Programs are built for this width, which models use, and for MAX_TAPS. Four channels of the
     * wider filter would not fit an item's registers. */
    USUAL_TAPS = 4,
};

/* In the backward pass, the kernels' out and state_out are their gradients. */
static const lr_causal_conv_args *outputs_of(const job *j) {
    return j->backward ? &j->grads.causal_conv : &j->args.causal_conv;
}

/* Returns the channels of an item. A decode step moves mostly states and filters, whose channels
 * form no vec4s. Intel's GPUs have the registers for four channels only in the forward pass. */
static int item_channels(const job *j) {
    const lr_tensor *out = &outputs_of(j)->out;
    const bool usual = j->size.of[TAPS] <= USUAL_TAPS;
    const bool vec4s = has_vec4s(&j->args.causal_conv.x, j->act) && out->dtype &&
                       has_vec4s(out, out->dtype) && has_vec4s(&j->grads.causal_conv.x, j->act);
    if (!usual || !vec4s || is_decode_step(j) || runs_by_time(j))
        return 1;
    return j->backward && device_of(j)->sub_groups ? 1 : 4;
}

static int padded_taps(const job *j) {
    return j->size.of[TAPS] <= USUAL_TAPS ? USUAL_TAPS : MAX_TAPS;
}

typedef struct {
    segmentation by_time; /* no ids if that kernel does not run */
    segmentation by_channel;
} conv_choice;

/* Sequences that are not cut need no search for their runs, so short ones are left whole. */
static conv_choice choose_runs(const job *j) {
    const bool by_time = runs_by_time(j);
    const int64_t run = j->backward                    ? BACKWARD_RUN
                        : by_time || is_decode_step(j) ? MAX_BYTES
                                                       : (int64_t)TOKENS_A_TAP * padded_taps(j);
    return (conv_choice){by_time ? job_runs(j, CONV_RUN_BY_TIME) : (segmentation){0},
                         job_runs(j, run)};
}

lr_status opencl_causal_conv_plan(const job *j, plan *p) {
    const conv_choice choice = choose_runs(j);
    STORE_CHOICE(p, choice);
    const int64_t runs =
        j->size.of[BATCH] * j->size.of[TIME] / BACKWARD_RUN + j->size.of[SEQUENCES];
    p->name = choice.by_time.ids ? "by time" : "by channel";
    plan_sequences(j, 0, p);
    p->region[FILTER_PARTS] =
        plan_reserve(p, wants_filter(j) ? runs : 0, filter_floats(j) * (int64_t)sizeof(float));
    return opencl_fits(device_of(j), PLAIN_ITEMS,
                       j->backward ? (int64_t)sizeof(float) * 4 * CONV_RUN_BY_TIME : 0);
}

static lr_status find_kernel(const job *j, const char *name, cl_kernel *function) {
    recipe r = {.sources = j->backward ? ops_causal_conv_backward_cl : ops_causal_conv_forward_cl};
    append_text(r.options, sizeof r.options, "-DACT=%d -DOUT=%d -DTAPS=%d -DPADDED=%d -DSIDE=%d",
                j->act, outputs_of(j)->out.dtype, padded_taps(j), j->size.of[TAPS] != USUAL_TAPS,
                item_channels(j));
    return opencl_kernel(device_of(j), &r, name, function);
}

static conv_call describe_call(const job *j, const plan *p, segmentation runs) {
    const lr_causal_conv_args *a = &j->args.causal_conv;
    return (conv_call){
        .x = make_layout(&a->x),
        .weight = make_layout(&a->weight),
        .bias = make_layout(&a->bias),
        .out = make_layout(&outputs_of(j)->out),
        .state_in = make_layout(&a->state_in),
        .state_out = make_layout(&outputs_of(j)->state_out),
        .segments = make_segments(j, p, runs),
        .channels = (int32_t)j->size.of[CHANNELS],
        .width = (int32_t)j->size.of[TAPS],
        .silu = a->silu,
    };
}

lr_status opencl_causal_conv_forward(const job *j, const plan *p) {
    const lr_causal_conv_args *a = &j->args.causal_conv;
    conv_choice choice;
    LOAD_CHOICE(p, choice);
    cl_kernel by_time = NULL;
    cl_kernel by_channel = NULL;
    if (choice.by_time.ids)
        TRY(find_kernel(j, "conv_by_time", &by_time));
    if (!by_time || a->seq_offsets.dtype)
        TRY(find_kernel(j, "conv_by_channel", &by_channel));

    conv_call call = describe_call(j, p, choice.by_time);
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

    call.segments = make_segments(j, p, choice.by_channel);
    const int64_t slabs = ceil_div(call.channels / item_channels(j), CONV_ITEMS);
    return opencl_launch(j->queue, by_channel, &list, call.segments.ids * slabs, CONV_ITEMS);
}

lr_status opencl_causal_conv_backward(const job *j, const plan *p) {
    const lr_causal_conv_args *a = &j->args.causal_conv;
    const lr_causal_conv_args *g = &j->grads.causal_conv;
    conv_choice choice;
    LOAD_CHOICE(p, choice);
    const bool by_time = choice.by_time.ids;
    cl_kernel function;
    TRY(find_kernel(j, by_time ? "conv_backward_by_time" : "conv_backward_by_channel", &function));
    const conv_backward_call call = {
        describe_call(j, p, by_time ? choice.by_time : choice.by_channel), make_layout(&g->x),
        make_layout(&g->state_in), wants_filter(j) ? region_floats(j, p, FILTER_PARTS) : -1};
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
    TRY(sum_parameter_parts(j, &g->weight, call.filter_parts, ids, filter_floats(j)));
    return sum_parameter_parts(j, &g->bias, call.filter_parts + j->size.of[TAPS] * channels, ids,
                               filter_floats(j));
}

lr_status opencl_causal_conv_history(const job *j, const lr_tensor *lookbacks) {
    const lr_causal_conv_args *a = &j->args.causal_conv;
    const recipe r = {.sources = ops_causal_conv_history_cl};
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &r, "conv_history", &function));
    const history_call call = {
        .tables = make_tables_layout(j),
        .x = make_layout(&a->x),
        .state_in = make_layout(&a->state_in),
        .state_out = make_layout(&a->state_out),
        .lookbacks = make_layout(lookbacks),
        .channels = j->size.of[CHANNELS],
        .slabs = ceil_div(j->size.of[CHANNELS], PLAIN_ITEMS),
    };
    void *const buffers[] = {TABLE_BUFFERS(j), a->x.data, a->state_in.data, a->state_out.data,
                             lookbacks->data};
    const arguments list = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    return opencl_launch(j->queue, function, &list, j->size.of[SEQUENCES] * call.slabs,
                         PLAIN_ITEMS);
}
