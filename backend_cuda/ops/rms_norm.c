/* The gated norm on CUDA. */
#include "backend_cuda/ops/rms_norm.h"

#include "backend_cuda/runtime.h"

lr_status cuda_rms_norm_plan(const job *j, plan *p) {
    (void)j;
    p->name = "rows";
    return LR_OK;
}

cudaError_t enqueue_rms_norm_forward(const job *j, const plan *p) {
    (void)p;
    const lr_rms_norm_args *a = &j->args.rms_norm;
    const int64_t *size = j->size.of;
    const norm_call c = {
        .x = make_view(&a->x),
        .gate = make_view(&a->gate),
        .weight = make_view(&a->weight),
        .out = make_view(&a->out),
        .rows = size[BATCH] * size[TIME] * size[GROUPS],
        .time = size[TIME],
        .groups = (int32_t)size[GROUPS],
        .width = (int32_t)size[WIDTH],
        .eps = a->eps,
        .gate_first = a->gate_first,
    };
    return launch_rms_norm(&c, j->queue);
}
