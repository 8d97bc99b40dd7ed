/* What must hold of every backward pass, stated on the op's schema alone. */
#include "harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const arrangement GUARDED = {.margin = 64};

/* The sum of each output times its incoming gradient. Scaled sums count at the scale that they have
 * in `base`, since backward treats that as a constant. */
static double loss(const problem *p, const results *r, const results *base) {
    double sum = 0;
    EACH_OPERAND (x, p) {
        if (!x->is_gradient || !x->dtype || is_output(x))
            continue;
        const operand *field = field_of(p, x);
        const float *got = r->of[field - p->operands];
        const int64_t width = x->shape[2];
        for (int64_t i = 0, count = operand_elements(x); i < count; i++) {
            double weight = ((const float *)x->values)[i];
            if (field->info.values == LR_VALUES_SCALED_SUMS) {
                const int64_t max = i + (2 - i / width % 3) * width;
                weight *= i == max ? 0 : exp((double)got[max] - base->of[field - p->operands][max]);
            }
            sum += weight * got[i];
        }
    }
    return sum;
}

static double direction(int64_t i) {
    return (uint32_t)((uint64_t)(i + 1) * 2654435761U) >> 31 ? 1 : -1;
}

/* The loss with every element of one input moved by `step`, up or down. */
static double moved_loss(const problem *p, const operand *x, double step, const results *base) {
    problem moved = forward_part(p);
    float *values = allocate(operand_elements(x), sizeof *values);
    for (int64_t i = 0; i < operand_elements(x); i++)
        values[i] = (float)(((const float *)x->values)[i] + step * direction(i));
    moved.operands[x - p->operands].values = values;
    results r;
    require(solve_by_reference(&moved, &r));
    const double value = loss(p, &r, base);
    results_free(&r);
    free(values);
    return value;
}

/* A difference of the fourth order, whose step is large enough for outputs that are rounded
 * to f32. */
static void matches_finite_differences(void **state) {
    const double step = 0x1p-8;
    problem p;
    results base;
    make_problem(*state, "", &p);
    require(solve_by_reference(&p, &base));
    EACH_OPERAND (x, &p) {
        if (!x->is_gradient || !is_output(x))
            continue;
        const operand *field = field_of(&p, x);
        const float *gradient = base.of[x - p.operands];
        double slope = 0;
        double squares = 0;
        for (int64_t i = 0; i < operand_elements(x); i++) {
            slope += gradient[i] * direction(i);
            squares += (double)gradient[i] * gradient[i];
        }
        double differences[2];
        for (int i = 0; i < 2; i++)
            differences[i] = moved_loss(&p, field, (i + 1) * step, &base) -
                             moved_loss(&p, field, -(i + 1) * step, &base);
        const double measured = (8 * differences[0] - differences[1]) / (12 * step);
        require(fabs(measured - slope) < error_bound(&p, x) * sqrt(squares) ||
                COMPLAIN("%s has the slope %g, but differences give %g", x->name, slope, measured));
    }
    results_free(&base);
    problem_free(&p);
}

/* Backward alone, without the forward's outputs, and forward without `saved`. */
static void needs_only_the_inputs(void **state) {
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    problem p;
    placement placed;
    results with_saved;
    results alone;
    make_problem(t, "", &p);
    run_checked(context, &p, GUARDED, &with_saved);

    require(place(context, &p, GUARDED, &placed));
    char *inputs = memcpy(allocate(1, p.info.args_size), placed.args, p.info.args_size);
    EACH_OPERAND (x, &p)
        if (is_output(x) && !x->is_gradient)
            memset(inputs + x->info.offset, 0, sizeof(lr_tensor));
    require_ok(lr_op_backward(context, p.op, inputs, placed.grads, NULL));
    require_ok(lr_op_forward(context, p.op, placed.args, NULL));
    require(fetch_results(&placed, &alone) && same_bits(&p, &alone, &with_saved));
    free(inputs);
    unplace(&placed);
    results_free(&alone);
    results_free(&with_saved);
    problem_free(&p);
}

static void each_gradient_comes_alone(void **state) {
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    problem p;
    results all;
    make_problem(t, "", &p);
    require(solve(context, &p, &all));
    EACH_OPERAND (wanted, &p) {
        if (!wanted->is_gradient || !is_output(wanted))
            continue;
        problem one = p;
        results got;
        EACH_OPERAND (x, &one)
            if (x->is_gradient && is_output(x) && x - one.operands != wanted - p.operands)
                x->dtype = 0;
        run_checked(context, &one, GUARDED, &got);
        require(same_bits(&one, &got, &all));
        results_free(&got);
    }
    results_free(&all);
    problem_free(&p);
}

static void an_absent_gradient_is_zero(void **state) {
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    problem p;
    make_problem(t, "", &p);
    EACH_OPERAND (x, &p) {
        if (!x->is_gradient || !x->dtype || is_output(x))
            continue;
        problem variant = p;
        operand *incoming = &variant.operands[x - p.operands];
        results zero;
        results absent;
        incoming->values = allocate(operand_elements(x), sizeof(float));
        require(solve(context, &variant, &zero));
        incoming->dtype = 0;
        run_checked(context, &variant, GUARDED, &absent);
        require(within_bounds(&p, &absent, &zero));
        free(incoming->values);
        results_free(&zero);
        results_free(&absent);
    }
    problem_free(&p);
}

/* As the gradient of a sum comes: one element, with every stride 0. */
static void takes_a_broadcast_gradient(void **state) {
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    problem p;
    placement placed;
    results repeated;
    results broadcast;
    make_problem(t, "", &p);
    require(place(context, &p, GUARDED, &placed));
    EACH_OPERAND (x, &p) {
        if (!x->is_gradient || !x->dtype || is_output(x))
            continue;
        memset(placed_view(&placed, x)->strides, 0, sizeof x->shape);
        for (int64_t i = 1, count = operand_elements(x); i < count; i++)
            ((float *)x->values)[i] = ((float *)x->values)[0];
    }
    require_ok(run_passes(&placed, NULL));
    require(fetch_results(&placed, &broadcast) && solve(context, &p, &repeated));
    require(same_bits(&p, &broadcast, &repeated));
    unplace(&placed);
    results_free(&repeated);
    results_free(&broadcast);
    problem_free(&p);
}

void add_gradient_tests(void) {
#define ADD(function) add_cases(function, #function, *table, (*table)->samples)
    for (const case_table *const *table = case_tables; *table; table++) {
        problem p;
        problem_start(&p, (*table)->op);
        if (!p.info.has_backward)
            continue;
        add_test(matches_finite_differences,
                 (trial){targets, *table, (*table)->samples, LR_F32, "", false},
                 "%s/matches_finite_differences", (*table)->op);
        ADD(needs_only_the_inputs);
        ADD(each_gradient_comes_alone);
        ADD(an_absent_gradient_is_zero);
        ADD(takes_a_broadcast_gradient);
    }
}
