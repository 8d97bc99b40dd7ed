/* The gated norm's host code. */
#include "backend_opencl/common/partial_sums.h"
#include "backend_opencl/ops/calls.h"
#include "backend_opencl/ops/passes.h"

EMBEDDED ops_rms_norm_forward_cl[], ops_rms_norm_backward_cl[], ops_shared_norm_cl[];

enum { WEIGHT_PARTS };

static int64_t count_runs(const job *j) {
    return ceil_div(j->size.of[BATCH] * j->size.of[TIME], j->backward ? NORM_RUN : 1);
}

lr_status opencl_rms_norm_plan(const job *j, plan *p) {
    p->name = "rows";
    p->region[WEIGHT_PARTS] =
        plan_reserve(p, j->grads.rms_norm.weight.dtype ? count_runs(j) + 1 : 0,
                     j->size.of[GROUPS] * j->size.of[WIDTH] * (int64_t)sizeof(float));
    return opencl_fits(device_of(j), PLAIN_ITEMS, (int64_t)sizeof(float) * 2 * PLAIN_ITEMS);
}

/* In the backward pass, the kernel's out is its gradient. */
static const lr_tensor *out_of(const job *j) {
    return j->backward ? &j->grads.rms_norm.out : &j->args.rms_norm.out;
}

static lr_status launch(const job *j, const arguments *list, int log2_row_items) {
    const lr_rms_norm_args *a = &j->args.rms_norm;
    const lr_rms_norm_args *g = &j->grads.rms_norm;
    const int32_t weight = a->weight.dtype ? a->weight.dtype : LR_F32;
    const int32_t out = out_of(j)->dtype ? out_of(j)->dtype : j->act;
    const bool vec4s = has_vec4s(&a->x, j->act) && has_vec4s(&a->gate, j->act) &&
                       has_vec4s(&a->weight, weight) && has_vec4s(out_of(j), out) &&
                       has_vec4s(&g->x, j->act) && has_vec4s(&g->gate, j->act);
    recipe r = {.sources = j->backward ? ops_rms_norm_backward_cl : ops_rms_norm_forward_cl};
    append_text(r.options, sizeof r.options, "-DACT=%d -DWEIGHT=%d -DOUT=%d -DGATE_SIGMOID=%d",
                vec4s ? j->act : 0, vec4s ? weight : 0, vec4s ? out : 0, a->gate_sigmoid);
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &r, j->backward ? "norm_backward" : "norm_forward", &function));
    return opencl_launch(
        j->queue, function, list,
        ceil_div(count_runs(j) * j->size.of[GROUPS] << log2_row_items, PLAIN_ITEMS), PLAIN_ITEMS);
}

static norm_call describe_call(const job *j) {
    const lr_rms_norm_args *a = &j->args.rms_norm;
    const int64_t *size = j->size.of;
    const int64_t items = ceil_div(size[WIDTH], (int64_t)4 * NORM_VEC4S);
    const int64_t row_items = min64(double_up(items, 1), PLAIN_ITEMS);
    return (norm_call){
        .x = make_layout(&a->x),
        .gate = make_layout(&a->gate),
        .weight = make_layout(&a->weight),
        .out = make_layout(out_of(j)),
        .tokens = size[BATCH] * size[TIME],
        .time = size[TIME],
        .groups = (int32_t)size[GROUPS],
        .width = (int32_t)size[WIDTH],
        .log2_row_items = __builtin_ctzll(row_items),
        .slices = (int32_t)ceil_div(items, row_items),
        .gate_first = a->gate_first,
        .eps = a->eps,
    };
}

lr_status opencl_rms_norm_forward(const job *j, const plan *p) {
    (void)p;
    const lr_rms_norm_args *a = &j->args.rms_norm;
    const norm_call call = describe_call(j);
    void *const buffers[] = {a->x.data, a->gate.data, a->weight.data, a->out.data};
    return launch(j, &(arguments){&call, sizeof call, buffers, COUNT_OF(buffers), 0},
                  call.log2_row_items);
}

lr_status opencl_rms_norm_backward(const job *j, const plan *p) {
    const lr_rms_norm_args *a = &j->args.rms_norm;
    const lr_rms_norm_args *g = &j->grads.rms_norm;
    const norm_backward_call call = {describe_call(j), make_layout(&g->x), make_layout(&g->gate),
                                     g->weight.dtype ? region_floats(j, p, WEIGHT_PARTS) : -1};
    void *const buffers[] = {a->x.data, a->gate.data, a->weight.data,   g->out.data,
                             g->x.data, g->gate.data, j->workspace.data};
    TRY(launch(j, &(arguments){&call, sizeof call, buffers, COUNT_OF(buffers), 0},
               call.norm.log2_row_items));
    lr_tensor weight = g->weight;
    if (weight.rank == 2)
        TRY(lr_tensor_permute(&weight, (int32_t[]){1, 0}, &weight));
    return sum_matrix_parts(j, &weight, call.norm.groups, call.weight_parts, count_runs(j));
}

lr_status opencl_rescale(const job *j, const lr_tensor *norm_input) {
    const lr_mamba2_args *a = &j->args.mamba2;
    const int64_t *size = j->size.of;
    const rescale_call call = {
        .norm_input = make_layout(norm_input),
        .squares = make_layout(&a->squares),
        .out = make_layout(&a->out),
        .bias = norm_input->dtype ? (layout){0} : make_layout(&a->out_bias),
        .time = size[TIME],
        .inner = norm_input->dtype ? (int32_t)size[INNER] : 0,
        .model_dim = (int32_t)size[MODEL_DIM],
        .ranks = a->norm_ranks,
        .eps = a->eps,
    };
    cl_kernel function;
    const recipe program = {.sources = ops_shared_norm_cl};
    TRY(opencl_kernel(device_of(j), &program, "rescale", &function));
    void *const buffers[] = {norm_input->data, a->squares.data, a->out.data, a->out_bias.data};
    return opencl_launch(j->queue, function,
                         &(arguments){&call, sizeof call, buffers, COUNT_OF(buffers), 0},
                         size[BATCH] * size[TIME], PLAIN_ITEMS);
}
