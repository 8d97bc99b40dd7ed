/* The state cache's bookkeeping, refusals and exported format, on states that are easy to read. */
#include "harness.h"

#include <linrec/serving.h>
#include <stdlib.h>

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

enum { VERSION_1_BYTES = sizeof VERSION_1 - 1, STATE_BYTES = VERSION_1_BYTES + 8 + 128 };
enum { DATA_BYTES = 12, SLOTS = 3, ROWS = 4, SNAPSHOTS = 2 };

/* The same state in version 2, with the tag "tiny". The checksum is from xxHash's own library. */
static void write_version_2(char bytes[STATE_BYTES]) {
    const uint64_t checksum = 0x6be1e6121e60683;
    memset(bytes, 0, STATE_BYTES);
    memcpy(bytes, "LRSTATE\0\2\0\0\0\2\0\0", 16);
    memcpy(bytes + 16, &checksum, sizeof checksum);
    memcpy(bytes + 24, "tiny", sizeof "tiny");
    memcpy(bytes + 152, VERSION_1 + 16, VERSION_1_BYTES - 16);
}

/* Two token shifts, whose states are the last token: one in f32 and one in bf16. */
typedef struct {
    lr_context *context;
    lr_cache *cache;
    problem problem;
    placement placed;
} fixture;

static void set_up_as(const char *tag, lr_context *context, fixture *f) {
    const lr_cache_options options = {sizeof options, SLOTS, ROWS, tag, SNAPSHOTS};
    f->context = context;
    require(
        problem_from_words(&f->problem, "token_shift batch=4 time=1 heads=1 head_dim=2", false));
    memcpy(f->problem.operands->values, (float[]){1, -2, 3, 4, 5, 6, 7, 8}, 8 * sizeof(float));
    require(place(context, &f->problem, (arrangement){0}, &f->placed));
    require_ok(lr_cache_create(context, &options, &f->cache));
    require_ok(lr_cache_add_layer(f->cache, f->problem.op, f->placed.args, NULL));
    require_ok(lr_cache_add_layer(f->cache, f->problem.op, f->placed.args, (int32_t[]){LR_BF16}));
}

static void set_up(lr_context *context, fixture *f) {
    set_up_as("tiny", context, f);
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
    require_ok(prepare(&f, 1, (uint64_t[]){6}));
    run(&f);
    expect_state(&f, 6, 1, -2);
    expect_state(&f, 0, 3, 4);
    tear_down(&f);
}

/* Request 1 is cancelled between two layers, and 7 takes its slot with the state (1, -2). The layer
 * that is bound already must neither read nor write that, and request 2 must finish its step. */
static void cancel_in_mid_step(lr_context *context, bool forks) {
    fixture f;
    results got;
    set_up(context, &f);
    require_ok(lr_cache_import(f.cache, 0, VERSION_1, VERSION_1_BYTES, NULL));
    require_ok(prepare(&f, 2, (uint64_t[]){2, 1}));
    require_ok(lr_cache_bind(f.cache, 0, f.placed.args));
    require_ok(lr_cache_release(f.cache, 1));
    require_ok(forks ? lr_cache_fork(f.cache, 0, 7, NULL)
                     : lr_cache_import(f.cache, 7, VERSION_1, VERSION_1_BYTES, NULL));
    require_ok(run_passes(&f.placed, NULL));
    require(fetch_results(&f.placed, &got));
    const float *weight = find_operand(&f.problem, "curr_weight")->values;
    const float *out = got.of[find_operand(&f.problem, "out") - f.problem.operands];
    assert_true(out[2] == 3 * weight[1] && out[3] == 4 * weight[1]);
    require_ok(lr_cache_bind(f.cache, 1, f.placed.args));
    require_ok(run_passes(&f.placed, NULL));
    expect_state(&f, 7, 1, -2);
    expect_state(&f, 2, 1, -2);
    results_free(&got);
    tear_down(&f);
}

static void a_cancelled_request_reaches_no_newcomer(void **state) {
    for (int forks = 0; forks < 2; forks++)
        cancel_in_mid_step(target_context(((const trial *)*state)->target), forks);
}

static void calls_must_fit_the_batch(void **state) {
    fixture f;
    set_up(target_context(((const trial *)*state)->target), &f);
    lr_token_shift_args *args = f.placed.args;
    lr_batch batch = {sizeof batch, (uint64_t[]){1, 2}, (int64_t[]){1, 1}, .count = 1};
    EACH_OPERAND (x, &f.problem)
        if (has_time(x))
            placed_view(&f.placed, x)->shape[0] = 1;
    require_ok(lr_cache_prepare(f.cache, &batch, NULL));
    require_ok(lr_cache_bind(f.cache, 0, args));
    batch.count = 2;
    require_ok(lr_cache_prepare(f.cache, &batch, NULL));
    require_refusal(run_passes(&f.placed, NULL), LR_ERROR_INVALID,
                    "bound for 1 rows, but the prepared batch has 2 requests");
    require_ok(lr_cache_bind(f.cache, 0, args));
    require_refusal(run_passes(&f.placed, NULL), LR_ERROR_INVALID,
                    "time is 1, but the prepared batch has 2 tokens");
    require_ok(prepare(&f, 1, batch.ids));
    require_refusal(run_passes(&f.placed, NULL), LR_ERROR_INVALID, "bound with lengths");
    expect_state(&f, 1, 0, 0);
    expect_state(&f, 2, 0, 0);
    tear_down(&f);
}

/* Seeded comings and goings. Each request's state is its id, so two in one slot would show. */
static void many_requests_come_and_go(void **state) {
    (void)state;
    enum { MANY = 200, IDS = 300 };
    const lr_cache_options options = {.size = sizeof options, .slots = MANY};
    float x;
    float out;
    lr_causal_conv_args conv = {.size = sizeof conv};
    lr_tensor_wrap(&x, LR_MEMORY_HOST, LR_F32, 3, (int64_t[]){1, 1, 1}, &conv.x);
    lr_tensor_wrap(&out, LR_MEMORY_HOST, LR_F32, 3, (int64_t[]){1, 1, 1}, &conv.out);
    lr_tensor_wrap((float[]){1, 0}, LR_MEMORY_HOST, LR_F32, 2, (int64_t[]){1, 2}, &conv.weight);
    lr_cache *cache;
    require_ok(lr_cache_create(reference_context(), &options, &cache));
    require_ok(lr_cache_add_layer(cache, lr_op_find("causal_conv"), &conv, NULL));
    bool live[IDS] = {false};
    int count = 0;
    unsigned seed = 1;
    for (int step = 0; step < 5000; step++) {
        const int number = rand_r(&seed) % IDS;
        const uint64_t id = (uint64_t)number << 40;
        const lr_batch batch = {.size = sizeof batch, .ids = &id, .count = 1};
        assert_int_equal(lr_cache_has(cache, id), live[number]);
        if (live[number] && rand_r(&seed) % 2) {
            require_ok(lr_cache_release(cache, id));
            live[number] = false;
            count--;
        } else if (!live[number] && count == MANY) {
            require_refusal(lr_cache_prepare(cache, &batch, NULL), LR_ERROR_FULL, "full");
        } else {
            x = (float)number;
            require_ok(lr_cache_prepare(cache, &batch, NULL));
            require_ok(lr_cache_bind(cache, 0, &conv));
            require_ok(lr_causal_conv(reference_context(), &conv, NULL));
            assert_true(out == (live[number] ? x : 0));
            count += !live[number];
            live[number] = true;
        }
    }
    lr_cache_destroy(cache);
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
                    "needs 308");
    require_refusal(lr_cache_import(f.cache, 1, VERSION_1, VERSION_1_BYTES, NULL), LR_ERROR_INVALID,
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
    require_refusal(lr_cache_import(f.cache, 4, VERSION_1, VERSION_1_BYTES, NULL), LR_ERROR_FULL,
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
    char wanted[STATE_BYTES];
    set_up(target_context(((const trial *)*state)->target), &f);
    require_ok(prepare(&f, 1, (uint64_t[]){1}));
    run(&f);
    require_ok(lr_cache_import(f.cache, 2, VERSION_1, VERSION_1_BYTES, NULL));
    write_version_2(wanted);
    require_ok(lr_cache_import(f.cache, 3, wanted, sizeof wanted, NULL));
    for (uint64_t id = 1; id <= 3; id++) {
        require_ok(lr_cache_export(f.cache, id, bytes, sizeof bytes, NULL));
        assert_memory_equal(bytes, wanted, sizeof bytes);
    }
    tear_down(&f);
}

static void every_damaged_bit_is_refused(void **state) {
    (void)state;
    fixture f;
    char bytes[STATE_BYTES];
    set_up(reference_context(), &f);
    for (int bit = 0; bit < 8 * STATE_BYTES; bit++) {
        write_version_2(bytes);
        ((unsigned char *)bytes)[bit / 8] ^= (unsigned char)(1 << bit % 8);
        assert_int_not_equal(lr_cache_import(f.cache, 1, bytes, sizeof bytes, NULL), LR_OK);
    }
    assert_non_null(strstr(lr_last_error(), "the state is damaged"));
    write_version_2(bytes);
    for (uint64_t length = 0; length < STATE_BYTES; length++)
        require_refusal(lr_cache_import(f.cache, 1, bytes, length, NULL), LR_ERROR_INVALID,
                        "truncated");
    expect_live(&f, 0);
    tear_down(&f);
}

static void a_tagged_state_needs_its_model(void **state) {
    (void)state;
    fixture other;
    fixture untagged;
    char bytes[STATE_BYTES];
    set_up_as("Tiny", reference_context(), &other);
    set_up_as(NULL, reference_context(), &untagged);
    write_version_2(bytes);
    require_refusal(lr_cache_import(other.cache, 1, bytes, sizeof bytes, NULL), LR_ERROR_INVALID,
                    "the state is of the model \"tiny\", but this cache's model_tag is \"Tiny\"");
    require_refusal(lr_cache_import(untagged.cache, 1, bytes, sizeof bytes, NULL), LR_ERROR_INVALID,
                    "the state is of the model \"tiny\"");
    require_ok(prepare(&untagged, 1, (uint64_t[]){1}));
    require_ok(lr_cache_export(untagged.cache, 1, bytes, sizeof bytes, NULL));
    require_ok(lr_cache_import(other.cache, 1, bytes, sizeof bytes, NULL));

    char tag[129] = "";
    lr_cache *none;
    const lr_cache_options options = {sizeof options, 1, 0, memset(tag, 'a', 128), 0};
    require_refusal(lr_cache_create(reference_context(), &options, &none), LR_ERROR_INVALID,
                    "options.model_tag has 128 bytes");
    tear_down(&other);
    tear_down(&untagged);
}

static void bad_imports_are_named(void **state) {
    static const struct {
        int at;
        char value;
        const char *message;
    } changes[] = {
        {0, 'l', "not an exported state"},
        {8, 3, "format version 3, but this library reads versions 1 to 2"},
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
        char bytes[VERSION_1_BYTES];
        memcpy(bytes, VERSION_1, sizeof bytes);
        bytes[changes[i].at] = changes[i].value;
        require_refusal(lr_cache_import(f.cache, 1, bytes, sizeof bytes, NULL),
                        changes[i].at == 8 ? LR_ERROR_UNSUPPORTED : LR_ERROR_INVALID,
                        changes[i].message);
    }
    for (uint64_t length = 0; length < VERSION_1_BYTES; length++)
        require_refusal(lr_cache_import(f.cache, 1, VERSION_1, length, NULL), LR_ERROR_INVALID,
                        "truncated");
    require_refusal(lr_cache_import(f.cache, 1, VERSION_1, VERSION_1_BYTES + 1, NULL),
                    LR_ERROR_INVALID, "too long");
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

/* One request takes the fixture's four tokens. */
static lr_status prepare_snapshots(const fixture *f, const uint64_t *ids, const int64_t *tokens) {
    const lr_batch batch = {sizeof batch, (uint64_t[]){1}, (int64_t[]){4}, 1, 0, ids, tokens};
    return lr_cache_prepare(f->cache, &batch, NULL);
}

static void set_up_packed(void **state, fixture *f) {
    set_up(target_context(((const trial *)*state)->target), f);
    EACH_OPERAND (x, &f->problem)
        if (has_time(x))
            require_ok(lr_tensor_permute(placed_view(&f->placed, x), (int32_t[]){1, 0, 2, 3},
                                         placed_view(&f->placed, x)));
}

static void a_snapshot_rolls_a_request_back(void **state) {
    fixture f;
    set_up_packed(state, &f);
    require_ok(prepare_snapshots(&f, (uint64_t[]){2, 3}, NULL));
    run(&f);
    expect_state(&f, 1, 7, 8);
    expect_state(&f, 2, 1, -2);
    require_ok(lr_cache_move(f.cache, 3, 1));
    require_refusal(lr_cache_move(f.cache, 3, 1), LR_ERROR_INVALID, "request 3 is unknown");
    require_ok(lr_cache_move(f.cache, 1, 1));
    expect_state(&f, 1, 3, 4);
    expect_live(&f, 2);

    /* A live request is overwritten, and a count of 0 names none. */
    require_ok(prepare_snapshots(&f, (uint64_t[]){1, 2}, (int64_t[]){0, 3}));
    require_refusal(run_passes(&f.placed, NULL), LR_ERROR_INVALID, "bound without snapshot_tokens");
    run(&f);
    require_ok(lr_cache_move(f.cache, 2, 7));
    expect_state(&f, 7, 5, 6);
    expect_live(&f, 2);
    tear_down(&f);
}

static void a_cancelled_snapshot_reaches_no_newcomer(void **state) {
    fixture f;
    set_up_packed(state, &f);
    require_ok(prepare_snapshots(&f, (uint64_t[]){2, 3}, NULL));
    require_ok(lr_cache_release(f.cache, 3));
    require_ok(lr_cache_fork(f.cache, 1, 4, NULL));
    run(&f);
    expect_state(&f, 4, 0, 0);
    tear_down(&f);
}

static void bad_snapshots_are_named(void **state) {
    const uint64_t ids[] = {2, 3};
    fixture f;
    set_up_packed(state, &f);
    require_refusal(prepare_snapshots(&f, (uint64_t[]){2, 1}, NULL), LR_ERROR_INVALID,
                    "request 1 is in the batch twice");
    require_refusal(prepare_snapshots(&f, ids, (int64_t[]){2, 2}), LR_ERROR_INVALID,
                    "snapshot_tokens[0, 1] is 2, but must be 0 or above 2");
    require_refusal(prepare_snapshots(&f, ids, (int64_t[]){5, 0}), LR_ERROR_INVALID,
                    "snapshot_tokens[0, 0] is 5, but must be 0 or at most the length, 4");
    require_refusal(prepare_snapshots(&f, NULL, (int64_t[]){1, 2}), LR_ERROR_INVALID,
                    "snapshot_ids is null");
    expect_live(&f, 0);

    require_ok(prepare_snapshots(&f, ids, NULL));
    require_refusal(prepare_snapshots(&f, (uint64_t[]){2, 4}, NULL), LR_ERROR_FULL, "needs 1 more");
    lr_token_shift_args first_release = {.size = offsetof(lr_token_shift_args, snapshot_slots)};
    require_refusal(lr_cache_bind(f.cache, 0, &first_release), LR_ERROR_INVALID,
                    "the batch needs snapshot_slots, but args.size is");
    assert_int_equal(first_release.state_in.dtype, 0);
    tear_down(&f);
}

void add_cache_tests(void) {
#define ADD(function, where) add_test(function, (trial){.target = (where)}, "cache/" #function)
    ADD(bad_imports_are_named, NULL);
    ADD(bad_layers_are_named, NULL);
    ADD(every_damaged_bit_is_refused, NULL);
    ADD(a_tagged_state_needs_its_model, NULL);
    ADD(many_requests_come_and_go, NULL);
    for (const target *t = targets; t->name; t++) {
        ADD(slots_are_kept_apart, t);
        ADD(a_cancelled_request_reaches_no_newcomer, t);
        ADD(calls_must_fit_the_batch, t);
        ADD(refusals_change_nothing, t);
        ADD(exports_have_one_format, t);
        ADD(a_snapshot_rolls_a_request_back, t);
        ADD(a_cancelled_snapshot_reaches_no_newcomer, t);
        ADD(bad_snapshots_are_named, t);
    }
}
