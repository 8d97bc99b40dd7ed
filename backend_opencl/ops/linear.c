/* The host code of `linear`, which chooses between dot products and a tiled GEMM. */
#include "backend_opencl/ops/calls.h"
#include "backend_opencl/ops/passes.h"
#include "backend_opencl/runtime/launch.h"

EMBEDDED ops_linear_cl[];

enum {
    FEW_TOKENS = 16, /* up to here, a tile would be mostly padding */
    /* The tokens that share a pass over the weight, if aligned loads leave the registers for
     * that. */
    DOT_TOKENS = 4,
};

static int64_t count_tokens(const job *j) {
    return j->size.of[BATCH] * j->size.of[TIME];
}

/* Returns an item's register tiles along each side of a work-group's tile. Intel's GPUs and CPUs
 * have the registers for only one. */
static int tile_vec4s(const job *j) {
    const opencl_device *d = device_of(j);
    const int64_t large_tiles = count_tokens(j) / 128 * ceil_div(j->size.of[OUTPUTS], 128);
    return d->is_gpu && !d->sub_groups && large_tiles >= d->compute_units ? 2 : 1;
}

lr_status opencl_linear_plan(const job *j, plan *p) {
    enum { LOCAL_BYTES = 17 * 1024 };
    const int tiles = count_tokens(j) <= FEW_TOKENS ? 0 : tile_vec4s(j);
    STORE_CHOICE(p, tiles);
    p->name = tiles ? "tiles" : "dots";
    return opencl_fits(device_of(j), PLAIN_ITEMS, LOCAL_BYTES);
}

lr_status opencl_linear_forward(const job *j, const plan *p) {
    int tiles;
    LOAD_CHOICE(p, tiles);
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
    const bool dots = !tiles;
    const bool vec4s = has_vec4s(&a->x, j->act) && has_vec4s(&a->weight, j->act);
    const int size = !dots ? tiles : vec4s && call.tokens > 1 ? DOT_TOKENS : 1;
    recipe r = {.sources = ops_linear_cl};
    append_text(r.options, sizeof r.options, "-DACT=%d -D%s=%d", vec4s ? j->act : 0,
                dots ? "TOKENS" : "VEC4S", size);
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &r, dots ? "linear_dots" : "linear_tiles", &function));

    const int64_t tokens = dots ? size : (int64_t)size * 4 * LANES; /* of a work-group */
    const int64_t outputs = dots ? DOT_OUTPUTS : tokens;
    void *const buffers[] = {a->x.data, a->weight.data, a->bias.data, a->out.data};
    const arguments list = {&call, sizeof call, buffers, COUNT_OF(buffers),
                            max64(LAUNCH_UPDATES / (tokens * outputs * call.inputs), 1)};
    return opencl_launch(j->queue, function, &list,
                         ceil_div(call.tokens, tokens) * ceil_div(call.outputs, outputs),
                         dots ? DOT_ITEMS : PLAIN_ITEMS);
}
