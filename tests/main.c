/* linrec_tests [PATTERN [--list | --shard I N]]: runs or lists the tests, or those whose names
 * match a shell pattern, or every Nth of those from the Ith on. linrec_tests --words "OP WORD..."
 * checks one problem, in the words of shape.h. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier): for FNM_EXTMATCH */
#include "harness.h"

#include <fnmatch.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_TESTS = 16384, EXIT_SKIPPED = 77 };

extern const case_table gated_delta_cases, selective_scan_cases, wkv4_cases, token_shift_cases,
    ssd_cases, causal_conv_cases, rms_norm_cases, linear_cases, mamba2_cases,
    gated_delta_mixer_cases, gated_linear_cases;
const case_table *const case_tables[] = {
    &gated_delta_cases, &selective_scan_cases,    &wkv4_cases,         &token_shift_cases,
    &ssd_cases,         &causal_conv_cases,       &rms_norm_cases,     &linear_cases,
    &mamba2_cases,      &gated_delta_mixer_cases, &gated_linear_cases, NULL};

const target targets[] = {
    {"reference", "reference", NULL, NULL, false, NULL},
    {"cpu", "cpu", NULL, NULL, true, NULL},
#if defined(__x86_64__)
    {"cpu-dots", "cpu", "LINREC_CPU_ISA", "avx512-bf16", false,
     "gated_delta gated_linear ssd linear"},
    {"cpu-avx2", "cpu", "LINREC_CPU_ISA", "avx2", false, NULL},
#endif
    {"cpu-generic", "cpu", "LINREC_CPU_ISA", "generic", false, NULL},
    {"cuda", "cuda", NULL, NULL, true, NULL},
    {"cuda-sm80", "cuda", "LINREC_CUDA_ISA", "sm_80", true, "gated_delta gated_linear ssd"},
    {"cuda-99k", "cuda", "LINREC_CUDA_SHARED_KIB", "99", true, NULL},
    {"opencl", "opencl", NULL, NULL, true, NULL},
    {NULL, NULL, NULL, NULL, false, NULL},
};

static lr_context *contexts[COUNT_OF(targets)];
static const char *pattern = "*";
static int64_t shard;
static int64_t shards = 1;
static int matched;
static int test_count;
static struct CMUnitTest tests[MAX_TESTS];
typedef struct {
    trial trial; /* first, as it is what cmocka hands a test */
    char name[128];
} entry;
static entry entries[MAX_TESTS];
static char overdue[256]; /* what to say if the running test does not end */

static bool lists(const char *variable, const char *backend) {
    char list[256] = "";
    char *rest;
    append(list, sizeof list, "%s", getenv(variable) ? getenv(variable) : "");
    for (char *item = strtok_r(list, ",", &rest); item; item = strtok_r(NULL, ",", &rest))
        if (is_word(item, backend))
            return true;
    return false;
}

static bool is_wanted(const target *t) {
    return !getenv("LINREC_TEST_BACKENDS") || lists("LINREC_TEST_BACKENDS", t->backend);
}

const target *target_named(const char *name) {
    const target *t = targets;
    while (strcmp(t->name, name) != 0)
        t++;
    return t;
}

tier largest_tier(const target *t) {
    static const char *const names[] = {"tiny", "paths", "full", "huge", "wide", "vast"};
    const char *name = getenv("LINREC_TEST_TIER");
    for (tier named = TINY; name && named <= VAST; named++)
        if (is_word(name, names[named]))
            return named;
    if (name && *name) {
        fprintf(stderr,
                "LINREC_TEST_TIER is \"%s\", but must be tiny, paths, full, huge, wide or vast\n",
                name);
        exit(2);
    }
    /* PoCL takes seconds to build each program, and larger cases need many more of them. */
    if (t && !strcmp(t->backend, "opencl"))
        return PATHS;
    return t && !strcmp(t->backend, "cuda") ? WIDE : HUGE;
}

static bool open_target(const target *t, int threads, lr_context **context) {
    const lr_context_options options = {
        .size = sizeof options, .backend = t->backend, .threads = threads};
    if (t->setting)
        setenv(t->setting, t->value, 1);
    const bool opened = ok(lr_context_create(&options, context));
    if (t->setting)
        unsetenv(t->setting);
    return opened;
}

lr_context *new_context(const target *t, int threads) {
    lr_context *context;
    require(open_target(t, threads, &context));
    return context;
}

lr_context *target_context(const target *t) {
    if (!contexts[t - targets])
        skip();
    return contexts[t - targets];
}

/* One test that shows each target, and is skipped or fails if that is missing. */
static void is_present(void **state) {
    const target *t = ((const trial *)*state)->target;
    lr_context *context;
    const bool opened = open_target(t, 0, &context);
    require(opened || !lists("LINREC_TEST_REQUIRE", t->backend));
    if (!opened) {
        print_message("%s\n", complaint());
        skip();
    }
    lr_context_info info = {.size = sizeof info};
    require_ok(lr_context_describe(context, &info));
    assert_string_equal(info.backend, t->backend);
    print_message("%s\n", info.description);
    lr_context_destroy(context);
}

/* The FMA kernels would pass any test in the place of kernels that had failed the gate. */
static void passed_its_gate(void **state) {
    lr_context_info info = {.size = sizeof info};
    require_ok(lr_context_describe(target_context(((const trial *)*state)->target), &info));
    static const char *const signs[] = {"failed", "self-test", "emulating"};
    for (int i = 0; i < COUNT_OF(signs); i++)
        require(!strstr(info.description, signs[i]) || COMPLAIN("%s", info.description));
}

static void give_up_waiting(int signal) {
    (void)signal;
    _exit(write(STDERR_FILENO, overdue, (unsigned)strlen(overdue)) < 0 ? 2 : 1);
}

static int start_time_limit(void **state) {
    const char *given = getenv("LINREC_TEST_SECONDS");
    int64_t seconds = largest_tier(NULL) == VAST ? 3600 : 300;
    if (given && !(parse_integer(given, &seconds) && seconds > 0 && seconds <= INT32_MAX))
        fail_msg("LINREC_TEST_SECONDS is \"%s\", but must be a positive whole number", given);
    snprintf(overdue, sizeof overdue, "[  FAILED  ] %s did not end within %lld s\n",
             ((const entry *)*state)->name, (long long)seconds);
    signal(SIGALRM, give_up_waiting);
    alarm((unsigned)seconds);
    return 0;
}

void add_test(CMUnitTestFunction function, trial t, const char *format, ...) {
    if (t.target &&
        (!is_wanted(t.target) || (!contexts[t.target - targets] && function != is_present)))
        return;
    if (t.target && t.target->ops && t.table && !strstr(t.target->ops, t.table->op))
        return;
    if (test_count == MAX_TESTS)
        abort();
    char *name = entries[test_count].name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof entries->name, format, arguments);
    va_end(arguments);
    if (t.target)
        append(name, sizeof entries->name, "/%s", t.target->name);
    if (function != is_present && function != passed_its_gate &&
        (fnmatch(pattern, name, FNM_EXTMATCH) || matched++ % shards != shard))
        return;
    entries[test_count].trial = t;
    tests[test_count] =
        (struct CMUnitTest){name, function, start_time_limit, NULL, &entries[test_count].trial};
    test_count++;
}

static int32_t named_type(const char *words) {
    char first[8] = "";
    append(first, sizeof first, "%.*s", (int)strcspn(words, " "), words);
    return parse_float_type(first);
}

/* A property takes many calls, and OpenCL's are slow without a GPU. So its smaller tiers leave the
 * other types to the cases. */
static bool takes_type(const target *t, const test_case *c, bool is_sample, int32_t act) {
    if (named_type(c->words))
        return act == named_type(c->words);
    return act == LR_BF16 || !is_sample || strcmp(t->backend, "opencl") != 0 ||
           largest_tier(t) >= FULL;
}

void add_cases_on(const char *backend, CMUnitTestFunction function, const char *what,
                  const case_table *table, const test_case *list) {
    for (const test_case *c = list; c->name; c++)
        for (int32_t act = LR_F32; act <= LR_BF16; act++)
            for (const target *t = targets; t->name; t++)
                if ((!backend || !strcmp(t->backend, backend)) &&
                    takes_type(t, c, list == table->samples, act) && c->tier <= largest_tier(t) &&
                    (c->tier < HUGE || t->takes_huge) && (c->tier == TINY || t != targets))
                    add_test(function, (trial){t, table, c, act, "", false}, "%s/%s/%s/%s",
                             table->op, what, c->name, lr_dtype_name(act));
}

void add_cases(CMUnitTestFunction function, const char *what, const case_table *table,
               const test_case *list) {
    add_cases_on(NULL, function, what, table, list);
}

static void words_match_the_reference(void **state) {
    const trial *t = *state;
    problem p;
    require(problem_from_words(&p, t->test_case->words, true));
    check_against_reference(target_context(t->target), &p);
    problem_free(&p);
}

static void add_words_test(const test_case *c) {
    for (const target *t = targets; t->name; t++)
        add_test(words_match_the_reference, (trial){.target = t, .test_case = c}, "words");
}

/* A cap on the CPU's instruction set may give the same code as another target already has. */
static void drop_if_repeated(const target *t) {
    lr_context **context = &contexts[t - targets];
    lr_context_info own = {.size = sizeof own};
    lr_context_info other = {.size = sizeof other};
    for (lr_context **earlier = contexts; earlier < context && *context; earlier++)
        if (*earlier && !strcmp(t->backend, "cpu") && ok(lr_context_describe(*context, &own)) &&
            ok(lr_context_describe(*earlier, &other)) &&
            !strcmp(own.description, other.description)) {
            lr_context_destroy(*context);
            *context = NULL;
        }
}

int main(int argc, char **argv) {
    test_case words = {"words", TINY, NULL, 0};
    if (argc == 3 && !strcmp(argv[1], "--words"))
        words.words = argv[2];
    else if (argc > 1)
        pattern = argv[1];
    if (argc > 2 && !strcmp(argv[2], "--shard") &&
        !(argc == 5 && parse_integer(argv[3], &shard) && parse_integer(argv[4], &shards) &&
          shard >= 0 && shard < shards)) {
        fputs("--shard takes an index from 0, and then the count of shards\n", stderr);
        return 2;
    }
    for (const target *t = targets; t->name; t++) {
        if (is_wanted(t))
            open_target(t, 0, &contexts[t - targets]);
        drop_if_repeated(t);
        add_test(is_present, (trial){.target = t}, "present");
    }
    if (words.words)
        add_words_test(&words);
    else
        add_all_tests();
    add_test(passed_its_gate, (trial){.target = target_named("opencl")}, "passed_its_gate");

    const bool listing = argc > 2 && !strcmp(argv[2], "--list");
    for (int i = 0; listing && i < test_count; i++)
        puts(tests[i].name);
    const int failed =
        listing ? 0 : _cmocka_run_group_tests("linrec", tests, (size_t)test_count, NULL, NULL);
    bool any_present = false;
    for (int i = 0; i < COUNT_OF(contexts); i++) {
        any_present |= contexts[i] != NULL;
        lr_context_destroy(contexts[i]);
    }
    return failed ? 1 : any_present ? 0 : EXIT_SKIPPED;
}
