/* The matrix product on OpenCL. */
#include "backend_opencl/runtime.h"

enum {
    FEW_TOKENS = 16, /* up to here, a tile would be mostly padding */
    DOT_TOKENS = 4,  /* that share a pass over the weight, if its loads leave the registers */
};

static int64_t count_tokens(const job *j) {
    return j->size.of[BATCH] * j->size.of[TIME];
}

/* An item's squares along each side of a tile. Intel's GPUs, and CPUs, have the registers for one.
 */
static int tile_quads(const job *j) {
    const opencl_device *d = (const opencl_device *)j->device;
    const int64_t large_tiles = count_tokens(j) / 128 * ceil_div(j->size.of[OUTPUTS], 128);
    return d->is_gpu && !d->sub_groups && large_tiles >= d->compute_units ? 2 : 1;
}

lr_status opencl_linear_plan(const job *j, plan *p) {
    enum { LOCAL_BYTES = 17 * 1024 };
    p->name = count_tokens(j) <= FEW_TOKENS ? "dots" : "tiles";
    return opencl_fits((const opencl_device *)j->device, PLAIN_ITEMS, LOCAL_BYTES);
}

lr_status opencl_linear_forward(const job *j, const plan *p) {
    (void)p;
    const lr_linear_args *a = &j->args.linear;
    const linear_call call = {
        .x = make_layout(&a->x),
        .weight = make_layout(&a->weight),
        .bias = make_layout(&a->bias),
        .out = make_layout(&a->out),
        .tokens = count_tokens(j),
        .time = j->size.of[TIME],
        .inputs = (int32_t)j->size.of[INPUTS],
        .outputs = (int32_t)j->size.of[OUTPUTS],
    };
    const bool dots = call.tokens <= FEW_TOKENS;
    const bool quads = has_quads(&a->x, j->act) && has_quads(&a->weight, j->act);
    const int size = !dots ? tile_quads(j) : quads && call.tokens > 1 ? DOT_TOKENS : 1;
    recipe r = {.sources = {opencl_quads_cl, opencl_linear_cl}};
    append_text(r.options, sizeof r.options, "-DACT=%d -D%s=%d", quads ? j->act : 0,
                dots ? "TOKENS" : "QUADS", size);
    cl_kernel function;
    TRY(opencl_kernel((opencl_device *)j->device, &r, dots ? "linear_dots" : "linear_tiles",
                      &function));

    const int64_t tokens = dots ? size : (int64_t)size * 4 * LANES; /* of a work-group */
    const int64_t outputs = dots ? DOT_OUTPUTS : tokens;
    void *const buffers[] = {a->x.data, a->weight.data, a->bias.data, a->out.data};
    const arguments list = {&call, sizeof call, buffers, COUNT_OF(buffers),
                            max64(LAUNCH_UPDATES / (tokens * outputs * call.inputs), 1)};
    return opencl_launch(j->queue, function, &list,
                         ceil_div(call.tokens, tokens) * ceil_div(call.outputs, outputs),
                         dots ? DOT_ITEMS : PLAIN_ITEMS);
}
