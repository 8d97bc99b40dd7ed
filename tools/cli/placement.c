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

/* A descriptor with its size and options set. */
static void *new_args(const problem *p) {
    char *args = allocate(1, p->info.args_size);
    memcpy(args, &p->info.args_size, sizeof p->info.args_size);
    EACH_OPERAND (x, p)
        if (has_role(x, LR_FIELD_OPTION))
            memcpy(args + x->info.offset, &x->option, sizeof x->option);
    return args;
}

/* Sets a view's strides and offset, and returns the elements of its buffer. */
static int64_t lay_out(lr_tensor *view, arrangement how, bool transposed) {
    int64_t stride = 1;
    int64_t first = how.margin;
    for (int from_fastest = 0; from_fastest < view->rank; from_fastest++) {
        const int place = transposed && from_fastest < 2 ? 1 - from_fastest : from_fastest;
        const int axis = how.reversed ? place : view->rank - 1 - place;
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
    const int32_t dtype = how.widened && x->info.type != LR_TYPE_INDEX ? LR_F32 : x->dtype;
    if (!ok(lr_tensor_wrap(NULL, LR_MEMORY_HOST, dtype, x->info.rank, x->shape, view)))
        return false;
    const int64_t elements = lay_out(view, how, p->transposed && has_role(x, LR_FIELD_STATE));
    lr_tensor *buffer = &placed->buffers[x - p->operands];
    if (!ok(lr_tensor_alloc(placed->context, dtype, 1, &elements, buffer)))
        return false;
    view->data = buffer->data;
    view->memory = buffer->memory;
    if ((!x->values || elements > operand_elements(x)) && !fill_with_nan(placed->context, buffer))
        return false;
    const lr_tensor values = operand_view(x, x->values);
    return !x->values || ok(lr_tensor_copy(placed->context, view, &values, NULL));
}

bool place(lr_context *context, const problem *p, arrangement how, placement *placed) {
    *placed = (placement){.context = context, .problem = p, .args = new_args(p)};
    EACH_OPERAND (x, p)
        if (x->dtype && !place_operand(placed, x, how))
            return COMPLAIN("%s: %s", x->info.name, complaint());
    return true;
}

void unplace(placement *placed) {
    for (int i = 0; i < MAX_OPERANDS; i++)
        lr_tensor_free(placed->context, &placed->buffers[i]);
    free(placed->args);
    placed->args = NULL;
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
    const bool done = place(context, p, how, &placed) &&
                      ok(lr_op_forward(context, p->op, placed.args, NULL)) &&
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

verdict judge(const problem *p, const results *got, const results *want) {
    verdict worst = {"", -1, 1};
    EACH_OPERAND (x, p) {
        const ptrdiff_t i = x - p->operands;
        if (!is_output(x))
            continue;
        const verdict v = {x->info.name,
                           relative_error(got->of[i], want->of[i], operand_elements(x)),
                           error_bound(p, x)};
        if (v.error / v.bound > worst.error / worst.bound)
            worst = v;
    }
    return worst;
}

bool shape_outputs(problem *p) {
    void *args = new_args(p);
    bool done = reference_context() != NULL;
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
            memcpy(x->shape, output++->shape, sizeof x->shape);
    return done;
}
