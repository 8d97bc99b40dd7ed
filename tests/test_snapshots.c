/* A snapshot is the final state of a call on that prefix. The reference backend shares core's
 * handling of snapshots, so these tests compare with calls that have none. */
#include "harness.h"

#include <string.h>

/* The second sequence has a snapshot in the row that it starts from, and one at its end. */
#define MIXED_BATCH                                                                                \
    "packed=3+140+0+1+70 in_place slots=16 slots_in=0,1,2,3,4 slots_out=0,5,2,3,6 "                \
    "snapshot_slots=7,8,-1,-1,-1/9,10,1,11,12/-1,-1,-1,-1,-1/13,-1,-1,-1,-1/-1,14,-1,15,-1 "
#define COUNTS "snapshot_tokens=1,3,0,0,0/1,63,64,65,140/0,0,0,0,0/1,0,0,0,0/9,30,0,66,0 "
#define ONE_PROMPT(length)                                                                         \
    "packed=" #length " in_place slots=4 slots_in=0 slots_out=1 snapshot_slots=2,3 "

static int64_t index_at(const problem *p, const char *name, int64_t i, int64_t if_absent) {
    const operand *x = find_operand(p, name);
    return x->dtype ? ((const int64_t *)x->values)[i] : if_absent;
}

/* Runs the first tokens of a sequence alone, and compares them and their state with the whole
 * call's outputs and with that row of its pools. */
static void check_prefix(lr_context *context, const problem *whole, const results *all,
                         int64_t sequence, int64_t tokens, int64_t row, bool exactly) {
    const int64_t begin = index_at(whole, "seq_offsets", sequence, 0);
    const int64_t start = index_at(whole, "slots_in", sequence, 0);
    problem p = forward_part(whole);
    results got = {0};
    results want;
    p.in_place = false;
    EACH_OPERAND (x, &p) {
        if (is_index(x))
            x->dtype = 0;
        if (!has_time(x) && !is_pool(x))
            continue;
        const int64_t first = (has_time(x) ? begin : is_output(x) ? row : start) * unit_elements(x);
        got.of[x - p.operands] = is_output(x) ? all->of[x - p.operands] + first : NULL;
        x->values = is_output(x) ? NULL : (float *)x->values + first;
        x->shape[has_time(x)] = has_time(x) ? tokens : 1;
    }
    require(solve(context, &p, &want));
    require((exactly ? same_bits(&p, &got, &want) : within_bounds(&p, &got, &want)) ||
            COMPLAIN("sequence %lld after %lld tokens: %s", (long long)sequence, (long long)tokens,
                     complaint()));
    results_free(&want);
}

static void check_snapshots(const trial *t, const char *words, bool exactly) {
    lr_context *context = target_context(t->target);
    problem p;
    results got;
    make_problem(t, words, &p);
    run_checked(context, &p, (arrangement){.margin = 64}, &got);
    const operand *table = find_operand(&p, "snapshot_slots");
    for (int64_t s = 0; s < table->shape[0]; s++) {
        const int64_t length =
            index_at(&p, "seq_offsets", s + 1, 0) - index_at(&p, "seq_offsets", s, 0);
        for (int64_t i = 0, at = s * table->shape[1]; i < table->shape[1]; i++, at++) {
            const int64_t row = index_at(&p, "snapshot_slots", at, 0);
            if (row >= 0)
                check_prefix(context, &p, &got, s, index_at(&p, "snapshot_tokens", at, i + 1), row,
                             exactly);
        }
        check_prefix(context, &p, &got, s, length, index_at(&p, "slots_out", s, 0), exactly);
    }
    results_free(&got);
    problem_free(&p);
}

static void in_a_mixed_batch(void **state) {
    check_snapshots(*state, MIXED_BATCH COUNTS, false);
    check_snapshots(*state, MIXED_BATCH, false);
}

static void in_a_prompt_that_is_split_in_time(void **state) {
    check_snapshots(*state, ONE_PROMPT(1300) "snapshot_tokens=650,1299", false);
}

static void have_the_bits_of_the_prefix(void **state) {
    check_snapshots(*state, MIXED_BATCH COUNTS "algorithm=recurrent", true);
    check_snapshots(*state, MIXED_BATCH "algorithm=recurrent", true);
    check_snapshots(*state, ONE_PROMPT(261) "snapshot_tokens=64,256 algorithm=invariant", true);
}

/* Slot 99 is past the pool, but is only in entries that are skipped. */
static void skipped_entries_are_valid(void **state) {
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    problem p;
    problem plain;
    results got;
    results want;
    make_problem(t, "packed=20+2 in_place slots=3", &plain);
    make_problem(t,
                 "packed=20+2 in_place slots=3 snapshot_slots=99,-1,99,99/99,99,99,99 "
                 "snapshot_tokens=0,9,9,21/-1,3,2,1",
                 &p);
    require(solve(context, &p, &got) && solve(context, &plain, &want));
    require_ok(lr_synchronize(context, NULL));
    require(within_bounds(&p, &got, &want));
    results_free(&got);
    results_free(&want);
    problem_free(&p);
    problem_free(&plain);
}

static void bad_tables_are_named(void **state) {
    static const char *const faults[][2] = {
        {"snapshot_slots=2,3/4,5 snapshot_tokens=1,2/1,2", "snapshot_slots[1, 1] is 5, but"},
        {"snapshot_slots=2,3/4,3", "snapshot_slots[0, 1] and snapshot_slots[1, 1] are both 3"},
        {"snapshot_slots=2,2/3,4", "snapshot_slots[0, 0] and snapshot_slots[0, 1] are both 2"},
        {"snapshot_slots=0/2", "slots_out[0] and snapshot_slots[0, 0] are both 0"},
        {"slots_in=0,1 slots_out=0,-1 snapshot_slots=1/2",
         "slots_in[1] is 1, which snapshot_slots[0, 0] overwrites in place"},
        {"snapshot_tokens=1/1", "snapshot_tokens is set, but it needs snapshot_slots"},
        {"snapshot_slots=2/3 snapshot_tokens=1,2/1,2", "snapshot_tokens.shape[1] is 2"},
        {"snapshot_slots=2", "snapshot_slots.shape[0] is 1, but sequences is 2"},
    };
    const trial *t = *state;
    for (int i = 0; i < COUNT_OF(faults); i++) {
        char words[512] = "";
        problem p;
        results got = {0};
        append(words, sizeof words, "%s %s packed=3+4 in_place slots=5 %s", t->table->op,
               t->test_case->words, faults[i][0]);
        assert_false(problem_from_words(&p, words, false) &&
                     solve(target_context(t->target), &p, &got));
        if (!strstr(complaint(), faults[i][1]))
            fail_msg("\"%s\" lacks \"%s\"", complaint(), faults[i][1]);
        results_free(&got);
        problem_free(&p);
    }
}

static void backward_refuses_them(void **state) {
    const trial *t = *state;
    problem p;
    placement placed;
    make_problem(t, "packed=3+4 slots=4 snapshot_slots=2/3", &p);
    require(place(target_context(t->target), &p, (arrangement){0}, &placed));
    require_refusal(lr_op_backward(placed.context, p.op, placed.args, placed.grads, NULL),
                    LR_ERROR_INVALID, "snapshot_slots is set, but backward takes no snapshots");
    unplace(&placed);
    problem_free(&p);
}

void add_snapshot_tests(void) {
#define ADD(function) add_cases(function, "snapshots/" #function, *table, (*table)->samples)
#define ADD_ON_HOST(function)                                                                      \
    add_test(function, (trial){target_named("cpu"), *table, (*table)->samples, LR_F32, "", false}, \
             "%s/snapshots/" #function, (*table)->op)
    for (const case_table *const *table = case_tables; *table; table++) {
        problem p;
        if (!problem_start(&p, (*table)->op) || !has_sequences(*table))
            continue;
        ADD(in_a_mixed_batch);
        ADD(in_a_prompt_that_is_split_in_time);
        ADD(skipped_entries_are_valid);
        if (find_operand(&p, "algorithm") && !(*table)->multiplies)
            ADD(have_the_bits_of_the_prefix);
        ADD_ON_HOST(bad_tables_are_named);
        if (p.info.has_backward)
            ADD_ON_HOST(backward_refuses_them);
    }
}
