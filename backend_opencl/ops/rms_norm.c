/* The gated norm on OpenCL. */
#include "backend_opencl/runtime.h"

lr_status opencl_rms_norm_plan(const job *j, plan *p) {
    p->name = "rows";
    return opencl_fits((const opencl_device *)j->device, PLAIN_ITEMS,
                       (int64_t)sizeof(float) * 2 * PLAIN_ITEMS);
}

static lr_status find_kernel(const job *j, cl_kernel *function) {
    const lr_rms_norm_args *a = &j->args.rms_norm;
    const int32_t weight = a->weight.dtype ? a->weight.dtype : LR_F32;
    const bool quads = has_quads(&a->x, j->act) && has_quads(&a->gate, j->act) &&
                       has_quads(&a->weight, weight) && has_quads(&a->out, a->out.dtype);
    recipe r = {.sources = {opencl_quads_cl, opencl_rms_norm_cl}};
    append_text(r.options, sizeof r.options, "-DACT=%d -DWEIGHT=%d -DOUT=%d", quads ? j->act : 0,
                quads ? weight : 0, quads ? a->out.dtype : 0);
    return opencl_kernel((opencl_device *)j->device, &r, "norm_forward", function);
}

lr_status opencl_rms_norm_forward(const job *j, const plan *p) {
    (void)p;
    const lr_rms_norm_args *a = &j->args.rms_norm;
    const int64_t *size = j->size.of;
    cl_kernel function;
    TRY(find_kernel(j, &function));

    const int64_t items = divide_up(size[WIDTH], (int64_t)4 * NORM_QUADS);
    const int64_t crew = least(double_up(items, 1), PLAIN_ITEMS);
    const norm_call call = {
        .x = make_layout(&a->x),
        .gate = make_layout(&a->gate),
        .weight = make_layout(&a->weight),
        .out = make_layout(&a->out),
        .rows = size[BATCH] * size[TIME] * size[GROUPS],
        .time = size[TIME],
        .groups = (int32_t)size[GROUPS],
        .width = (int32_t)size[WIDTH],
        .log2_crew = __builtin_ctzll(crew),
        .pieces = (int32_t)divide_up(items, crew),
        .gate_first = a->gate_first,
        .eps = a->eps,
    };
    void *const buffers[] = {a->x.data, a->gate.data, a->weight.data, a->out.data};
    const arguments list = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    return opencl_launch(j->queue, function, &list, divide_up(call.rows * crew, PLAIN_ITEMS),
                         PLAIN_ITEMS);
}
