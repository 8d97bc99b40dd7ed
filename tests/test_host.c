/* The process around the library: its threads, its forks and its floating-point mode. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier): for feenableexcept */
#include "harness.h"

#include <fenv.h>
#include <float.h>
#include <omp.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 3, MAX_OPS = 16, CHILD_SECONDS = 60 };

/* With more threads than the machine may have cores. */
static lr_context *crowded_context(const target *t, int threads) {
    const int usual = omp_get_max_threads();
    omp_set_num_threads(threads);
    lr_context *context = new_context(t, 0);
    omp_set_num_threads(usual);
    return context;
}

/* Every op's first sample, and what a context gave for it. */
typedef struct {
    const target *target;
    int count;
    problem problems[MAX_OPS];
    results answers[MAX_OPS];
} lesson;

static void learn(const target *t, lr_context *context, lesson *l) {
    l->target = t;
    for (l->count = 0; case_tables[l->count]; l->count++) {
        const case_table *table = case_tables[l->count];
        problem *p = &l->problems[l->count];
        make_problem(&(trial){t, table, table->samples, LR_F32, "", false}, "", p);
        require(solve(context, p, &l->answers[l->count]));
    }
}

/* Asserts nothing, so that other threads and processes can call it. */
static bool repeats(lr_context *context, const lesson *l) {
    bool same = true;
    for (int i = 0; i < l->count && same; i++) {
        results got;
        same = solve(context, &l->problems[i], &got) &&
               same_bits(&l->problems[i], &got, &l->answers[i]);
        results_free(&got);
    }
    return same;
}

static bool repeats_in_a_new_context(const char *backend, const lesson *l) {
    const lr_context_options options = {.size = sizeof options, .backend = backend};
    lr_context *context;
    const bool same = ok(lr_context_create(&options, &context)) && repeats(context, l);
    lr_context_destroy(context);
    if (!same)
        print_error("%s\n", complaint());
    return same;
}

static void forget(lesson *l) {
    for (int i = 0; i < l->count; i++) {
        problem_free(&l->problems[i]);
        results_free(&l->answers[i]);
    }
}

static void *repeat_on_this_thread(void *shared) {
    const lesson *l = shared;
    return repeats_in_a_new_context(l->target->backend, l) ? shared : NULL;
}

static void contexts_run_at_once(void **state) {
    static lesson l;
    const target *t = ((const trial *)*state)->target;
    pthread_t threads[THREADS];
    void *outcomes[THREADS];
    learn(t, target_context(t), &l);
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, repeat_on_this_thread, &l), 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], &outcomes[i]);
    for (int i = 0; i < THREADS; i++)
        assert_non_null(outcomes[i]);
    forget(&l);
}

static void one_head_on_many_threads(void **state) {
    static const char *const counts[] = {"key_heads=", "heads=", "groups="};
    const trial *t = *state;
    char words[128] = "";
    problem p;
    append(words, sizeof words, "%s", has_sequences(t->table) ? "packed=700" : "time=700");
    for (int i = 0; i < COUNT_OF(counts); i++)
        if (strstr(t->test_case->words, counts[i]))
            append(words, sizeof words, " %s1", counts[i]);
    if (strstr(t->test_case->words, "share="))
        append(words, sizeof words, " share=1");
    make_problem(t, words, &p);
    lr_context *many = crowded_context(t->target, 37);
    lr_context *one = new_context(t->target, 1);
    results got;
    results want;
    run_checked(many, &p, (arrangement){.margin = 64}, &got);
    require(solve(one, &p, &want) && same_bits(&p, &got, &want));
    results_free(&got);
    results_free(&want);
    problem_free(&p);
    lr_context_destroy(many);
    lr_context_destroy(one);
}

/* ---- Forks ---- */

#ifndef _WIN32
typedef bool child_function(lr_context *inherited, const lesson *l, int more_forks);

/* A hang ends with the alarm. */
static bool in_a_child(child_function *work, lr_context *context, const lesson *l, int more_forks) {
    const pid_t child = fork();
    if (!child) {
        alarm(CHILD_SECONDS);
        _exit(!work(context, l, more_forks));
    }
    int status = -1;
    waitpid(child, &status, 0);
    return !status || COMPLAIN("the child %s", WIFSIGNALED(status) ? "hung or died" : "failed");
}

static bool computes(lr_context *inherited, const lesson *l, int more_forks) {
    omp_set_num_threads(THREADS);
    return repeats(inherited, l) && repeats_in_a_new_context("cpu", l) &&
           (!more_forks || in_a_child(computes, inherited, l, more_forks - 1));
}

static void a_child_computes(void **state) {
    static lesson l;
    const target *t = ((const trial *)*state)->target;
    lr_context *context = crowded_context(t, THREADS);
    learn(t, context, &l);
    require(in_a_child(computes, context, &l, 1) && repeats(context, &l));
    forget(&l);
    lr_context_destroy(context);
}

static bool is_refused(lr_context *inherited, const lesson *l, int more_forks) {
    (void)more_forks;
    static const char CAUSE[] = "before a fork";
    lr_context_options options = {.size = sizeof options, .backend = l->target->backend};
    lr_context *context;
    lr_context_info info = {.size = sizeof info};
    const bool refuses =
        !repeats(inherited, l) && strstr(complaint(), CAUSE) &&
        refused(lr_synchronize(inherited, NULL), LR_ERROR_UNAVAILABLE, CAUSE) &&
        refused(lr_context_create(&options, &context), LR_ERROR_UNAVAILABLE, CAUSE);
    lr_context_destroy(inherited);
    options.backend = "auto";
    return refuses && ok(lr_context_create(&options, &context)) &&
           ok(lr_context_describe(context, &info)) && !strcmp(info.backend, "cpu");
}

static void a_child_is_refused_the_device(void **state) {
    static lesson l;
    const target *t = ((const trial *)*state)->target;
    lr_context *context = target_context(t);
    learn(t, context, &l);
    lr_device_count(); /* so that every driver has started */
    require(in_a_child(is_refused, context, &l, 0) && repeats(context, &l));
    forget(&l);
}
#endif

/* ---- The floating-point mode ---- */

static bool has_mode(int rounding, int traps) {
    volatile float smallest = FLT_MIN;
    volatile float one = 1;
    const bool keeps_denormals = smallest / 2 * 2 == smallest;
    const bool rounds_up = one + smallest > one;
    return keeps_denormals && rounds_up == (rounding == FE_UPWARD) && fegetround() == rounding &&
           fegetexcept() == traps;
}

/* Returns the traps that are now on. Arm's processors may have none. */
static int set_unusual_mode(void) {
    fesetround(FE_UPWARD);
    feclearexcept(FE_ALL_EXCEPT);
    feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
    return fegetexcept();
}

/* The library's tasks run on the host's own OpenMP threads. GCC's keep their modes from one region
 * to the next, and LLVM's take that of the thread that opens it. */
static void float_mode_is_left_as_found(void **state) {
    const trial *t = *state;
    lr_context *context = crowded_context(t->target, THREADS);
    problem p;
    placement placed;
    results got;
    results want;
    make_problem(t, "", &p);
    require(solve(context, &p, &want) && place(context, &p, (arrangement){.margin = 64}, &placed));
    const int traps = set_unusual_mode();
    bool kept = true;
#pragma omp parallel num_threads(THREADS)
    set_unusual_mode();
    const lr_status status = run_passes(&placed, NULL);
#pragma omp parallel num_threads(THREADS) reduction(&& : kept)
    {
        /* A smaller team may have ended some threads, and new ones take after the first. */
        kept = has_mode(FE_UPWARD, traps);
        fesetenv(FE_DFL_ENV);
    }
    fesetenv(FE_DFL_ENV);
    require(ok(status) && fetch_results(&placed, &got) && within_bounds(&p, &got, &want));
    assert_true(kept);
    unplace(&placed);
    results_free(&got);
    results_free(&want);
    problem_free(&p);
    lr_context_destroy(context);
}

/* Denormals cost a hundred cycles each on many processors. None is left if they are flushed. */
static void decayed_states_are_flushed(void **state) {
    static const char *const decaying[] = {
        "gated_delta key_heads=1 heads=2 key_dim=16 value_dim=16 beta=0:0 log_decay=-1:-1",
        "ssd heads=2 groups=1 head_dim=16 state_dim=16 x=0:0 dt=1:1 A=-1:-1",
        "selective_scan channels=16 groups=1 state_dim=16 x=0:0 dt=1:1 A=-1:-1",
    };
    for (int i = 0; i < 2 * COUNT_OF(decaying); i++) {
        char words[256] = "";
        append(words, sizeof words, "%s state_in=1e-37:2e-37 state_out time=%d", decaying[i / 2],
               i % 2 ? 13 : 4);
        problem p;
        results got;
        require(problem_from_words(&p, words, false) &&
                solve(target_context(((const trial *)*state)->target), &p, &got));
        const operand *pool = find_operand(&p, "state_out");
        for (int64_t e = 0; e < operand_elements(pool); e++)
            assert_true(got.of[pool - p.operands][e] == 0);
        results_free(&got);
        problem_free(&p);
    }
}

void add_host_tests(void) {
#define ADD(function) add_test(function, (trial){.target = t}, "host/" #function)
#define ADD_FOR_OP(function, sample)                                                               \
    add_test(function, (trial){t, *table, sample, LR_F32, "", false}, "host/" #function "/%s",     \
             (*table)->op)
    for (const target *t = targets; t->name; t++) {
        const bool is_cpu = !strcmp(t->backend, "cpu");
        if (!t->setting)
            ADD(contexts_run_at_once);
#ifndef _WIN32
        if (t->takes_huge && !t->setting && largest_tier(t) > TINY) {
            if (is_cpu)
                ADD(a_child_computes);
            else
                ADD(a_child_is_refused_the_device);
        }
#endif
        if (is_cpu)
            ADD(decayed_states_are_flushed);
        for (const case_table *const *table = case_tables; *table && is_cpu; table++) {
            ADD_FOR_OP(float_mode_is_left_as_found, (*table)->samples);
            if (largest_tier(t) > TINY)
                ADD_FOR_OP(one_head_on_many_threads, (*table)->samples + 1);
        }
    }
}
