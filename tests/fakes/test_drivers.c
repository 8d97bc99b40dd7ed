/* What the library asks of a driver: launches, buffers and builds. No tensor here has bytes. */
#include "../harness.h"
#include "fakes.h"
#include "presets.h"

#include <glob.h>
#include <linrec/serving.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* A path under a file, so that every program is built from its source. */
static const char NO_CACHE[] = "tests/CMakeLists.txt/cache";

static lr_context *context_on(const char *selector, int64_t buffer_limit) {
    const lr_context_options options = {.size = sizeof options, .backend = selector};
    lr_context *context;
    fake.buffer_limit = buffer_limit;
    require_ok(lr_context_create(&options, &context));
    return context;
}

/* Both passes. Gives the operations of the forward one. */
static lr_status run_dry(lr_context *context, const char *words, const char *more,
                         uint64_t *operations) {
    char all[1024] = "";
    problem p;
    placement placed;
    lr_query query = {.size = sizeof query};
    append(all, sizeof all, "%s %s", words, more);
    require(outline_from_words(&p, all, true) && place_outline(context, &p, &placed));
    EACH_OPERAND (x, &p) {
        lr_tensor *buffer = &placed.buffers[x - p.operands];
        lr_tensor *view = placed_view(&placed, x);
        if (!x->dtype)
            continue;
        require_ok(lr_tensor_alloc(context, x->dtype, x->info.rank, x->shape, buffer));
        view->data = buffer->data;
        view->memory = buffer->memory;
        lay_out(&placed, x, (arrangement){0});
    }
    require_ok(lr_op_query(context, p.op, placed.args, &query));
    if (operations)
        *operations = query.operations;
    const lr_status status = run_passes(&placed, NULL);
    unplace(&placed);
    problem_free(&p);
    require(!fake.misuse || COMPLAIN("%s: %s", all, fake.misuse));
    return status;
}

static void run_every_case(lr_context *context) {
    for (const case_table *const *table = case_tables; *table; table++)
        for (const test_case *c = (*table)->cases; c->name; c++)
            for (int32_t act = LR_F32; act <= LR_BF16; act++) {
                char op[64] = "";
                append(op, sizeof op, "%s %s", (*table)->op, lr_dtype_name(act));
                require_ok(run_dry(context, op, c->words, NULL));
            }
}

/* The fakes note a launch that a device would refuse. */
static void launches_keep_to_the_limits(void **state) {
    static const char *const sizes[] = {"", "batch=1 time=4200000", "batch=70000 time=100"};
    lr_context *context = context_on(((const trial *)*state)->path, INT64_MAX);
    run_every_case(context);
    for (const bench_case *c = bench_cases; c->name; c++)
        for (int i = 0; i < (strstr(c->words, "packed") ? 1 : COUNT_OF(sizes)); i++)
            require_ok(run_dry(context, c->words, sizes[i], NULL));
    lr_context_destroy(context);
}

#ifdef LINREC_WITH_CUDA
static int unlaunched;

static void note_unlaunched(const char *name) {
    print_message("no case launches %s\n", name);
    unlaunched++;
}

/* Only the cache uploads indices. */
static void prepare_a_batch(lr_context *context) {
    const lr_cache_options options = {.size = sizeof options, .slots = 2};
    const lr_batch batch = {.size = sizeof batch, .ids = (uint64_t[]){7}, .count = 1};
    lr_cache *cache;
    require_ok(lr_cache_create(context, &options, &cache));
    require_ok(lr_cache_prepare(cache, &batch, NULL));
    lr_cache_destroy(cache);
}

/* So a run of the cases on one H100, under each of the targets' settings, tests every instance. */
static void the_cases_launch_every_cuda_kernel(void **state) {
    (void)state;
    assert_true(forget_launches(NULL) > 0);
    for (const target *t = targets; t->name; t++)
        if (!strcmp(t->backend, "cuda")) {
            lr_context *context = new_context(t, 0);
            run_every_case(context);
            prepare_a_batch(context);
            lr_context_destroy(context);
        }
    forget_launches(note_unlaunched);
    assert_int_equal(unlaunched, 0);
}
#endif

/* A hash of a problem's launches. Slots keep it from training. */
static uint64_t launches_with(const char *selector, const char *isa, const char *words) {
    setenv("LINREC_CUDA_ISA", isa, 1);
    lr_context *context = context_on(selector, INT64_MAX);
    unsetenv("LINREC_CUDA_ISA");
    fake.trace = 0;
    require_ok(run_dry(context,
                       "gated_delta bf16 key_heads=2 heads=32 key_dim=128 value_dim=128 shuffled",
                       words, NULL));
    lr_context_destroy(context);
    return fake.trace;
}

/* The first fake device is an H100, and the second an Ampere. */
static void the_instruction_set_suits_the_device(void **state) {
    (void)state;
    static const char *const problems[] = {"time=8192", "packed=2048+63x1", "batch=8 time=1024"};
    for (int i = 0; i < COUNT_OF(problems); i++) {
        const char *words = problems[i];
        assert_int_equal(launches_with("cuda:0", "", words),
                         launches_with("cuda:0", "sm_90a", words));
        assert_int_not_equal(launches_with("cuda:0", "auto", words),
                             launches_with("cuda:0", " SM_80 ", words));
        assert_int_equal(launches_with("cuda:1", "sm_90a", words),
                         launches_with("cuda:1", "sm_80", words));
    }
    setenv("LINREC_CUDA_SHARED_KIB", "99", 1);
    const uint64_t capped[] = {launches_with("cuda:0", "sm_90a", "time=100"),
                               launches_with("cuda:0", "sm_80", "time=100")};
    unsetenv("LINREC_CUDA_SHARED_KIB");
    assert_int_equal(capped[0], capped[1]);
}

/* The fused kernel is the only launch of its call. The first six problems are the cases that test
 * it. */
static void the_state_pass_is_fused_where_that_pays(void **state) {
    (void)state;
    static const struct {
        const char *words;
        bool fused;
    } problems[] = {
        {"heads=4 batch=3 time=50", true},
        {"heads=8 batch=32 time=260 key_dim=96 value_dim=104", true},
        {"heads=4 batch=60 time=200 key_dim=100 value_dim=100", true},
        {"heads=8 batch=40 time=70 key_dim=64 value_dim=64", true},
        {"heads=4 batch=60 time=260 key_dim=60 value_dim=60", true},
        {"heads=4 batch=60 time=200 key_dim=60 value_dim=124", true},
        {"batch=8 time=1024", true},
        {"batch=8 time=1024 key_dim=256", false},
        {"time=8192", false},
        {"packed=8x1024", false},
    };
    for (int i = 0; i < COUNT_OF(problems); i++) {
        fake.launches = 0;
        launches_with("cuda:0", "", problems[i].words);
        assert_int_equal(fake.launches == 1, problems[i].fused);
    }
}

static void the_second_gpu_does_not_start_the_first(void **state) {
    (void)state;
    lr_device_info info = {.size = sizeof info};
    fake.started = 0;
    for (int i = 0; i < lr_device_count(); i++)
        require_ok(lr_device_describe(i, &info));
    assert_int_equal(fake.started, 0);
    lr_context *context = context_on("cuda:1", INT64_MAX);
    require_ok(run_dry(context, "linear bf16", "time=4 inputs=8 outputs=8", NULL));
    require_ok(lr_synchronize(context, NULL));
    lr_context_destroy(context);
    assert_int_equal(fake.started, 1 << 1);
}

/* Every list has code for the second GPU, which `auto` takes if it passes over the first. */
static void a_gpu_without_code_is_unavailable(void **state) {
    (void)state;
    static const struct {
        const char *architectures;
        int capability;
        int cuda_version;
        const char *reason;
    } builds[] = {
        {"80-real", 89, 0, NULL},
        {"80-real", 90, 0, "code only for 80-real; add 90 to"},
        {"80", 120, 0, NULL},
        {"80", 75, 0, "needs sm_80"},
        {"80", 120, 12080, "only PTX"},
        {"80 120-real", 121, 12080, NULL},
        {"80-real 90-virtual", 90, 12080, "only PTX"},
        {"80-real 90a", 90, 0, NULL},
        {"80-real 90a", 100, 0, "add 100"},
        {"80-real 100f", 103, 0, NULL},
        {"80-real 100f", 120, 0, "add 120"},
        {"103 80-real", 100, 0, "add 100"},
    };
    const fake_state usual = fake;
    for (int i = 0; i < COUNT_OF(builds); i++) {
        const char *reason = builds[i].reason;
        lr_device_info first = {.size = sizeof first};
        lr_context_info chosen = {.size = sizeof chosen};
        lr_context *context;
        fake.architectures = builds[i].architectures;
        fake.capability = builds[i].capability;
        fake.cuda_version = builds[i].cuda_version;
        require_ok(lr_device_describe(0, &first));
        assert_int_equal(first.available, !reason);
        if (reason) {
            const lr_context_options named = {.size = sizeof named, .backend = "cuda:0"};
            assert_non_null(strstr(first.description, reason));
            require_refusal(lr_context_create(&named, &context), LR_ERROR_UNAVAILABLE, reason);
        }
        context = context_on("auto", INT64_MAX);
        require_ok(lr_context_describe(context, &chosen));
        assert_string_equal(chosen.selector, reason ? "cuda:1" : "cuda:0");
        lr_context_destroy(context);
    }
    fake = usual;
}

static void an_unknown_instruction_set_is_named(void **state) {
    (void)state;
    static const char ISA[] = "LINREC_CUDA_ISA";
    const lr_context_options options = {.size = sizeof options, .backend = "cuda"};
    lr_context *context;
    setenv(ISA, "hopper", 1);
    const lr_status status = lr_context_create(&options, &context);
    unsetenv(ISA);
    require_refusal(status, LR_ERROR_INVALID, ISA);
}

/* Ops that do little with each byte are bounded by the size of a buffer. Of the others, the kernel
 * that is launched most often must take under a second at 0.3 TFLOP/s. */
static void one_launch_has_bounded_work(void **state) {
    (void)state;
    for (const bench_case *c = bench_cases; c->name; c++) {
        const bool streams = !strncmp(c->words, "rms_norm", 8) || strstr(c->words, "conv ") ||
                             !strncmp(c->words, "token_shift", 11);
        if (streams || strstr(c->words, "packed"))
            continue;
        for (int i = 0; i < 2; i++) {
            lr_context *context = context_on("opencl", INT64_MAX);
            uint64_t operations;
            fake.most_launches = 0;
            require_ok(run_dry(context, c->words,
                               i ? "batch=1 time=10000000" : "batch=10000 time=1000", &operations));
            require(operations / (uint64_t)fake.most_launches < UINT64_C(300000000000) ||
                    COMPLAIN("%s has %lld launches", c->name, (long long)fake.most_launches));
            lr_context_destroy(context);
        }
    }
}

/* The fakes note any buffer past the limit. That is 1 GiB under WSL2. */
static void a_workspace_past_the_limit_is_no_refusal(void **state) {
    (void)state;
    lr_context *context = context_on("opencl", 1 << 30);
    require_ok(run_dry(context, "ssd bf16 heads=128 groups=8 head_dim=64 state_dim=128",
                       "time=32768 D dt_bias", NULL));
    lr_context_destroy(context);
}

static void a_token_past_the_limit_is_refused(void **state) {
    (void)state;
    lr_context *context = context_on("opencl", 1 << 20);
    require_refusal(run_dry(context, "gated_delta key_heads=1 heads=1000 key_dim=1 value_dim=1",
                            "time=2", NULL),
                    LR_ERROR_UNSUPPORTED, "one token needs a workspace of");
    lr_context_destroy(context);
}

/* The tensor lies within the limit, but a kernel could not address all of its buffer. */
static void a_buffer_past_the_limit_is_refused(void **state) {
    (void)state;
    lr_context *generous = context_on("opencl", INT64_C(8) << 30);
    lr_context_info info = {.size = sizeof info};
    require_ok(lr_context_describe(generous, &info));
    lr_rms_norm_args args = {.size = sizeof args};
    lr_tensor arena;
    require_ok(lr_tensor_alloc(generous, LR_F32, 4, (int64_t[]){1, 3 << 23, 1, 64}, &arena));
    require_ok(lr_tensor_slice(&arena, 1, 0, 4, &args.x));
    require_ok(lr_tensor_slice(&arena, 1, 4, 8, &args.out));

    const lr_context_options options = {
        .size = sizeof options, .backend = "opencl", .queue = info.queue, .flags = LR_USE_QUEUE};
    lr_context *context;
    fake.buffer_limit = INT64_C(4) << 30;
    require_ok(lr_context_create(&options, &context));
    require_refusal(lr_rms_norm(context, &args, NULL), LR_ERROR_UNSUPPORTED,
                    "x is in a buffer of 6442450944 bytes");
    lr_context_destroy(context);
    lr_tensor_free(generous, &arena);
    lr_context_destroy(generous);
}

static void a_discrete_gpu_comes_first(void **state) {
    (void)state;
    lr_context *context = context_on("opencl", INT64_MAX);
    lr_context_info info = {.size = sizeof info};
    require_ok(lr_context_describe(context, &info));
    assert_string_equal(info.selector, "opencl:0");
    assert_non_null(strstr(info.description, "Fake Arc"));
    lr_context_destroy(context);
}

/* A step, a few tokens and a prompt have the forms that there are. */
static void lengths_build_no_programs(void **state) {
    static const int warm_up[] = {1, 2, 100};
    const trial *t = *state;
    for (int by_time = 0; by_time < 2; by_time++) {
        lr_context *context = context_on("opencl", INT64_MAX);
        fake.builds = 0;
        for (int i = -COUNT_OF(warm_up); i < 100; i++) {
            char words[512] = "";
            append(words, sizeof words, "%s %s %s time=%d", t->test_case->words,
                   has_sequences(t->table) ? "seq_offsets=none" : "", by_time ? "time-fastest" : "",
                   i < 0 ? warm_up[-i - 1] : i + 1);
            if (!i) {
                assert_true(fake.builds > 0);
                fake.builds = 0;
            }
            require_ok(run_dry(context, t->table->op, words, NULL));
        }
        assert_int_equal(fake.builds, 0);
        lr_context_destroy(context);
    }
}

/* ---- The program cache ---- */

static int builds_of_a_new_context(void) {
    lr_context *context = context_on("opencl", INT64_MAX);
    fake.builds = 0;
    require_ok(run_dry(context, "rms_norm time=1 groups=1 width=8", "", NULL));
    lr_context_destroy(context);
    return fake.builds;
}

/* Cuts each entry to `bytes`, or removes it if that is negative. */
static void damage_entries(const char *folder, int bytes) {
    char pattern[128] = "";
    glob_t found;
    append(pattern, sizeof pattern, "%s/*", folder);
    assert_int_equal(glob(pattern, 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        assert_false(bytes < 0 ? unlink(found.gl_pathv[i]) : truncate(found.gl_pathv[i], bytes));
    globfree(&found);
}

static void the_cache_follows_the_driver(void **state) {
    char folder[] = "/tmp/linrec-XXXXXX";
    const int programs = builds_of_a_new_context();
    assert_true(programs > 0 && builds_of_a_new_context() == programs); /* it cannot write */
    assert_non_null(mkdtemp(folder));
    setenv("LINREC_CACHE_DIR", folder, 1);
    assert_int_equal(builds_of_a_new_context(), programs);
    assert_int_equal(builds_of_a_new_context(), 0);

    fake.driver_version = "a later one";
    assert_int_equal(builds_of_a_new_context(), programs);
    assert_int_equal(builds_of_a_new_context(), 0);
    for (int bytes = 0; bytes < 27; bytes++) {
        damage_entries(folder, bytes);
        assert_int_equal(builds_of_a_new_context(), programs);
    }
    fail_each_call(*state, ""); /* while it loads from the cache */

    setenv("LINREC_CACHE_DIR", NO_CACHE, 1);
    damage_entries(folder, -1);
    assert_int_equal(rmdir(folder), 0);
}

static void benchmarks_keep_to_their_memory(void **state) {
    lr_context *context = new_context(((const trial *)*state)->target, 0);
    check_benchmark_memory(context);
    lr_context_destroy(context);
}

static void add_driver_tests(void) {
    static const char *const devices[][2] = {
        {"cuda", "cuda:0"}, {"cuda-sm80", "cuda:0"}, {"cuda-99k", "cuda:1"}, {"opencl", "opencl"}};
    trial t = {NULL, case_tables[0], case_tables[0]->samples, LR_F32, "", false};
    for (int i = 0; i < COUNT_OF(devices); i++) {
        t.target = target_named(devices[i][0]);
        snprintf(t.path, sizeof t.path, "%s", devices[i][1]);
        add_test(launches_keep_to_the_limits, t, "launches_keep_to_the_limits");
        add_test(benchmarks_keep_to_their_memory, t, "benchmarks_keep_to_their_memory");
    }
    const trial on_cuda = {.target = target_named("cuda")};
    add_test(the_instruction_set_suits_the_device, on_cuda, "the_instruction_set_suits_the_device");
    add_test(the_state_pass_is_fused_where_that_pays, on_cuda,
             "the_state_pass_is_fused_where_that_pays");
#ifdef LINREC_WITH_CUDA
    add_test(the_cases_launch_every_cuda_kernel, on_cuda, "the_cases_launch_every_cuda_kernel");
#endif
    add_test(the_second_gpu_does_not_start_the_first, on_cuda,
             "the_second_gpu_does_not_start_the_first");
    add_test(a_gpu_without_code_is_unavailable, on_cuda, "a_gpu_without_code_is_unavailable");
    add_test(an_unknown_instruction_set_is_named, on_cuda, "an_unknown_instruction_set_is_named");
    add_test(one_launch_has_bounded_work, t, "one_launch_has_bounded_work");
    add_test(a_workspace_past_the_limit_is_no_refusal, t,
             "a_workspace_past_the_limit_is_no_refusal");
    add_test(a_token_past_the_limit_is_refused, t, "a_token_past_the_limit_is_refused");
    add_test(a_buffer_past_the_limit_is_refused, t, "a_buffer_past_the_limit_is_refused");
    add_test(a_discrete_gpu_comes_first, t, "a_discrete_gpu_comes_first");
    add_test(the_cache_follows_the_driver, t, "the_cache_follows_the_driver");
    for (const case_table *const *table = case_tables; *table; table++)
        for (t.table = *table, t.test_case = t.table->samples; t.test_case->name; t.test_case++)
            add_test(lengths_build_no_programs, t, "%s/lengths_build_no_programs/%s", t.table->op,
                     t.test_case->name);
}

void add_all_tests(void) {
    setenv("LINREC_CACHE_DIR", NO_CACHE, 1);
    setenv("LINREC_CUBLAS", "liblinrec_fakes.so", 1);
    add_failure_tests();
    add_driver_tests();
}
