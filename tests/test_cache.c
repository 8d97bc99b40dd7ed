/* The state cache's bookkeeping, refusals and exported format, on states that are easy to read. */
#include "harness.h"

#include <linrec/serving.h>

/* Format version 1, of the cache below after the token (1, -2). It must import in every later
 * release. */
/* clang-format off */
static const char VERSION_1[] =
    "LRSTATE\0" "\1\0\0\0" "\2\0\0\0"
    "token_shift\0\0\0\0\0\0\0\0\0\0\0\0\0" "\0\0\0\0" "\1\0\0\0" "\1\0\0\0\0\0\0\0" "\2\0\0\0\0\0\0\0"
    "\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff"
    "token_shift\0\0\0\0\0\0\0\0\0\0\0\0\0" "\1\0\0\0" "\3\0\0\0" "\1\0\0\0\0\0\0\0" "\2\0\0\0\0\0\0\0"
    "\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff"
    "\0\0\x80\x3f\0\0\0\xc0" "\x80\x3f\0\xc0";
/* clang-format on */

enum { STATE_BYTES = sizeof VERSION_1 - 1, DATA_BYTES = 12, SLOTS = 3, ROWS = 4 };

/* Two token shifts, whose states are the last token: one in f32 and one in bf16. */
typedef struct {
    lr_context *context;
    lr_cache *cache;
    problem problem;
    placement placed;
} fixture;

static void set_up(lr_context *context, fixture *f) {
    const lr_cache_options options = {.size = sizeof options, .slots = SLOTS, .max_rows = ROWS};
    f->context = context;
    require(
        problem_from_words(&f->problem, "token_shift batch=4 time=1 heads=1 head_dim=2", false));
    memcpy(f->problem.operands->values, (float[]){1, -2, 3, 4, 5, 6, 7, 8}, 8 * sizeof(float));
    require(place(context, &f->problem, (arrangement){0}, &f->placed));
    require_ok(lr_cache_create(context, &options, &f->cache));
    require_ok(lr_cache_add_layer(f->cache, f->problem.op, f->placed.args, NULL));
    require_ok(lr_cache_add_layer(f->cache, f->problem.op, f->placed.args, (int32_t[]){LR_BF16}));
}

static void tear_down(fixture *f) {
    lr_cache_destroy(f->cache);
    unplace(&f->placed);
    problem_free(&f->problem);
}

static lr_status prepare(const fixture *f, int64_t count, const uint64_t *ids) {
    const lr_batch batch = {.size = sizeof batch, .ids = ids, .count = count, .rows = ROWS};
    return lr_cache_prepare(f->cache, &batch, NULL);
}

static void run(const fixture *f) {
    for (int layer = 0; layer < 2; layer++) {
        require_ok(lr_cache_bind(f->cache, layer, f->placed.args));
        require_ok(run_passes(&f->placed, NULL));
    }
}

static void expect_state(const fixture *f, uint64_t id, float first, float second) {
    char bytes[STATE_BYTES];
    require_ok(lr_cache_export(f->cache, id, bytes, sizeof bytes, NULL));
    assert_memory_equal(bytes + STATE_BYTES - DATA_BYTES, ((float[]){first, second}),
                        2 * sizeof(float));
}

static void expect_live(const fixture *f, int64_t live) {
    lr_cache_info info = {.size = sizeof info};
    require_ok(lr_cache_describe(f->cache, &info));
    assert_int_equal(info.live, live);
    assert_int_equal(info.slots, SLOTS);
    assert_int_equal(info.layers, 2);
    assert_int_equal(info.state_bytes, STATE_BYTES);
}

static void slots_are_kept_apart(void **state) {
    fixture f;
    set_up(target_context(((const trial *)*state)->target), &f);
    require_ok(prepare(&f, 3, (uint64_t[]){UINT64_MAX, 0, 9}));
    run(&f);
    const lr_token_shift_args first = *(const lr_token_shift_args *)f.placed.args;

    /* One request and three rows of padding, in the descriptor as it was. */
    require_ok(prepare(&f, 1, (uint64_t[]){9}));
    run(&f);
    assert_memory_equal(f.placed.args, &first, sizeof first);
    expect_state(&f, UINT64_MAX, 1, -2);
    expect_state(&f, 0, 3, 4);
    expect_state(&f, 9, 1, -2);

    /* A newcomer in a used slot, whose batch does not run. */
    require_ok(lr_cache_release(f.cache, 9));
    require_ok(prepare(&f, 1, (uint64_t[]){5}));
    expect_state(&f, 5, 0, 0);

    /* A fork, which then goes its own way. */
    require_ok(lr_cache_release(f.cache, 5));
    require_ok(lr_cache_fork(f.cache, 0, 6, NULL));
    expect_state(&f, 6, 3, 4);
    require_refusal(lr_cache_bind(f.cache, 0, f.placed.args), LR_ERROR_INVALID, "a new owner");
    require_ok(prepare(&f, 1, (uint64_t[]){6}));
    run(&f);
    expect_state(&f, 6, 1, -2);
    expect_state(&f, 0, 3, 4);
    tear_down(&f);
}

static void refusals_change_nothing(void **state) {
    fixture f;
    char bytes[STATE_BYTES] = "as it was";
    set_up(target_context(((const trial *)*state)->target), &f);
    require_refusal(lr_cache_bind(f.cache, 0, f.placed.args), LR_ERROR_INVALID, "no batch");
    require_ok(prepare(&f, 2, (uint64_t[]){1, 2}));
    require_refusal(prepare(&f, 3, (uint64_t[]){2, 3, 4}), LR_ERROR_FULL,
                    "the pool is full: 2 of its 3 slots are live, and this needs 2 more");
    require_refusal(prepare(&f, 3, (uint64_t[]){3, 1, 3}), LR_ERROR_INVALID,
                    "request 3 is in the batch twice");
    require_refusal(prepare(&f, 5, (uint64_t[]){1, 2, 3, 4, 5}), LR_ERROR_INVALID,
                    "batch.count is 5");
    require_refusal(prepare(&f, 1, NULL), LR_ERROR_INVALID, "batch.ids is null");
    const lr_batch negative = {
        .size = sizeof negative, .ids = (uint64_t[]){3}, .lengths = (int64_t[]){-1}, .count = 1};
    require_refusal(lr_cache_prepare(f.cache, &negative, NULL), LR_ERROR_INVALID,
                    "batch.lengths[0] is -1");
    require_refusal(lr_cache_release(f.cache, 3), LR_ERROR_INVALID, "cache: request 3 is unknown");
    require_refusal(lr_cache_fork(f.cache, 3, 4, NULL), LR_ERROR_INVALID, "request 3 is unknown");
    require_refusal(lr_cache_fork(f.cache, 1, 2, NULL), LR_ERROR_INVALID,
                    "request 2 is live already");
    require_refusal(lr_cache_export(f.cache, 3, bytes, sizeof bytes, NULL), LR_ERROR_INVALID,
                    "request 3 is unknown");
    require_refusal(lr_cache_export(f.cache, 1, bytes, sizeof bytes - 1, NULL), LR_ERROR_INVALID,
                    "needs 172");
    require_refusal(lr_cache_import(f.cache, 1, VERSION_1, STATE_BYTES, NULL), LR_ERROR_INVALID,
                    "request 1 is live already");
    require_refusal(lr_cache_bind(f.cache, 2, f.placed.args), LR_ERROR_INVALID,
                    "there are 2 layers");
    require_refusal(lr_cache_add_layer(f.cache, f.problem.op, f.placed.args, NULL),
                    LR_ERROR_INVALID, "layers must be added first");
    assert_string_equal(bytes, "as it was");
    expect_live(&f, 2);

    run(&f); /* the batch from before the refusals */
    require_ok(lr_cache_fork(f.cache, 1, 3, NULL));
    require_refusal(lr_cache_fork(f.cache, 2, 4, NULL), LR_ERROR_FULL, "the pool is full");
    require_refusal(lr_cache_import(f.cache, 4, VERSION_1, STATE_BYTES, NULL), LR_ERROR_FULL,
                    "the pool is full");
    expect_state(&f, 1, 1, -2);
    expect_state(&f, 2, 3, 4);
    assert_false(lr_cache_has(f.cache, 4));
    tear_down(&f);
}

/* As every backend writes and reads these same bytes, states move between them. */
static void exports_have_one_format(void **state) {
    fixture f;
    char bytes[STATE_BYTES];
    set_up(target_context(((const trial *)*state)->target), &f);
    require_ok(prepare(&f, 1, (uint64_t[]){1}));
    run(&f);
    require_ok(lr_cache_import(f.cache, 2, VERSION_1, STATE_BYTES, NULL));
    for (uint64_t id = 1; id <= 2; id++) {
        require_ok(lr_cache_export(f.cache, id, bytes, sizeof bytes, NULL));
        assert_memory_equal(bytes, VERSION_1, sizeof bytes);
    }
    tear_down(&f);
}

static void bad_imports_are_named(void **state) {
    static const struct {
        int at;
        char value;
        const char *message;
    } changes[] = {
        {0, 'l', "not an exported state"},
        {8, 2, "format version 2, but this library reads version 1"},
        {12, 3, "has 3 pools, but this cache has 2"},
        {16, 'b', "pool 0 is (layer 0, boken_shift, f32 [1, 2])"},
        {44, 2,
         "pool 0 is (layer 0, token_shift, f16 [1, 2]), but this cache's is (layer 0, token_shift, "
         "f32 [1, 2])"},
        {128, 4, "pool 1 is (layer 1, token_shift, bf16 [1, 4])"},
    };
    (void)state;
    fixture f;
    set_up(reference_context(), &f);
    for (int i = 0; i < COUNT_OF(changes); i++) {
        char bytes[STATE_BYTES];
        memcpy(bytes, VERSION_1, sizeof bytes);
        bytes[changes[i].at] = changes[i].value;
        require_refusal(lr_cache_import(f.cache, 1, bytes, sizeof bytes, NULL),
                        changes[i].at == 8 ? LR_ERROR_UNSUPPORTED : LR_ERROR_INVALID,
                        changes[i].message);
    }
    for (uint64_t length = 0; length < STATE_BYTES; length++)
        require_refusal(lr_cache_import(f.cache, 1, VERSION_1, length, NULL), LR_ERROR_INVALID,
                        "truncated");
    require_refusal(lr_cache_import(f.cache, 1, VERSION_1, STATE_BYTES + 1, NULL), LR_ERROR_INVALID,
                    "too long");
    expect_live(&f, 0);
    tear_down(&f);
}

static void expect_no_layer(const fixture *f, const char *words, const int32_t *dtypes,
                            const char *message) {
    problem p;
    placement outline;
    require(outline_from_words(&p, words, false) && place_outline(f->context, &p, &outline));
    require_refusal(lr_cache_add_layer(f->cache, p.op, outline.args, dtypes), LR_ERROR_INVALID,
                    message);
    expect_live(f, 0);
    unplace(&outline);
    problem_free(&p);
}

static void bad_layers_are_named(void **state) {
    (void)state;
    fixture f;
    lr_cache *none;
    const lr_cache_options empty = {.size = sizeof empty};
    set_up(reference_context(), &f);
    require_refusal(lr_cache_create(f.context, &empty, &none), LR_ERROR_INVALID,
                    "options.slots is 0");
    assert_null(none);
    expect_no_layer(&f, "rms_norm time=1 groups=1 width=8", NULL, "rms_norm has no state");
    expect_no_layer(&f, "wkv4 time=1 channels=8", (int32_t[]){LR_F16}, "state_out cannot be f16");
    expect_no_layer(&f, "mamba2 time=1 model_dim=4 heads=1 head_dim=4 groups=1 state_dim=4 width=4",
                    (int32_t[]){LR_F16, LR_I32}, "ssm_state_out cannot be i32");
    tear_down(&f);
}

void add_cache_tests(void) {
#define ADD(function, where) add_test(function, (trial){.target = (where)}, "cache/" #function)
    ADD(bad_imports_are_named, NULL);
    ADD(bad_layers_are_named, NULL);
    for (const target *t = targets; t->name; t++) {
        ADD(slots_are_kept_apart, t);
        ADD(refusals_change_nothing, t);
        ADD(exports_have_one_format, t);
    }
}
