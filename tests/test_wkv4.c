/* wkv4 beside keys so large that adding the decay to them changes nothing. Its results depend only
 * on differences of keys, which gives answers that no reference has to be trusted for. */
#include "harness.h"

#include <float.h>
#include <math.h>

static void solve_words(lr_context *context, const char *words, float key, problem *p, results *r) {
    require(problem_from_words(p, words, true));
    const operand *k = find_operand(p, "k");
    for (int64_t i = 0; i < operand_elements(k); i++)
        ((float *)k->values)[i] = key;
    require(solve(context, p, r));
}

static void equal_keys_of_any_size_agree(void **state) {
    static const char words[] = "wkv4 time=300 channels=5 log_decay=-2:0";
    static const float keys[] = {1e4F, -1e8F, 1e30F, FLT_MAX, -FLT_MAX};
    lr_context *context = target_context(((const trial *)*state)->target);
    problem p;
    results plain;
    solve_words(context, words, 0, &p, &plain);
    for (int i = 0; i < COUNT_OF(keys); i++) {
        problem moved;
        results got;
        solve_words(context, words, keys[i], &moved, &got);
        require(within_bounds(&p, &got, &plain) ||
                COMPLAIN("keys of %g: %s", keys[i], complaint()));
        results_free(&got);
        problem_free(&moved);
    }
    results_free(&plain);
    problem_free(&p);
}

/* A key of 1e30 outweighs what follows for 1e30 steps, however many calls those take. */
static void a_huge_key_is_remembered(void **state) {
    lr_context *context = target_context(((const trial *)*state)->target);
    problem p;
    require(problem_from_words(&p, "wkv4 time=300 channels=1 log_decay=-1:-1 in_place", false));
    float *pool = find_operand(&p, "state_in")->values;
    memcpy(pool, (float[]){0.75F, 1, 1e30F}, 3 * sizeof *pool);
    placement placed;
    require(place(context, &p, (arrangement){0}, &placed));
    for (int call = 0; call < 4; call++) {
        results got;
        require_ok(run_passes(&placed, NULL));
        require(fetch_results(&placed, &got));
        for (int t = 0; t < 300; t++)
            assert_true(fabsf(got.of[find_operand(&p, "out") - p.operands][t] - 0.75F) < 1e-6F);
        results_free(&got);
    }
    unplace(&placed);
    problem_free(&p);
}

void add_wkv4_tests(void) {
    for (const target *t = targets; t->name; t++) {
        add_test(equal_keys_of_any_size_agree, (trial){.target = t},
                 "wkv4/equal_keys_of_any_size_agree");
        add_test(a_huge_key_is_remembered, (trial){.target = t}, "wkv4/a_huge_key_is_remembered");
    }
}
