/* linrec selftest: every op, in every type, against the reference. */
#include "commands.h"
#include "placement.h"
#include "presets.h"
#include "shape.h"

#include <stdio.h>

static bool passes(lr_context *context, int index, int32_t act) {
    char words[512] = "";
    append(words, sizeof words, "%s %s", selftest_cases[index], lr_dtype_name(act));
    problem p;
    results got = {0};
    results want = {0};
    bool passed = problem_from_words(&p, words, true) && solve(context, &p, &got) &&
                  solve_by_reference(&p, &want);
    if (passed) {
        const verdict v = judge(&p, &got, &want);
        passed = v.error <= v.bound;
        printf("%-14s %2d %-4s  %-16s error %.2e, bound %.2e: %s\n", p.info.name, index + 1,
               lr_dtype_name(act), v.name, v.error, v.bound, passed ? "ok" : "FAILED");
    } else {
        printf("%s: FAILED: %s\n", words, complaint());
    }
    fflush(stdout);
    results_free(&got);
    results_free(&want);
    problem_free(&p);
    return passed;
}

int command_selftest(int argc, char **argv) {
    const int refused = refuse_arguments(argc, argv);
    if (refused >= 0)
        return refused;
    lr_context *context;
    if (!ok(lr_context_create(NULL, &context)))
        return give_up(EXIT_FAILED);
    lr_context_info info = {.size = sizeof info};
    lr_context_describe(context, &info);
    print_version();
    print_device(&info);

    int counts[2] = {0, 0};
    for (int i = 0; selftest_cases[i]; i++)
        for (int32_t act = LR_F32; act <= LR_BF16; act++)
            counts[passes(context, i, act)]++;
    print_device(&info);
    printf("%d passed, %d failed\n", counts[true], counts[false]);
    lr_context_destroy(context);
    set_complaint("the self-test failed");
    return counts[false] ? give_up(EXIT_FAILED) : 0;
}
