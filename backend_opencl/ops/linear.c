/* The host code of `linear`, which chooses among dot products, a GEMM in FMAs and one on matrix
 * units. A quantised weight is streamed past a few tokens, and otherwise widened for one of those
 * three, panel by panel. */
#include "backend_opencl/common/trial.h"
#include "backend_opencl/ops/calls.h"
#include "backend_opencl/ops/passes.h"
#include "backend_opencl/runtime/launch.h"
#include "backend_opencl/runtime/matrix_units.h"
#include "core/families/quantised.h"

EMBEDDED ops_linear_dots_cl[], ops_linear_blocks_cl[], ops_linear_shuffles_cl[],
    ops_linear_tiles_cl[], ops_linear_stream_cl[], ops_linear_widen_cl[];

enum { PANEL };

enum {
    FEW_TOKENS = 16, /* up to here, a block would be mostly padding */
    /* The tokens that share a pass over the weight, if aligned loads leave the registers for that.
     */
    DOT_TOKENS = 4,
    BLOCK_SIDE = 4 * LANES,
};

typedef enum { DOTS, STREAM, BLOCKS, LARGE_BLOCKS, SHUFFLES, TILES } form;

static int64_t count_tokens(const job *j) {
    return j->size.of[BATCH] * j->size.of[TIME];
}

static bool can_stream(const job *j) {
    const lr_linear_args *a = &j->args.linear;
    return is_quantised(a->weight.dtype) && make_layout(&a->weight).has_pieces &&
           has_vec4s(&a->x, j->act) &&
           (a->weight_scale.shape[1] <= 1 || a->scale_columns % DOT_CODES == 0);
}

/* A code times its scale may be outside f16's range. */
static int32_t panel_type(const job *j) {
    return j->act == LR_BF16 ? LR_BF16 : LR_F32;
}

static form choose_form(const job *j, bool on_tiles) {
    const opencl_device *d = device_of(j);
    const int64_t large_blocks = count_tokens(j) / 128 * ceil_div(j->size.of[OUTPUTS], 128);
    if (count_tokens(j) <= FEW_TOKENS)
        return can_stream(j) ? STREAM : DOTS;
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
    p->name = chosen == DOTS     ? "dots"
              : chosen == STREAM ? "streamed codes"
              : chosen == TILES  ? "on matrix units"
                                 : "blocks";
    if (is_quantised(j->args.linear.weight.dtype) && chosen != STREAM) {
        const lr_tensor panel = widened_panel(j, panel_type(j));
        p->region[PANEL] = plan_reserve(p, 1, view_bytes(&panel));
    }
    return opencl_fits(device_of(j), PLAIN_ITEMS, LOCAL_BYTES);
}

/* Each size leaves a partial tile. */
static void shrink_linear(const job *real, job *small) {
    (void)real;
    small->size.of[TIME] = LINEAR_TILE_SIDE + 8;
    small->size.of[INPUTS] = 72;
    small->size.of[OUTPUTS] = LINEAR_TILE_SIDE - 8;
}

static bool trial_gives(const job *j, const char *name) {
    (void)j;
    return strcmp(name, "weight_scale") != 0;
}

lr_status opencl_linear_plan(const job *j, plan *p) {
    static const trial t = {
        {ops_linear_tiles_cl}, shrink_linear, trial_gives, plan_linear, opencl_linear_forward};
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

/* A small team spreads the cost of its start and of its reduction over more steps, as long as the
 * work-groups still fill the device. */
static int32_t choose_team(const job *j) {
    enum { RESIDENT_GROUPS = 8 };
    const int64_t filling = (int64_t)RESIDENT_GROUPS * DOT_ITEMS * device_of(j)->compute_units;
    int32_t team = LANES;
    while (team < DOT_ITEMS && ceil_div(j->size.of[OUTPUTS], DOT_OUTPUTS) * team < filling)
        team *= 2;
    return team;
}

typedef struct {
    recipe program;
    const char *name;
    int64_t tokens; /* of a work-group */
    int64_t outputs;
    int64_t items;
} linear_kernel;

static linear_kernel describe_kernel(const job *j, const lr_linear_args *a, form chosen) {
    const opencl_device *d = device_of(j);
    if (chosen == TILES)
        return (linear_kernel){tile_recipe(d, ops_linear_tiles_cl), "linear_tiles",
                               LINEAR_TILE_SIDE, LINEAR_TILE_SIDE, LINEAR_TILE_SIDE};

    const int32_t weight = a->weight.dtype;
    const bool vec4s =
        chosen == STREAM || (has_vec4s(&a->x, j->act) && has_vec4s(&a->weight, weight));
    const int dot_tokens = vec4s && count_tokens(j) > 1 ? DOT_TOKENS : 1;
    const int side = chosen == LARGE_BLOCKS ? 2 * BLOCK_SIDE : BLOCK_SIDE;
    linear_kernel k = {{.sources = ops_linear_blocks_cl}, "linear_blocks", side, side, PLAIN_ITEMS};
    if (chosen == DOTS)
        k = (linear_kernel){
            {.sources = ops_linear_dots_cl}, "linear_dots", dot_tokens, DOT_OUTPUTS, DOT_ITEMS};
    if (chosen == STREAM)
        k = (linear_kernel){{.sources = ops_linear_stream_cl},
                            "linear_stream",
                            dot_tokens,
                            (int64_t)DOT_OUTPUTS * DOT_ITEMS / choose_team(j),
                            DOT_ITEMS};
    if (chosen == SHUFFLES)
        k = (linear_kernel){
            {.sources = ops_linear_shuffles_cl}, "linear_shuffles", side, side, PLAIN_ITEMS};
    append_text(k.program.options, sizeof k.program.options, "-DACT=%d -DWEIGHT=%d -DTOKENS=%d",
                vec4s ? j->act : 0, vec4s ? weight : 0, (int)k.tokens);
    return k;
}

static scale_blocks describe_blocks(const lr_linear_args *a) {
    const bool scaled = a->weight_scale.dtype;
    return (scale_blocks){make_layout(&a->weight_scale),
                          scaled ? a->scale_rows : (int32_t)a->weight.shape[0],
                          scaled ? a->scale_columns : (int32_t)a->weight.shape[1]};
}

static lr_status multiply(const job *j, const lr_linear_args *a, form chosen) {
    codes_call both = {
        .linear = {.x = make_layout(&a->x),
                   .weight = make_layout(&a->weight),
                   .bias = make_layout(&a->bias),
                   .out = make_layout(&a->out),
                   .tokens = count_tokens(j),
                   .time = j->size.of[TIME],
                   .inputs = (int32_t)a->weight.shape[1],
                   .outputs = (int32_t)a->weight.shape[0]},
        .blocks = describe_blocks(a),
        .team = choose_team(j),
    };
    linear_call *call = &both.linear;
    join_rows(call);
    const linear_kernel k = describe_kernel(j, a, chosen);
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &k.program, k.name, &function));

    const int64_t token_blocks = chosen == TILES
                                     ? call->tokens / call->time * ceil_div(call->time, k.tokens)
                                     : ceil_div(call->tokens, k.tokens);
    void *const buffers[] = {a->x.data, a->weight.data, a->bias.data, a->out.data,
                             a->weight_scale.data};
    /* Matrix units do at least four times the work within the same time. */
    const int64_t updates = chosen == TILES ? 4 * LAUNCH_UPDATES : LAUNCH_UPDATES;
    const bool has_scale = chosen == STREAM;
    const arguments list = {&both, has_scale ? sizeof both : sizeof *call, buffers,
                            COUNT_OF(buffers) - !has_scale,
                            max64(updates / (k.tokens * k.outputs * call->inputs), 1)};
    return opencl_launch(j->queue, function, &list,
                         token_blocks * ceil_div(call->outputs, k.outputs), k.items);
}

static lr_status widen(const job *j, int64_t first, const lr_tensor *panel) {
    const lr_linear_args *a = &j->args.linear;
    const widen_call call = {make_layout(&a->weight), describe_blocks(a), make_layout(panel),
                             (int32_t)first, (int32_t)j->size.of[INPUTS]};
    recipe r = {.sources = ops_linear_widen_cl};
    append_text(r.options, sizeof r.options, "-DPANEL_TYPE=%d", panel->dtype);
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &r, "linear_widen", &function));
    void *const buffers[] = {a->weight.data, a->weight_scale.data, panel->data};
    const int64_t items = panel->shape[0] * ceil_div(call.inputs, WIDEN_CODES);
    return opencl_launch(j->queue, function,
                         &(arguments){&call, sizeof call, buffers, COUNT_OF(buffers), 0},
                         ceil_div(items, PLAIN_ITEMS), PLAIN_ITEMS);
}

lr_status opencl_linear_forward(const job *j, const plan *p) {
    form chosen;
    LOAD_CHOICE(p, chosen);
    const lr_linear_args *a = &j->args.linear;
    if (!is_quantised(a->weight.dtype) || chosen == STREAM)
        return multiply(j, a, chosen);
    lr_tensor panel = widened_panel(j, panel_type(j));
    panel = workspace_tensor(j, region_floats(j, p, PANEL), panel.dtype, 2, panel.shape);
    for (int64_t first = 0; first < j->size.of[OUTPUTS]; first += panel.shape[0]) {
        const lr_linear_args part = panel_product(j, &panel, first);
        TRY(widen(j, first, &part.weight));
        TRY(multiply(j, &part, chosen));
    }
    return LR_OK;
}
