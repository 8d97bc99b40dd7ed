/* What the test files share: the backends under test, the case tables, and checked runs.
 *
 *   LINREC_TEST_BACKENDS  only these: cpu,opencl
 *   LINREC_TEST_REQUIRE   these must be present, where a missing one is otherwise skipped
 *   LINREC_TEST_TIER      the largest cases to run: tiny, paths, full, huge, wide or vast. By
 *                         default it is paths on OpenCL, huge on the CPU and wide on CUDA
 *   LINREC_TEST_SECONDS   the time limit of each test
 *   LINREC_TEST_DATA      a folder whose golden/model has more case files */
#ifndef TESTS_HARNESS_H
#define TESTS_HARNESS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "placement.h"
#include "shape.h"

#include <linrec/ops.h>

/* ---- Cases: sizes and value ranges only ---- */

typedef enum {
    TINY,  /* heads to 32, two chunks and a tail: quick under sanitizers, qemu and Oclgrind */
    PATHS, /* with the tiny ones, these take every path of every OpenCL kernel */
    FULL,  /* natively */
    HUGE,  /* once a backend */
    WIDE,  /* the same, with enough heads to fill a GPU; their reference takes minutes */
    VAST   /* the same, but minutes on an OpenCL device that is not a GPU */
} tier;

typedef struct {
    const char *name;
    tier tier;
    const char *words; /* as in shape.h; run in every activation type unless they start with one */
    double slack;      /* on the bounds, where the contract gives it; 0 means none */
} test_case;

typedef struct {
    const char *op;
    const test_case *cases;
    /* At least three packed sequences with every field but the slots, for the generic properties
     * and refusals. The first is tiny. */
    const test_case *samples;
    bool multiplies; /* by a weight matrix: then its bits depend on the tokens, and in cuBLAS on
                        strides */
} case_table;        /* each list ends with a NULL name */

extern const case_table *const case_tables[];

/* ---- Targets: a backend under one setting ---- */

typedef struct {
    const char *name;
    const char *backend;
    const char *setting; /* an environment variable for its context, or NULL */
    const char *value;
    bool takes_huge;
    const char *ops; /* the only ones that the setting changes, or NULL */
} target;

extern const target targets[]; /* ends with a NULL name */
const target *target_named(const char *name);

/* Skips the test if the target is missing. The first is shared; the caller destroys the second. */
lr_context *target_context(const target *t);
lr_context *new_context(const target *t, int threads);

/* ---- Tests ---- */

typedef struct {
    const target *target;
    const case_table *table;
    const test_case *test_case;
    int32_t act;
    char path[512];
    bool backward; /* for tests that take one pass at a time */
} trial;

/* Adds a test unless the environment or the command line leaves it out. */
void add_test(CMUnitTestFunction function, trial t, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Adds `function` for each case of a list, activation type and target. */
void add_cases(CMUnitTestFunction function, const char *what, const case_table *table,
               const test_case *list);

/* The same, for the targets of one backend. */
void add_cases_on(const char *backend, CMUnitTestFunction function, const char *what,
                  const case_table *table, const test_case *list);

/* The target may be NULL. */
tier largest_tier(const target *t);

/* Each test program defines this. */
void add_all_tests(void);

void add_accuracy_tests(void);
void add_op_tests(void);
void add_size_tests(void);
void add_index_tests(void);
void add_host_tests(void);
void add_property_tests(void);
void add_snapshot_tests(void);
void add_speculation_tests(void);
void add_gradient_tests(void);
void add_refusal_tests(void);
void add_golden_tests(void);
void add_training_tests(void);
void add_wkv4_tests(void);
void add_lane_tests(void);
void add_cache_tests(void);
void add_serving_tests(void);
void add_shard_tests(void);
void add_summary_tests(void);
void add_portion_tests(void);

void add_api_tests(void);
void add_tensor_tests(void);
void add_cuda_tests(void);
void add_opencl_tests(void);

/* fakes/test_failures.c, whose trials have the device's name as their path. */
void add_failure_tests(void);
void fail_each_call(const trial *t, const char *more_words);

/* ---- checks.c ---- */

/* Ends the test with the complaint. */
void give_up_test(const char *file, int line) __attribute__((noreturn));
#define require(condition) ((condition) ? (void)0 : give_up_test(__FILE__, __LINE__))
#define require_ok(call) require(ok(call))

/* The call must fail with this status and a message that contains `text`. */
#define require_refusal(call, status, text) require(refused((call), (status), (text)))
bool refused(lr_status got, lr_status want, const char *text);

/* The trial's problem, with more words after its own, and with every gradient if it can train. */
void make_problem(const trial *t, const char *more_words, problem *p);

/* Runs a problem between guards, on a workspace and `saved` of NaN of the sizes that the queries
 * give, and checks that it wrote nothing but its outputs. */
void run_checked(lr_context *context, const problem *p, arrangement how, results *r);

/* The same, and compares the results with the reference's. */
void check_against_reference(lr_context *context, const problem *p);

/* Forward needs at most the bytes of its tensors, and training twice those and their gradients'. A
 * whole layer is left out: what passes between its steps is wider than its own tensors. */
void check_benchmark_memory(lr_context *context);

/* A pool, or its gradient. */
bool is_pool(const operand *x);

/* The elements of one token, or of one slot. */
int64_t unit_elements(const operand *x);

/* Whether the call takes the keyed form. */
bool is_keyed(const problem *p);

bool is_index(const operand *x);
bool is_on_host(const lr_context *context);
bool has_sequences(const case_table *table);

/* Whether the inputs hold their values, and everything around the tensors is still NaN. */
bool is_undisturbed(const placement *placed);

bool within_bounds(const problem *p, const results *got, const results *want);
bool same_bits(const problem *p, const results *a, const results *b);

/* ---- bad_indices.c ---- */

/* The name of the first index tensor with a value out of range, or NULL. Conflicts do not count. */
const char *first_bad_index(const problem *p);

/* The reference's results for what a device's kernels make of the indices. */
void solve_with_bounded_indices(const problem *p, results *r);

/* A context that checks indices names the first bad one, and writes nothing. */
void require_index_refusal(lr_context *context, const problem *p);

/* Each pass runs, and the wait after it reports the bad index. */
void run_with_bad_indices(const placement *placed, const lr_call *call);

#endif
