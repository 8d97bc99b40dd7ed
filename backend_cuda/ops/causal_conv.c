/* The causal convolution's host code, which chooses the kernels and the length of their runs. */
#include "backend_cuda/ops/causal_conv.h"

#include "backend_cuda/common/partial_sums.h"
#include "backend_cuda/common/schedule_plan.h"
#include "backend_cuda/ops/passes.h"
#include "core/families/convolution.h"

enum { FILTER_PARTS = SCHEDULE_REGIONS };

enum {
    /* Tokens in a backward run by channel. Its partial gradients then add 5% to the traffic. */
    BACKWARD_RUN = 128,
    /* A forward run by channel is this many times as long as the inputs that it reads twice. */
    TOKENS_A_TAP = 8,
    RUN_BY_TIME = 2048, /* tokens */
};

_Static_assert((int)MOST_TAPS == (int)MAX_TAPS, "the kernels take every filter that core lets by");

typedef struct {
    segmentation by_time; /* no ids if that kernel does not run */
    segmentation by_channel;
    bool short_ones; /* most sequences of the by-channel kernel have about one token */
} conv_choice;

static conv_choice choose_runs(const job *j) {
    const bool by_time = runs_by_time(j);
    /* Sequences that are not cut need no search for their runs. */
    const bool short_ones = by_time || is_decode_step(j);
    const int64_t taps = j->size.of[TAPS] <= USUAL_TAPS ? USUAL_TAPS : MOST_TAPS;
    const int64_t run = j->backward ? BACKWARD_RUN : short_ones ? MAX_BYTES : TOKENS_A_TAP * taps;
    return (conv_choice){by_time ? job_runs(j, RUN_BY_TIME) : (segmentation){0}, job_runs(j, run),
                         short_ones};
}

lr_status plan_causal_conv(const job *j, plan *p) {
    const conv_choice choice = choose_runs(j);
    STORE_CHOICE(p, choice);
    p->name = choice.by_time.ids ? "by time" : "by channel";
    plan_bounds(j, p);
    const int64_t runs =
        j->size.of[BATCH] * j->size.of[TIME] / BACKWARD_RUN + j->size.of[SEQUENCES];
    p->region[FILTER_PARTS] =
        plan_reserve(p, wants_filter(j) ? runs : 0, filter_floats(j) * (int64_t)sizeof(float));
    return LR_OK;
}

static conv_call describe_call(const job *j) {
    const lr_causal_conv_args *a = &j->args.causal_conv;
    return (conv_call){
        .x = make_view(&a->x),
        .weight = make_view(&a->weight),
        .bias = make_view(&a->bias),
        .out = make_view(&a->out),
        .state_in = make_view(&a->state_in),
        .state_out = make_view(&a->state_out),
        .shortest_by_time = INT64_MAX,
        .channels = (int32_t)j->size.of[CHANNELS],
        .width = (int32_t)j->size.of[TAPS],
        .silu = a->silu,
    };
}

cudaError_t enqueue_causal_conv_forward(const job *j, const plan *p) {
    conv_choice choice;
    LOAD_CHOICE(p, choice);
    conv_call c = describe_call(j);
    CUDA_TRY(enqueue_sequences(j, p, &c.sequences));
    if (!c.sequences.count)
        return cudaSuccess;
    if (choice.by_time.ids) {
        c.shortest_by_time = SHORTEST_BY_TIME;
        c.split = choice.by_time;
        CUDA_TRY(launch_conv_by_time(&c, j->queue));
        if (!c.sequences.bounds)
            return cudaSuccess;
    }
    c.split = choice.by_channel;
    return launch_conv_by_channel(&c, choice.short_ones, j->queue);
}

cudaError_t enqueue_causal_conv_backward(const job *j, const plan *p) {
    const lr_causal_conv_args *g = &j->grads.causal_conv;
    float *parts = wants_filter(j) ? job_region(j, p, FILTER_PARTS) : NULL;
    const conv_gradients grads = {make_view(&g->x), make_view(&g->out), make_view(&g->state_in),
                                  make_view(&g->state_out), parts};
    conv_choice choice;
    LOAD_CHOICE(p, choice);
    conv_call c = describe_call(j);
    c.split = choice.by_time.ids ? choice.by_time : choice.by_channel;
    CUDA_TRY(enqueue_sequences(j, p, &c.sequences));
    CUDA_TRY((choice.by_time.ids ? launch_conv_backward_by_time
                                 : launch_conv_backward_by_channel)(&c, &grads, j->queue));
    if (!parts)
        return cudaSuccess;
    float *bias_parts = parts + (int64_t)c.width * c.channels;
    const partial_sums sums[] = {
        parameter_partials(&g->weight, parts, c.split.ids, filter_floats(j)),
        parameter_partials(&g->bias, bias_parts, c.split.ids, filter_floats(j)),
    };
    return launch_partial_sums(sums, COUNT_OF(sums), j->queue);
}

cudaError_t enqueue_causal_conv_history(const job *j, const lr_tensor *lookbacks) {
    const lr_causal_conv_args *a = &j->args.causal_conv;
    const history_call c = {make_view(&a->x),     make_view(&a->state_in), make_view(&a->state_out),
                            make_view(lookbacks), make_tables(j, -1),      (int32_t)a->x.shape[2]};
    return launch_conv_history(&c, j->queue);
}
