/* Every case of every op, on every target, against the reference. */
#include "harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Targets follow each other for one case and type, so the last answer is the only one to keep. */
static struct {
    const test_case *test_case;
    int32_t act;
    problem problem;
    results answer;
} last;

static void forget(void) {
    problem_free(&last.problem);
    results_free(&last.answer);
    last.test_case = NULL;
}

static void recall(const trial *t) {
    if (last.test_case == t->test_case && last.act == t->act)
        return;
    forget();
    make_problem(t, "", &last.problem);
    solve_with_bounded_indices(&last.problem, &last.answer);
    EACH_OPERAND (x, &last.problem) {
        const float *values = last.answer.of[x - last.problem.operands];
        for (int64_t i = 0, count = values ? operand_elements(x) : 0; i < count; i++)
            require(isfinite(values[i]) || COMPLAIN("the reference's %s is not finite", x->name));
    }
    last.test_case = t->test_case;
    last.act = t->act;
}

static bool is_stored_to(const problem *p, int64_t slot) {
    const operand *offsets = find_operand(p, "seq_offsets");
    EACH_OPERAND (x, p) {
        const bool stores = strstr(x->name, "slots_out") || !strcmp(x->name, "snapshot_slots");
        for (int64_t i = 0; stores && is_index(x) && i < operand_elements(x); i++)
            if (((const int64_t *)x->values)[i] == slot)
                return true;
    }
    return !find_operand(p, "slots_out")->dtype &&
           slot < (offsets->dtype ? offsets->shape[0] - 1 : p->operands[0].shape[0]);
}

static void check_other_slots(const problem *p, const results *got) {
    EACH_OPERAND (x, p) {
        if (!is_output(x) || !has_role(x, LR_FIELD_STATE))
            continue;
        const float *before = p->in_place ? x[-1].values : x->values;
        for (int64_t slot = 0; slot < x->shape[0]; slot++) {
            const int64_t row = operand_elements(x) / x->shape[0];
            if (!is_stored_to(p, slot))
                assert_memory_equal(got->of[x - p->operands] + slot * row, before + slot * row,
                                    (size_t)row * sizeof(float));
        }
    }
}

static void matches_the_reference(void **state) {
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    recall(t);
    if (first_bad_index(&last.problem) && is_on_host(context)) {
        require_index_refusal(context, &last.problem);
        return;
    }
    /* Without margins, the memory checkers that run the tiny tier see every stray read. */
    const arrangement how = {.margin = largest_tier(NULL) == TINY ? 0 : 64};
    results got;
    run_checked(context, &last.problem, how, &got);
    require(within_bounds(&last.problem, &got, &last.answer));
    check_other_slots(&last.problem, &got);
    results_free(&got);
}

static void every_op_has_cases(void **state) {
    (void)state;
    int index = 0;
    for (; case_tables[index]; index++)
        assert_ptr_equal(lr_op_find(case_tables[index]->op), lr_op_at(index));
    assert_null(lr_op_at(index));
}

void add_op_tests(void) {
    atexit(forget);
    add_test(every_op_has_cases, (trial){0}, "every_op_has_cases");
    for (const case_table *const *table = case_tables; *table; table++)
        add_cases(matches_the_reference, "case", *table, (*table)->cases);
}
