#include "placement.h"

#include <linrec/ops.h>
#include <stdlib.h>
#include <string.h>

static lr_tensor *view_in(void *args, const operand *x) {
    return (lr_tensor *)((char *)args + x->info.offset);
}

lr_tensor *placed_view(const placement *placed, const operand *x) {
    return view_in(placed->args, x);
}

/* A descriptor with its size and options set, and after it one for gradients. */
static void *new_args(const problem *p) {
    char *args = allocate(2, p->info.args_size);
    for (int i = 0; i < 2; i++)
        memcpy(args + i * p->info.args_size, &p->info.args_size, sizeof p->info.args_size);
    EACH_OPERAND (x, p)
        if (has_role(x, LR_FIELD_OPTION))
            memcpy(args + x->info.offset, &x->option, sizeof x->option);
    return args;
}

/* The axis that has a place in memory, counted from the fastest. */
static int axis_at(int place, int rank, arrangement how, bool transposed, bool time_fastest) {
    if (transposed && place < 2)
        place = 1 - place;
    if (how.reversed)
        return place;
    if (time_fastest && place < rank - 1)
        return place ? rank - place : 1;
    return rank - 1 - place;
}

int64_t lay_out(const placement *placed, const operand *x, arrangement how) {
    const problem *p = placed->problem;
    lr_tensor *view = placed_view(placed, x);
    const bool transposed = p->transposed && has_role(field_of(p, x), LR_FIELD_STATE);
    int64_t stride = 1;
    int64_t first = how.margin;
    for (int from_fastest = 0; from_fastest < view->rank; from_fastest++) {
        const int axis = axis_at(from_fastest, view->rank, how, transposed, x->time_fastest);
        view->strides[axis] = how.backwards ? -stride : stride;
        first += how.backwards && view->shape[axis] ? (view->shape[axis] - 1) * stride : 0;
        stride *= view->shape[axis] + (from_fastest ? 0 : how.padding);
    }
    view->offset = (uint64_t)(first * lr_dtype_size(view->dtype));
    return stride + 2 * how.margin;
}

/* All ones is a NaN in every float type. */
static bool fill_with_nan(lr_context *context, const lr_tensor *buffer) {
    const int64_t bytes = lr_tensor_elements(buffer) * lr_dtype_size(buffer->dtype);
    lr_tensor host = *buffer;
    host.memory = LR_MEMORY_HOST;
    host.data = memset(allocate(bytes, 1), 0xff, (size_t)bytes);
    const bool done = ok(lr_tensor_copy(context, buffer, &host, NULL));
    free(host.data);
    return done;
}

static bool place_operand(placement *placed, const operand *x, arrangement how) {
    const problem *p = placed->problem;
    lr_tensor *view = placed_view(placed, x);
    if (p->in_place && has_role(x, LR_FIELD_STATE | LR_FIELD_OUT)) {
        *view = *placed_view(placed, x - 1);
        return true;
    }
    if (how.widened && x->info.type != LR_TYPE_INDEX && !is_code_type(x->dtype))
        view->dtype = LR_F32;
    const int64_t elements = lay_out(placed, x, how);
    lr_tensor *buffer = &placed->buffers[x - p->operands];
    if (!ok(lr_tensor_alloc(placed->context, view->dtype, 1, &elements, buffer)))
        return false;
    view->data = buffer->data;
    view->memory = buffer->memory;
    if ((!x->values || elements > operand_elements(x)) && !fill_with_nan(placed->context, buffer))
        return false;
    const lr_tensor values = operand_view(x, x->values);
    return !x->values || copy_values(placed->context, view, &values);
}

bool place_outline(lr_context *context, const problem *p, placement *placed) {
    *placed = (placement){.context = context, .problem = p, .args = new_args(p)};
    placed->grads = (char *)placed->args + p->info.args_size;
    EACH_OPERAND (x, p)
        if (x->dtype && !ok(lr_tensor_wrap(NULL, LR_MEMORY_HOST, x->dtype, x->info.rank, x->shape,
                                           placed_view(placed, x))))
            return COMPLAIN("%s: %s", x->name, complaint());
    return true;
}

bool place(lr_context *context, const problem *p, arrangement how, placement *placed) {
    if (!place_outline(context, p, placed))
        return false;
    EACH_OPERAND (x, p)
        if (x->dtype && !place_operand(placed, x, how))
            return COMPLAIN("%s: %s", x->name, complaint());
    return true;
}

void unplace(placement *placed) {
    for (int i = 0; i < MAX_OPERANDS; i++)
        lr_tensor_free(placed->context, &placed->buffers[i]);
    free(placed->args);
    placed->args = NULL;
}

bool query_needs(const placement *placed, needs *n) {
    const problem *p = placed->problem;
    lr_query forward = {.size = sizeof forward};
    lr_query backward = forward;
    const bool done = ok(lr_op_query(placed->context, p->op, placed->args, &forward)) &&
                      (!p->trains || ok(lr_op_backward_query(placed->context, p->op, placed->args,
                                                             placed->grads, &backward)));
    const int64_t ahead = (int64_t)forward.workspace_bytes;
    const int64_t back = (int64_t)backward.workspace_bytes;
    const int64_t saved = (int64_t)backward.saved_bytes;
    *n = (needs){back > ahead ? back : ahead, saved, back - saved > ahead ? back - saved : ahead};
    return done;
}

lr_status run_passes(const placement *placed, const lr_call *call) {
    const problem *p = placed->problem;
    const lr_status status = lr_op_forward(placed->context, p->op, placed->args, call);
    if (status != LR_OK || !p->trains)
        return status;
    return lr_op_backward(placed->context, p->op, placed->args, placed->grads, call);
}

bool fetch_results(const placement *placed, results *r) {
    *r = (results){0};
    EACH_OPERAND (x, placed->problem) {
        if (!is_output(x))
            continue;
        float *values = allocate(operand_elements(x), sizeof *values);
        r->of[x - placed->problem->operands] = values;
        const lr_tensor host = operand_view(x, values);
        if (!ok(lr_tensor_copy(placed->context, &host, placed_view(placed, x), NULL)))
            return false;
    }
    return true;
}

static bool solve_arranged(lr_context *context, const problem *p, arrangement how, results *r) {
    *r = (results){0};
    if (!context)
        return false;
    placement placed;
    const bool done = place(context, p, how, &placed) && ok(run_passes(&placed, NULL)) &&
                      fetch_results(&placed, r);
    unplace(&placed);
    return done;
}

bool solve(lr_context *context, const problem *p, results *r) {
    return solve_arranged(context, p, (arrangement){0}, r);
}

bool solve_by_reference(const problem *p, results *r) {
    problem exact = *p;
    operand *algorithm = find_operand(&exact, "algorithm");
    if (algorithm) /* or the recurrence would round its state at every token */
        algorithm->option.choice = LR_ALGORITHM_AUTO;
    return solve_arranged(reference_context(), &exact, (arrangement){.widened = true}, r);
}

/* A shard's squares are an output that the query lists only if it is given, and its out may not be
 * of the type that the query would suppose. */
static bool outline_shard(problem *p, void *args) {
    operand *squares = find_operand(p, "squares");
    if (!squares || !squares->dtype)
        return true;
    const operand *out = find_operand(p, "out");
    const int64_t *tokens = p->operands[0].shape;
    return ok(lr_tensor_wrap(NULL, LR_MEMORY_HOST, squares->dtype, 2, tokens,
                             view_in(args, squares))) &&
           ok(lr_tensor_wrap(NULL, LR_MEMORY_HOST, out->dtype, 3, tokens, view_in(args, out)));
}

bool shape_outputs(problem *p) {
    void *args = new_args(p);
    bool done = reference_context() != NULL && outline_shard(p, args);
    EACH_OPERAND (x, p)
        if (x->dtype && has_role(x, LR_FIELD_IN))
            done = done && ok(lr_tensor_wrap(NULL, LR_MEMORY_HOST, x->dtype, x->info.rank, x->shape,
                                             view_in(args, x)));
    lr_query query = {.size = sizeof query};
    done = done && ok(lr_op_query(reference_context(), p->op, args, &query));
    free(args);
    const lr_tensor *output = query.outputs;
    EACH_OPERAND (x, p)
        if (has_role(x, LR_FIELD_OUT))
            memcpy(x->shape, x->is_gradient ? field_of(p, x)->shape : output++->shape,
                   sizeof x->shape);
    return done;
}
