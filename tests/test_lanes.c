/* The CPU's vectors: those that a row only partly fills, and their rounding to 16 bits. */
#include "harness.h"

#include <math.h>

static void step_once(lr_context *context, const char *sizes, const char *order, problem *p,
                      results *r) {
    char words[256] = "";
    append(words, sizeof words, "%s batch=2 time=1 in_place %s", sizes, order);
    require(problem_from_words(p, words, false));
    run_checked(context, p, (arrangement){.margin = 16, .padding = 1}, r);
}

static void check_step(lr_context *context, const char *sizes) {
    problem p[2];
    results got[2];
    results want;
    step_once(context, sizes, "", &p[0], &got[0]);
    step_once(context, sizes, "transposed", &p[1], &got[1]);
    require(solve_by_reference(p, &want));
    require((within_bounds(p, got, &want) && same_bits(p, &got[0], &got[1])) ||
            COMPLAIN("%s: %s", sizes, complaint()));
    results_free(&want);
    for (int order = 0; order < 2; order++) {
        results_free(&got[order]);
        problem_free(&p[order]);
    }
}

/* Both sizes leave every remainder by 16, and the columns pass a whole strip. */
static void pools_of_any_size_step_alike_in_both_orders(void **state) {
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    const char *type = lr_dtype_name(t->act);
    for (int keys = 2; keys < 35; keys++) {
        const int columns = 5 * keys - 9;
        char sizes[2][128] = {""};
        append(sizes[0], sizeof sizes[0],
               "gated_delta %s state=%s key_heads=1 heads=2 key_dim=%d value_dim=%d", type, type,
               keys, columns);
        append(sizes[1], sizeof sizes[1],
               "ssd %s state=%s groups=1 heads=2 state_dim=%d head_dim=%d", type, type, keys,
               columns);
        check_step(context, sizes[0]);
        check_step(context, sizes[1]);
    }
}

/* A step moves the newer entry of a filter's state to the older, and only converts it. */
static void bf16_rounds_to_even_and_keeps_a_nan(void **state) {
    static const uint32_t before_and_after[][2] = {
        {0x3f808000, 0x3f800000}, {0x3f818000, 0x3f820000}, {0x3f808001, 0x3f810000},
        {0xbf817fff, 0xbf810000}, {0x7f7fffff, 0x7f800000}, {0xff800000, 0xff800000},
        {0x7fffffff, 0x7fc00000}, {0xffffffff, 0x7fc00000}, {0x7f800001, 0x7fc00000}};
    float values[COUNT_OF(before_and_after)][2];
    memcpy(values, before_and_after, sizeof values);
    for (int transposed = 0; transposed < 2; transposed++) {
        char words[128] = "causal_conv time=1 channels=47 width=3 state_in=f32 state_out=bf16";
        append(words, sizeof words, "%s", transposed ? " transposed" : "");
        problem p;
        results got;
        require(problem_from_words(&p, words, false));
        float (*in)[2] = find_operand(&p, "state_in")->values;
        for (int c = 0; c < 47; c++)
            in[c][1] = values[c % COUNT_OF(values)][0];
        require(solve(target_context(((const trial *)*state)->target), &p, &got));
        const float (*out)[2] = (void *)got.of[find_operand(&p, "state_out") - p.operands];
        for (int c = 0; c < 47; c++) {
            const float want = values[c % COUNT_OF(values)][1];
            assert_true(isnan(want) ? isnan(out[c][0]) : out[c][0] == want);
        }
        results_free(&got);
        problem_free(&p);
    }
}

/* More channels than a tile, even on each of two threads. The tokens leave every remainder by a
 * tile. */
static void filters_of_every_width_cross_tiles(void **state) {
    const trial *t = *state;
    for (int width = 1; width <= 16; width++) {
        char words[128] = "";
        problem p;
        append(words, sizeof words,
               "causal_conv %s bias silu shuffled channels=301 width=%d time=%d",
               lr_dtype_name(t->act), width, 31 + width);
        require(problem_from_words(&p, words, false));
        check_against_reference(target_context(t->target), &p);
        problem_free(&p);
    }
}

void add_lane_tests(void) {
    static const int32_t types[] = {LR_F32, LR_F16, LR_BF16};
    for (const target *t = targets; t->name; t++) {
        if (strcmp(t->backend, "cpu") != 0)
            continue;
        for (int i = 0; i < COUNT_OF(types); i++) {
            add_test(pools_of_any_size_step_alike_in_both_orders, (trial){t, .act = types[i]},
                     "lanes/pools_of_any_size_step_alike_in_both_orders/%s",
                     lr_dtype_name(types[i]));
            add_test(filters_of_every_width_cross_tiles, (trial){t, .act = types[i]},
                     "lanes/filters_of_every_width_cross_tiles/%s", lr_dtype_name(types[i]));
        }
        add_test(bf16_rounds_to_even_and_keeps_a_nan, (trial){.target = t},
                 "lanes/bf16_rounds_to_even_and_keeps_a_nan");
    }
}
