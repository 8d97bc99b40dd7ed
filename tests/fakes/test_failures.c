/* Each allocation and driver call of a context's life fails in turn. The call that meets it either
 * works or fails as the device's fault, works when it is tried again, and leaks nothing. */
#include "../harness.h"
#include "fakes.h"

#include <linrec/serving.h>
#include <stdlib.h>

typedef struct {
    uint64_t trace; /* of the launches of the calls that worked */
    results results;
} outcome;

static bool is_settled(lr_status status, int tries, outcome *o) {
    require(!fake.misuse || COMPLAIN("%s", fake.misuse));
    require(!fake.contexts || COMPLAIN("the thread's context has changed"));
    if (status == LR_OK) {
        o->trace = o->trace * 31 + fake.trace;
        return true;
    }
    const bool blameless =
        status == LR_ERROR_MEMORY || status == LR_ERROR_DEVICE || status == LR_ERROR_UNAVAILABLE;
    require((fake.failed && !tries && blameless) ||
            COMPLAIN("try %d after a failure of %s gave %d: %s", tries,
                     fake.failed ? fake.failed : "nothing", status, lr_last_error()));
    return false;
}

#define ATTEMPT(call)                                                                              \
    for (int tries = 0; fake.trace = 0, !is_settled(call, tries, o); tries++)                      \
    continue

/* For helpers that give only a complaint. */
static lr_status status_of(bool done) {
    return done ? LR_OK : LR_ERROR_DEVICE;
}

static void serve(const placement *placed, outcome *o) {
    const lr_cache_options options = {.size = sizeof options, .slots = 4};
    const lr_batch batch = {.size = sizeof batch, .ids = (uint64_t[]){7, 3}, .count = 2};
    lr_cache *cache;
    lr_cache_info info = {.size = sizeof info};
    ATTEMPT(lr_cache_create(placed->context, &options, &cache));
    for (int layer = 0; layer < 2; layer++)
        ATTEMPT(lr_cache_add_layer(cache, placed->problem->op, placed->args, NULL));
    ATTEMPT(lr_cache_prepare(cache, &batch, NULL));
    ATTEMPT(lr_cache_fork(cache, 3, 4, NULL));
    require_ok(lr_cache_describe(cache, &info));
    void *bytes = allocate(1, info.state_bytes);
    ATTEMPT(lr_cache_export(cache, 4, bytes, info.state_bytes, NULL));
    ATTEMPT(lr_cache_import(cache, 5, bytes, info.state_bytes, NULL));
    require_ok(lr_cache_describe(cache, &info));
    assert_true(info.live == 4 && info.layers == 2);
    free(bytes);
    lr_cache_destroy(cache);
}

static void shard(const placement *placed, outcome *o) {
    lr_mamba2_args whole = *(const lr_mamba2_args *)placed->args;
    lr_mamba2_args part = {.size = sizeof part};
    whole.norm_groups = 2;
    ATTEMPT(lr_mamba2_shard(placed->context, &whole, 1, 2, &part, NULL));
    lr_mamba2_shard_free(placed->context, &part);
}

static void adopt(const lr_context *owner, outcome *o) {
    lr_context_info info = {.size = sizeof info};
    require_ok(lr_context_describe(owner, &info));
    const lr_context_options options = {.size = sizeof options,
                                        .backend = info.selector,
                                        .queue = info.queue,
                                        .flags = LR_USE_QUEUE};
    lr_context *guest = NULL;
    if (info.queue)
        ATTEMPT(lr_context_create(&options, &guest));
    lr_context_destroy(guest);
}

static void live(const trial *t, const problem *p, outcome *o) {
    const lr_context_options options = {
        .size = sizeof options, .backend = t->path, .flags = LR_CHECK_INDICES};
    lr_context *context;
    placement placed = {0};
    ATTEMPT(lr_context_create(&options, &context));
    adopt(context, o);
    ATTEMPT((unplace(&placed), status_of(place(context, p, (arrangement){0}, &placed))));
    ATTEMPT(lr_op_forward(context, p->op, placed.args, NULL));
    if (p->trains)
        ATTEMPT(lr_op_backward(context, p->op, placed.args, placed.grads, NULL));
    ATTEMPT(lr_synchronize(context, NULL));
    ATTEMPT((results_free(&o->results), status_of(fetch_results(&placed, &o->results))));
    if (has_sequences(t->table))
        serve(&placed, o);
    if (p->op == lr_op_find("mamba2"))
        shard(&placed, o);
    unplace(&placed);
    lr_context_destroy(context);
    assert_int_equal(fake.contexts, 0);
}

void fail_each_call(const trial *t, const char *words) {
    problem p;
    outcome clean = {0};
    target_context(t->target);
    make_problem(t, words, &p);
    live(t, &p, &clean);
    const int64_t alive = fake.alive;
    int64_t turn = 0;
    do {
        outcome o = {0};
        fake.failed = NULL;
        fake.countdown = ++turn;
        live(t, &p, &o);
        fake.countdown = 0;
        require((fake.alive == alive && same_bits(&p, &o.results, &clean.results)) ||
                COMPLAIN("a failure of %s leaks, or changes a result", fake.failed));
        require(o.trace == clean.trace ||
                COMPLAIN("a failure of %s changes the work", fake.failed));
        results_free(&o.results);
    } while (fake.failed);
    assert_true(turn > 5);
    results_free(&clean.results);
    problem_free(&p);
}

/* With time adjacent, tensors are staged and copies need stand-ins. */
static void each_call_fails_in_turn(void **state) {
    fail_each_call(*state, "time-fastest");
}

void add_failure_tests(void) {
    for (const case_table *const *table = case_tables; *table; table++)
        for (const target *t = targets; t->name; t++) {
            trial sample = {t, *table, (*table)->samples, LR_BF16, "", false};
            append(sample.path, sizeof sample.path, "%s",
                   strcmp(t->backend, "cuda") ? t->backend : "cuda:1"); /* not the current one */
            if (!t->setting)
                add_test(each_call_fails_in_turn, sample, "%s/each_call_fails", (*table)->op);
        }
}
