/* What should become of a problem whose offsets or slots are out of range. */
#include "harness.h"

#include <stdlib.h>

static int64_t time_of(const problem *p) {
    return p->operands[0].shape[1];
}

static int64_t slots_of(const problem *p) {
    EACH_OPERAND (x, p)
        if (is_pool(x))
            return x->shape[0];
    return INT64_MAX;
}

/* What the kernels make of index i, given what they made of the one before it. */
static int64_t bounded(const problem *p, const operand *x, int64_t i, int64_t before) {
    const int64_t value = ((const int64_t *)x->values)[i];
    if (strstr(x->name, "slots"))
        return value < slots_of(p) ? value : -1;
    if (x->info.purpose != LR_PURPOSE_SEQ_OFFSETS)
        return value;
    return value < before ? before : value > time_of(p) ? time_of(p) : value;
}

const char *first_bad_index(const problem *p) {
    EACH_OPERAND (x, p)
        for (int64_t i = 0, before = 0; is_index(x) && i < operand_elements(x); i++) {
            before = bounded(p, x, i, before);
            if (before != ((const int64_t *)x->values)[i])
                return x->name;
        }
    return NULL;
}

void solve_with_bounded_indices(const problem *p, results *r) {
    problem valid = *p;
    EACH_OPERAND (x, &valid) {
        if (!is_index(x))
            continue;
        int64_t *values = allocate(operand_elements(x), sizeof *values);
        for (int64_t i = 0; i < operand_elements(x); i++)
            values[i] = bounded(p, x, i, i ? values[i - 1] : 0);
        x->values = values;
    }
    require(solve_by_reference(&valid, r));
    EACH_OPERAND (x, &valid)
        if (is_index(x))
            free(x->values);
}

void require_index_refusal(lr_context *context, const problem *p) {
    placement placed;
    results before;
    results after;
    require(place(context, p, (arrangement){0}, &placed) && fetch_results(&placed, &before));
    require_refusal(run_passes(&placed, NULL), LR_ERROR_INVALID, first_bad_index(p));
    require(fetch_results(&placed, &after) && same_bits(p, &before, &after));
    results_free(&before);
    results_free(&after);
    unplace(&placed);
}

void run_with_bad_indices(const placement *placed, const lr_call *call) {
    const problem *p = placed->problem;
    lr_context *context = placed->context;
    require_ok(lr_op_forward(context, p->op, placed->args, call));
    require_refusal(lr_synchronize(context, NULL), LR_ERROR_INVALID, "in an earlier call");
    if (!p->trains)
        return;
    require_ok(lr_op_backward(context, p->op, placed->args, placed->grads, call));
    require_refusal(lr_synchronize(context, NULL), LR_ERROR_INVALID, "in an earlier call");
}
