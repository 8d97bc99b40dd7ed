/* Contexts, settings, reflection and the query. */
#include "harness.h"
#include "presets.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static lr_status create(const char *backend, char chosen[32]) {
    const lr_context_options options = {.size = sizeof options, .backend = backend};
    lr_context *context;
    lr_context_info info = {.size = sizeof info};
    const lr_status status = lr_context_create(&options, &context);
    chosen[0] = 0;
    if (status == LR_OK && lr_context_describe(context, &info) == LR_OK)
        append(chosen, 32, "%s", info.selector);
    assert_true((status == LR_OK) == (context != NULL));
    lr_context_destroy(context);
    return status;
}

static void backend_names_as_typed(void **state) {
    (void)state;
    char chosen[32];
    require_ok(create("  CPU\t", chosen));
    assert_string_equal(chosen, "cpu");
    setenv("LINREC_BACKEND", " Reference \r\n", 1);
    require_ok(create(NULL, chosen));
    assert_string_equal(chosen, "reference");
    require_ok(create("cpu : 0", chosen));
    assert_string_equal(chosen, "cpu");
    require_ok(create("auto", chosen));
    assert_string_not_equal(chosen, "reference");
    setenv("LINREC_BACKEND", "vulkan", 1);
    require_refusal(create(NULL, chosen), LR_ERROR_INVALID, "LINREC_BACKEND is \"vulkan\"");
    assert_non_null(strstr(lr_last_error(), "cpu, reference"));
    unsetenv("LINREC_BACKEND");
    require_refusal(create("cuda:x", chosen), LR_ERROR_INVALID, "device number");
    require_refusal(create("cuda:99", chosen), LR_ERROR_UNAVAILABLE, "cuda:99");
    require_refusal(create("opencl:99", chosen), LR_ERROR_UNAVAILABLE, "opencl:99");
}

static void bad_settings_are_named(void **state) {
    (void)state;
    static const char *const names[] = {"LINREC_LOG", "LINREC_CHECK", "LINREC_CPU_ISA"};
    char chosen[32];
    for (int i = 0; i < COUNT_OF(names); i++) {
        setenv(names[i], "maybe", 1);
        const lr_status status = create("cpu", chosen);
        unsetenv(names[i]);
        require_refusal(status, LR_ERROR_INVALID, names[i]);
    }
}

static void bad_options_are_named(void **state) {
    (void)state;
    lr_context *context;
    lr_context_options options = {.size = sizeof options, .threads = -1};
    require_refusal(lr_context_create(&options, &context), LR_ERROR_INVALID, "threads");
    options = (lr_context_options){.size = sizeof options, .flags = LR_USE_QUEUE};
    require_refusal(lr_context_create(&options, &context), LR_ERROR_INVALID, "options.backend");
    options.backend = "cpu";
    require_refusal(lr_context_create(&options, &context), LR_ERROR_INVALID, "no queues");
    options.size = 0;
    require_refusal(lr_context_create(&options, &context), LR_ERROR_INVALID, "options.size");
    require_refusal(lr_gated_delta(NULL, NULL, NULL), LR_ERROR_INVALID, "context is null");
    require_refusal(lr_gated_delta(reference_context(), NULL, NULL), LR_ERROR_INVALID, "args is");
}

static void every_listed_device_opens(void **state) {
    (void)state;
    char chosen[32];
    lr_device_info info = {.size = sizeof info};
    assert_in_range(lr_device_count(), 4, 100);
    for (int i = 0; i < lr_device_count(); i++) {
        require_ok(lr_device_describe(i, &info));
        assert_int_equal(create(info.selector, chosen),
                         info.available ? LR_OK : LR_ERROR_UNAVAILABLE);
        if (info.available)
            assert_string_equal(chosen, info.selector);
        else
            assert_non_null(strstr(lr_last_error(), info.description));
    }
    require_refusal(lr_device_describe(lr_device_count(), &info), LR_ERROR_INVALID, "index");
    assert_int_equal(lr_version(), LR_VERSION);
}

static void *fail_elsewhere(void *message) {
    lr_op_describe(NULL, NULL);
    append(message, 64, "%s", lr_last_error());
    return NULL;
}

static void each_thread_has_its_own_error(void **state) {
    (void)state;
    char theirs[64] = "";
    pthread_t thread;
    lr_synchronize(NULL, NULL);
    assert_int_equal(pthread_create(&thread, NULL, fail_elsewhere, theirs), 0);
    pthread_join(thread, NULL);
    assert_string_equal(theirs, "the op is null");
    assert_string_equal(lr_last_error(), "the context is null");
}

/* The fields must tile the descriptor, or a binding would miss one. */
/* The limits that a new op or field could pass without a compiler's error. */
static void every_schema_fits_the_capacities(void **state) {
    enum { GPU_VIEW_RANK = 4, PYTHON_DESCRIPTOR_BYTES = 4096 };
    (void)state;
    for (int32_t index = 0; lr_op_at(index); index++) {
        lr_op_info op = {.size = sizeof op};
        require_ok(lr_op_describe(lr_op_at(index), &op));
        assert_in_range(op.args_size, 1, PYTHON_DESCRIPTOR_BYTES);
        assert_in_range((1 + op.has_backward) * op.field_count, 1, MAX_OPERANDS);
        int outputs = 0;
        int32_t last_purpose = LR_PURPOSE_NONE;
        for (int32_t i = 0; i < op.field_count; i++) {
            lr_field_info f = {.size = sizeof f};
            require_ok(lr_op_field(lr_op_at(index), i, &f));
            assert_in_range(f.rank, 0, GPU_VIEW_RANK);
            outputs += (f.role & LR_FIELD_OUT) != 0;
            assert_true(f.purpose || !(f.role & (LR_FIELD_OUT | LR_FIELD_STATE)));
            assert_int_equal(f.purpose == LR_PURPOSE_STATE_OUT,
                             last_purpose == LR_PURPOSE_STATE_IN);
            last_purpose = f.purpose;
        }
        assert_in_range(outputs, 1, COUNT_OF((lr_query){0}.outputs));
    }
}

static void reflection_covers_each_descriptor(void **state) {
    (void)state;
    for (const case_table *const *table = case_tables; *table; table++) {
        problem p;
        require(problem_start(&p, (*table)->op));
        uint64_t offset = sizeof(uint64_t);
        p = forward_part(&p);
        EACH_OPERAND (x, &p) {
            offset += has_role(x, LR_FIELD_OPTION) ? 0 : offset % 8; /* a reserved word */
            assert_int_equal(x->info.offset, offset);
            offset += has_role(x, LR_FIELD_OPTION) ? 4 : sizeof(lr_tensor);
        }
        assert_int_equal((offset + 7) / 8 * 8, p.info.args_size);
    }
    assert_int_equal(sizeof(lr_tensor), 144);
    assert_null(lr_op_find("attention"));
}

static lr_tensor shaped(int32_t dtype, int32_t rank, const int64_t *shape) {
    lr_tensor view;
    require_ok(lr_tensor_wrap(NULL, LR_MEMORY_HOST, dtype, rank, shape, &view));
    return view;
}

static lr_gated_delta_args layer(int64_t batch, int64_t time, int64_t key_heads, int64_t heads,
                                 int64_t key_dim, int64_t value_dim) {
    const lr_tensor keys = shaped(LR_BF16, 4, (int64_t[]){batch, time, key_heads, key_dim});
    return (lr_gated_delta_args){
        .size = sizeof(lr_gated_delta_args),
        .q = keys,
        .k = keys,
        .v = shaped(LR_BF16, 4, (int64_t[]){batch, time, heads, value_dim}),
        .beta = shaped(LR_F32, 3, (int64_t[]){batch, time, heads}),
    };
}

static void query_counts_without_data(void **state) {
    lr_context *context = target_context(((const trial *)*state)->target);
    const lr_gated_delta_args args = layer(3, 10, 2, 4, 16, 8);
    lr_query query = {.size = sizeof query};
    require_ok(lr_gated_delta_query(context, &args, &query));
    assert_int_equal(query.operations, 6 * 30 * 4 * 16 * 8);
    assert_int_equal(query.min_bytes, 30 * (2 * 2 * 16 * 2 + 2 * 4 * 8 * 2 + 4 * 4));
    assert_int_equal(query.output_count, 2);
    assert_int_equal(query.outputs[0].dtype, LR_BF16);
    assert_int_equal(query.outputs[1].dtype, LR_F32);
    assert_memory_equal(query.outputs[0].shape, ((int64_t[]){3, 10, 4, 8}), 4 * sizeof(int64_t));
    assert_memory_equal(query.outputs[1].shape, ((int64_t[]){3, 4, 16, 8}), 4 * sizeof(int64_t));
}

static void benchmarks_keep_to_their_memory(void **state) {
    check_benchmark_memory(target_context(((const trial *)*state)->target));
}

static void every_sweep_is_a_valid_call(void **state) {
    lr_context *context = target_context(((const trial *)*state)->target);
    for (const sweep *s = sweeps; s->name; s++) {
        const bench_case *c = bench_cases;
        while (c->name && strcmp(c->name, s->name) != 0)
            c++;
        assert_non_null(c->name);
        for (const char *const *change = s->changes; *change; change++) {
            char words[512] = "";
            problem p;
            placement placed;
            needs n;
            append(words, sizeof words, "%s %s", c->words, *change);
            require(outline_from_words(&p, words, true) && place_outline(context, &p, &placed) &&
                    query_needs(&placed, &n));
            unplace(&placed);
            problem_free(&p);
        }
    }
}

static lr_tensor on_host(float *values, int32_t rank, int64_t time) {
    lr_tensor view;
    require_ok(
        lr_tensor_wrap(values, LR_MEMORY_HOST, LR_F32, rank, (int64_t[]){1, time, 1, 1}, &view));
    return view;
}

/* The named functions, on numbers that can be followed by hand. */
static void a_training_step_by_name(void **state) {
    (void)state;
    float x[] = {2, 3};
    float prev[] = {5, 7};
    float curr[] = {11, 13};
    float ones[] = {1, 1};
    float got[6];
    const lr_token_shift_args args = {.size = sizeof args,
                                      .x = on_host(x, 4, 2),
                                      .prev_weight = on_host(prev, 3, 2),
                                      .curr_weight = on_host(curr, 3, 2),
                                      .out = on_host(got, 4, 2)};
    const lr_token_shift_args grads = {.size = sizeof grads,
                                       .out = on_host(ones, 4, 2),
                                       .x = on_host(got + 2, 4, 2),
                                       .prev_weight = on_host(got + 4, 3, 2)};
    require_ok(lr_token_shift(reference_context(), &args, NULL));
    require_ok(lr_token_shift_backward(reference_context(), &args, &grads, NULL));
    const float want[] = {22, 53, 18, 13, 0, 2};
    assert_memory_equal(got, want, sizeof want);

    lr_query query = {.size = sizeof query};
    require_ok(lr_token_shift_backward_query(reference_context(), &args, &grads, &query));
    assert_int_equal(query.min_bytes, 6 * sizeof x);
    assert_int_equal(query.output_count, 0);
}

static void scans_name_their_sizes(void **state) {
    (void)state;
    problem p;
    assert_false(
        outline_from_words(&p, "selective_scan time=1 channels=6 groups=4 state_dim=1", false));
    assert_non_null(
        strstr(complaint(), "channels is 6 (from x), which is not a multiple of groups"));
    assert_false(
        outline_from_words(&p, "selective_scan time=1 channels=6 groups=1 state_dim=1025", false));
    assert_non_null(strstr(complaint(), "the limit of state_dim is 1024"));
    assert_false(outline_from_words(&p, "wkv4 time=1 channels=6 state=bf16", false));
    assert_non_null(strstr(complaint(), "state_in is bf16, but must be f32"));
}

static void sizes_are_related_and_limited(void **state) {
    (void)state;
    lr_context *context = reference_context();
    lr_query query = {.size = sizeof query};
    lr_gated_delta_args args = layer(1, 5, 3, 4, 16, 8);
    require_refusal(lr_gated_delta_query(context, &args, &query), LR_ERROR_INVALID,
                    "heads is 4 (from v), which is not a multiple of key_heads, 3 (from q)");
    args = layer(1, 5, 2, 4, 513, 8);
    require_refusal(lr_gated_delta_query(context, &args, &query), LR_ERROR_UNSUPPORTED,
                    "the limit of key_dim is 512");
    args = layer(2, 5, 2, 4, 64, 8);
    args.seq_offsets = shaped(LR_I32, 1, (int64_t[]){3});
    require_refusal(lr_gated_delta_query(context, &args, &query), LR_ERROR_INVALID, "batch of 1");
    args.k.shape[3] = 32;
    assert_int_equal(lr_gated_delta_query(context, &args, &query), LR_ERROR_INVALID);
    assert_string_equal(lr_last_error(),
                        "gated_delta: k.shape[3] is 32, but key_dim is 64 (from q)");
}

void add_api_tests(void) {
#define ADD(function, where) add_test(function, (trial){.target = (where)}, "api/" #function)
    ADD(backend_names_as_typed, NULL);
    ADD(bad_settings_are_named, NULL);
    ADD(bad_options_are_named, NULL);
    ADD(every_listed_device_opens, NULL);
    ADD(each_thread_has_its_own_error, NULL);
    ADD(every_schema_fits_the_capacities, NULL);
    ADD(reflection_covers_each_descriptor, NULL);
    ADD(sizes_are_related_and_limited, NULL);
    ADD(scans_name_their_sizes, NULL);
    ADD(a_training_step_by_name, NULL);
    for (const target *t = targets; t->name; t++) {
        ADD(query_counts_without_data, t);
        ADD(benchmarks_keep_to_their_memory, t);
        ADD(every_sweep_is_a_valid_call, t);
    }
}
