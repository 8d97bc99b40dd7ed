/* The host code of `linear`, which chooses among dot products, a GEMM in FMAs and one on matrix
 * units. */
#include "backend_opencl/common/trial.h"
#include "backend_opencl/ops/calls.h"
#include "backend_opencl/ops/passes.h"
#include "backend_opencl/runtime/launch.h"
#include "backend_opencl/runtime/matrix_units.h"

EMBEDDED ops_linear_dots_cl[], ops_linear_blocks_cl[], ops_linear_shuffles_cl[],
    ops_linear_tiles_cl[];

enum {
    FEW_TOKENS = 16, /* up to here, a block would be mostly padding */
    /* The tokens that share a pass over the weight, if aligned loads leave the registers for that.
     */
    DOT_TOKENS = 4,
    BLOCK_SIDE = 4 * LANES,
};

typedef enum { DOTS, BLOCKS, LARGE_BLOCKS, SHUFFLES, TILES } form;

static int64_t count_tokens(const job *j) {
    return j->size.of[BATCH] * j->size.of[TIME];
}

static form choose_form(const job *j, bool on_tiles) {
    const opencl_device *d = device_of(j);
    const int64_t large_blocks = count_tokens(j) / 128 * ceil_div(j->size.of[OUTPUTS], 128);
    if (count_tokens(j) <= FEW_TOKENS)
        return DOTS;
    if (on_tiles)
        return TILES;
    if (d->sub_groups)
        return SHUFFLES;
    return d->is_gpu && large_blocks >= d->compute_units ? LARGE_BLOCKS : BLOCKS;
}

static lr_status plan_linear(const job *j, bool on_tiles, plan *p) {
    enum { LOCAL_BYTES = 17 * 1024 };
    const form chosen = choose_form(j, on_tiles);
    STORE_CHOICE(p, chosen);
    p->name = chosen == DOTS ? "dots" : chosen == TILES ? "on matrix units" : "blocks";
    return opencl_fits(device_of(j), PLAIN_ITEMS, LOCAL_BYTES);
}

/* Each size leaves a partial tile. */
static void shrink_linear(const job *real, job *small) {
    (void)real;
    small->size.of[TIME] = LINEAR_TILE_SIDE + 8;
    small->size.of[INPUTS] = 72;
    small->size.of[OUTPUTS] = LINEAR_TILE_SIDE - 8;
}

lr_status opencl_linear_plan(const job *j, plan *p) {
    static const trial t = {
        {ops_linear_tiles_cl}, shrink_linear, NULL, plan_linear, opencl_linear_forward};
    return plan_linear(j, count_tokens(j) > FEW_TOKENS && passes_trial(j, &t, 0), p);
}

/* Where the tokens of x and of out are evenly spaced, the whole batch is one row. */
static void join_rows(linear_call *c) {
    if (c->time == 1) {
        c->x.strides[1] = c->x.strides[0];
        c->out.strides[1] = c->out.strides[0];
    } else if (c->x.strides[0] != c->time * c->x.strides[1] ||
               c->out.strides[0] != c->time * c->out.strides[1]) {
        return;
    }
    c->time = c->tokens;
}

typedef struct {
    recipe program;
    const char *name;
    int64_t tokens; /* of a work-group */
    int64_t outputs;
    int64_t items;
} linear_kernel;

static linear_kernel describe_kernel(const job *j, form chosen) {
    const opencl_device *d = device_of(j);
    if (chosen == TILES)
        return (linear_kernel){tile_recipe(d, ops_linear_tiles_cl), "linear_tiles",
                               LINEAR_TILE_SIDE, LINEAR_TILE_SIDE, LINEAR_TILE_SIDE};

    const lr_linear_args *a = &j->args.linear;
    const bool vec4s = has_vec4s(&a->x, j->act) && has_vec4s(&a->weight, j->act);
    const int dot_tokens = vec4s && count_tokens(j) > 1 ? DOT_TOKENS : 1;
    const int side = chosen == LARGE_BLOCKS ? 2 * BLOCK_SIDE : BLOCK_SIDE;
    linear_kernel k = {{.sources = ops_linear_blocks_cl}, "linear_blocks", side, side, PLAIN_ITEMS};
    if (chosen == DOTS)
        k = (linear_kernel){
            {.sources = ops_linear_dots_cl}, "linear_dots", dot_tokens, DOT_OUTPUTS, DOT_ITEMS};
    if (chosen == SHUFFLES)
        k = (linear_kernel){
            {.sources = ops_linear_shuffles_cl}, "linear_shuffles", side, side, PLAIN_ITEMS};
    append_text(k.program.options, sizeof k.program.options, "-DACT=%d -DTOKENS=%d",
                vec4s ? j->act : 0, (int)k.tokens);
    return k;
}

lr_status opencl_linear_forward(const job *j, const plan *p) {
    form chosen;
    LOAD_CHOICE(p, chosen);
    const lr_linear_args *a = &j->args.linear;
    linear_call call = {
        .x = make_layout(&a->x),
        .weight = make_layout(&a->weight),
        .bias = make_layout(&a->bias),
        .out = make_layout(&a->out),
        .tokens = count_tokens(j),
        .time = j->size.of[TIME],
        .inputs = (int32_t)j->size.of[INPUTS],
        .outputs = (int32_t)j->size.of[OUTPUTS],
    };
    join_rows(&call);
    const linear_kernel k = describe_kernel(j, chosen);
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &k.program, k.name, &function));

    const int64_t token_blocks = chosen == TILES
                                     ? call.tokens / call.time * ceil_div(call.time, k.tokens)
                                     : ceil_div(call.tokens, k.tokens);
    void *const buffers[] = {a->x.data, a->weight.data, a->bias.data, a->out.data};
    /* Matrix units do at least four times the work within the same time. */
    const int64_t updates = chosen == TILES ? 4 * LAUNCH_UPDATES : LAUNCH_UPDATES;
    const arguments list = {&call, sizeof call, buffers, COUNT_OF(buffers),
                            max64(updates / (k.tokens * k.outputs * call.inputs), 1)};
    return opencl_launch(j->queue, function, &list,
                         token_blocks * ceil_div(call.outputs, k.outputs), k.items);
}
