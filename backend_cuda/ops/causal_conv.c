/* The causal convolution on CUDA: chooses the kernels and the length of their runs. */
#include "backend_cuda/ops/causal_conv.h"

#include "backend_cuda/runtime.h"

enum {
    TOKENS_A_TAP = 8,      /* a run by channel is this much longer than what it reads twice */
    RUN_BY_TIME = 2048,    /* tokens */
    SHORTEST_BY_TIME = 16, /* a shorter sequence would leave most of a warp idle */
};

_Static_assert((int)MOST_TAPS == (int)MAX_TAPS, "the kernels take every filter that core lets by");

static bool runs_by_time(const job *j) {
    const int64_t *strides = j->args.causal_conv.x.strides;
    return strides[1] == 1 && strides[2] != 1 && j->size.of[TIME] >= SHORTEST_BY_TIME &&
           !is_decode_step(j);
}

lr_status cuda_causal_conv_plan(const job *j, plan *p) {
    p->name = runs_by_time(j) ? "by time" : "by channel";
    plan_bounds(j, p);
    return LR_OK;
}

cudaError_t enqueue_causal_conv_forward(const job *j, const plan *p) {
    const lr_causal_conv_args *a = &j->args.causal_conv;
    conv_call c = {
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
    CUDA_TRY(enqueue_sequences(j, p, &c.sequences));
    if (!c.sequences.count)
        return cudaSuccess;
    if (runs_by_time(j)) {
        c.shortest_by_time = SHORTEST_BY_TIME;
        c.split = job_runs(j, RUN_BY_TIME);
        CUDA_TRY(launch_conv_by_time(&c, j->queue));
        if (!c.sequences.bounds)
            return cudaSuccess;
    }
    /* Sequences that are not cut need no search for their runs. */
    const bool short_ones = runs_by_time(j) || is_decode_step(j);
    const int64_t taps = c.width <= USUAL_TAPS ? USUAL_TAPS : MOST_TAPS;
    c.split = job_runs(j, short_ones ? MAX_BYTES : TOKENS_A_TAP * taps);
    return launch_conv_by_channel(&c, short_ones, j->queue);
}
