/* Bad offsets and slots: the host refuses them, and a device bounds and reports them. */
#include "harness.h"

#include <inttypes.h>
#include <stdlib.h>

enum { SEQUENCES = 5, SLOTS = 6, ROUNDS = 9 };

static int64_t draw_index(unsigned *seed, bool wide, int64_t good) {
    static const int64_t wild[] = {-1,
                                   -2,
                                   INT32_MIN,
                                   INT32_MAX,
                                   1 << 24,
                                   INT64_MIN,
                                   INT64_MAX,
                                   INT64_C(1) << 32,
                                   -(INT64_C(1) << 32) + 1};
    if (rand_r(seed) % 4)
        return good;
    return wild[rand_r(seed) % (wide ? COUNT_OF(wild) : 5)];
}

/* Without `clashes`, no two sequences store to one slot, so the results are defined. */
static void draw_words(unsigned *seed, int time, bool slots, bool clashes, char words[1024]) {
    static const char *const names[] = {"seq_offsets", "slots_in", "slots_out"};
    append(words, 1024, "time=%d slots=%d %s", time, SLOTS, clashes ? "in_place" : "");
    for (int field = 0; field < (slots ? 3 : 1); field++) {
        const bool wide = rand_r(seed) % 2;
        const int turn = rand_r(seed) % SLOTS;
        append(words, 1024, " %s=%s %s=", names[field], wide ? "i64" : "i32", names[field]);
        for (int i = 0; i < SEQUENCES + !field; i++) {
            const int good = !field                  ? rand_r(seed) % ((i + 1) * time / SEQUENCES)
                             : field == 1 || clashes ? rand_r(seed) % (SLOTS + 1)
                                                     : (turn + i) % (SLOTS + 1);
            append(words, 1024, "%" PRId64 ",", draw_index(seed, wide, good));
        }
    }
}

static void random_indices(void **state) {
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    const int time = t->test_case->tier == TINY ? 40 : 150;
    setenv("LINREC_CHECK", "1", 1);
    lr_context *checking = new_context(t->target, 0);
    unsetenv("LINREC_CHECK");
    unsigned seed = (unsigned)(time + t->act);
    for (int round = 0; round < ROUNDS; round++) {
        char words[1024] = "";
        problem p;
        results got;
        const bool clashes = round % 3 == 2;
        draw_words(&seed, time, round % 3, clashes, words);
        make_problem(t, words, &p);
        if (!clashes) {
            check_against_reference(context, &p);
        } else if (!is_on_host(context)) {
            run_checked(context, &p, (arrangement){.margin = 64}, &got);
            results_free(&got);
        }
        if (first_bad_index(&p) && !clashes)
            require_index_refusal(checking, &p);
        problem_free(&p);
    }
    lr_context_destroy(checking);
}

/* A device reports an index alone, whichever kernel takes its sequence, and only once. */
static void one_bad_index_is_named(void **state) {
    static const char *const faults[][2] = {
        {"time=40 seq_offsets=30,9,1", "seq_offsets["},
        {"time=40 seq_offsets=0,9,41", "seq_offsets[2]"},
        {"time=40 seq_offsets=-1,9,40", "seq_offsets[0]"},
        {"packed=1+30+0 slots=3 slots_in=3,1,2", "slots_in[0]"},
        {"packed=1+30+0 slots=3 slots_in=0,3,2", "slots_in[1]"},
        {"packed=1+30+0 slots=3 slots_out=0,3,2", "slots_out[1]"},
        {"packed=1+30+0 slots=3 slots_out=0,1,3", "slots_out[2]"},
        {"seq_offsets=none batch=2 time=1 slots=3 slots_in=0,7", "slots_in[1]"},
        {"seq_offsets=none batch=2 time=1 slots=3 slots_out=7,0", "slots_out[0]"},
    };
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    for (int i = 0; i < COUNT_OF(faults); i++) {
        problem p;
        placement placed;
        make_problem(t, faults[i][0], &p);
        require(place(context, &p, (arrangement){0}, &placed));
        const lr_status status = lr_op_forward(context, p.op, placed.args, NULL);
        require_refusal(is_on_host(context) || status ? status : lr_synchronize(context, NULL),
                        LR_ERROR_INVALID, faults[i][1]);
        require_ok(lr_synchronize(context, NULL));
        unplace(&placed);
        problem_free(&p);
    }
}

static void conflicts_on_the_host_are_refused(void **state) {
    static const char *const conflicts[][2] = {
        {"slots_in=0,1,2 slots_out=2,1,2", "slots_out[0] and slots_out[2] are both 2"},
        {"slots_in=0,0,2 slots_out=0,1,2", "slots_in[1] is 0, which slots_out[0] overwrites"},
    };
    const trial *t = *state;
    for (int i = 0; i < COUNT_OF(conflicts); i++) {
        char words[128] = "";
        problem p;
        results got;
        append(words, sizeof words, "packed=1+3+2 in_place %s", conflicts[i][0]);
        make_problem(t, words, &p);
        assert_false(solve(target_context(t->target), &p, &got));
        assert_non_null(strstr(complaint(), conflicts[i][1]));
        problem_free(&p);
    }
}

void add_index_tests(void) {
    for (const case_table *const *table = case_tables; *table; table++) {
        if (!has_sequences(*table))
            continue;
        add_cases(random_indices, "random_indices", *table, (*table)->samples);
        add_cases(one_bad_index_is_named, "one_bad_index_is_named", *table, (*table)->samples);
        add_test(conflicts_on_the_host_are_refused,
                 (trial){target_named("cpu"), *table, (*table)->samples, LR_F32, "", false},
                 "%s/conflicts_on_the_host_are_refused", (*table)->op);
    }
}
