/* Seeded random offsets and slots: negative, huge and decreasing. */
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

/* The first index tensor that the check should refuse, or NULL. Clashes aside. */
static const char *first_fault(const problem *p, int time) {
    EACH_OPERAND (x, p) {
        const int64_t *values = x->values;
        const bool offsets = !strcmp(x->name, "seq_offsets");
        for (int64_t i = 0; x->dtype && x->info.type == LR_TYPE_INDEX && i < x->shape[0]; i++)
            if (offsets ? values[i] < (i ? values[i - 1] : 0) || values[i] > time
                        : values[i] >= SLOTS)
                return x->name;
    }
    return NULL;
}

static void check_names_the_fault(lr_context *checking, const problem *p, int time) {
    const char *fault = first_fault(p, time);
    placement placed;
    require(place(checking, p, (arrangement){0}, &placed));
    if (fault)
        require_refusal(run_passes(&placed, NULL), LR_ERROR_INVALID, fault);
    else
        require_ok(run_passes(&placed, NULL));
    unplace(&placed);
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
        if (clashes) {
            run_checked(context, &p, (arrangement){.margin = 64}, &got);
            results_free(&got);
        } else {
            check_against_reference(context, &p);
            check_names_the_fault(checking, &p, time);
        }
        problem_free(&p);
    }
    lr_context_destroy(checking);
}

void add_index_tests(void) {
    for (const case_table *const *table = case_tables; *table; table++)
        if (has_sequences(*table))
            add_cases(random_indices, "random_indices", *table, (*table)->samples);
}
