/* The measure of error itself: what it must not let pass. */
#include "harness.h"

#include <stdlib.h>

/* So many tokens and heads that one of either is lost in the error of a whole tensor. */
#define MANY "gated_delta bf16 key_dim=8 value_dim=8 key_heads=1 state_out "

static void require_verdict(const char *words, const char *name, int64_t first, int64_t count,
                            const char *culprit) {
    problem p;
    results got;
    results want;
    require(problem_from_words(&p, words, true) && solve_by_reference(&p, &got) &&
            solve_by_reference(&p, &want));
    const operand *x = find_operand(&p, name);
    float *values = got.of[x - p.operands];
    memset(values + first, 0, (size_t)count * sizeof *values);
    assert_true(output_error(&p, x, values, &want) < error_bound(&p, x));
    const verdict v = judge(&p, &got, &want);
    assert_string_equal(v.name, culprit);
    assert_true(v.error > v.bound);
    results_free(&got);
    results_free(&want);
    problem_free(&p);
}

static void a_zeroed_token_fails(void **state) {
    (void)state;
    enum { TOKEN = 2 * 8 };
    const char *words = MANY "heads=2 batch=100 time=400";
    require_verdict(words, "out", (int64_t)777 * TOKEN, TOKEN, "out, token 777");
    require_verdict(words, "grad.v", (int64_t)1234 * TOKEN, TOKEN, "grad.v, token 1234");
}

static void a_zeroed_head_fails(void **state) {
    (void)state;
    enum { HEAD = 8 * 8 };
    require_verdict(MANY "heads=40000 time=2", "state_out", (int64_t)99 * HEAD, HEAD,
                    "state_out, head 99");
}

static double bound_of_out(const char *words) {
    problem p;
    require(problem_from_words(&p, words, false));
    const double bound = error_bound(&p, find_operand(&p, "out"));
    problem_free(&p);
    return bound;
}

static void only_similar_keys_and_large_beta_have_wider_bounds(void **state) {
    (void)state;
#define KEYS "gated_delta time=50 key_heads=2 heads=2 key_dim=64 value_dim=8 "
    assert_true(bound_of_out(KEYS "bf16 k=cosine:0.7") == 0.01);
    assert_true(bound_of_out(KEYS "bf16 k=cosine:0.9") == 0.02);
    assert_true(bound_of_out(KEYS "bf16 k=cosine:1 beta=0:2") == 0.03);
    assert_true(bound_of_out(KEYS "bf16 k=cosine:1 beta=0:2 algorithm=recurrent") == 0.01);
    assert_true(bound_of_out(KEYS "f32 k=cosine:1 beta=0:2") == 2e-5);
}

void add_accuracy_tests(void) {
#define ADD(function) add_test(function, (trial){0}, "accuracy/" #function)
    ADD(a_zeroed_token_fails);
    ADD(a_zeroed_head_fails);
    ADD(only_similar_keys_and_large_beta_have_wider_bounds);
}
