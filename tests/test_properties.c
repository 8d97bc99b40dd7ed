/* What must hold of every op, stated on its schema alone. */
#include "harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const arrangement GUARDED = {.margin = 64};

static bool has_time(const operand *x) {
    return x->dtype && x->info.rank > 1 && !strcmp(x->info.axes[1], "time");
}

static bool is_pool(const operand *x) {
    return x->dtype && has_role(x, LR_FIELD_STATE);
}

/* The elements of one token or one slot. */
static int64_t unit_elements(const operand *x) {
    return operand_elements(x) / x->shape[has_time(x) ? 1 : 0];
}

static const int64_t *offsets_of(const problem *p, int64_t *sequences) {
    const operand *offsets = find_operand(p, "seq_offsets");
    *sequences = offsets->shape[0] - 1;
    return offsets->values;
}

/* The sample under other words and another arrangement must give the same bits. */
static void compare_with_variants(void **state, int count, const char *const *words,
                                  const arrangement *how) {
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    problem p;
    results plain;
    make_problem(t, "", &p);
    run_checked(context, &p, GUARDED, &plain);
    for (int i = 0; i < count; i++) {
        problem variant;
        results got;
        make_problem(t, words[i], &variant);
        run_checked(context, &variant, how[i], &got);
        require(same_bits(&p, &got, &plain) || COMPLAIN("variant %d: %s", i, complaint()));
        results_free(&got);
        problem_free(&variant);
    }
    results_free(&plain);
    problem_free(&p);
}

static void twice_gives_the_same_bits(void **state) {
    compare_with_variants(state, 1, (const char *[]){""}, &GUARDED);
}

static void in_place_equals_out_of_place(void **state) {
    compare_with_variants(state, 2, (const char *[]){"in_place", "in_place transposed"},
                          (arrangement[]){GUARDED, GUARDED});
}

static void strided_equals_dense(void **state) {
    static const arrangement how[] = {
        {.margin = 8, .padding = 8}, /* slices of a fused projection, at each alignment */
        {.margin = 4, .padding = 4},      {.margin = 2, .padding = 2},
        {.margin = 1, .padding = 3},      {.margin = 1, .reversed = true},
        {.margin = 1, .backwards = true},
    };
    compare_with_variants(state, COUNT_OF(how),
                          (const char *[]){"", "transposed", "", "transposed", "", ""}, how);
}

/* A staged operand would show as more workspace. */
static void slices_and_pools_are_not_staged(void **state) {
    static const arrangement how[] = {{0}, {.margin = 1, .padding = 3}};
    const trial *t = *state;
    lr_query queries[2] = {{.size = sizeof(lr_query)}, {.size = sizeof(lr_query)}};
    for (int i = 0; i < 2; i++) {
        problem p;
        placement placed;
        make_problem(t, i ? "transposed" : "", &p);
        require(place(target_context(t->target), &p, how[i], &placed));
        require_ok(lr_op_query(placed.context, p.op, placed.args, &queries[i]));
        unplace(&placed);
        problem_free(&p);
    }
    assert_int_equal(queries[1].workspace_bytes, queries[0].workspace_bytes);
}

static void threads_change_no_bits(void **state) {
    const trial *t = *state;
    problem p;
    results many;
    results one;
    make_problem(t, "", &p);
    lr_context *single = new_context(t->target, 1);
    lr_context_info info = {.size = sizeof info};
    require_ok(lr_context_describe(single, &info));
    assert_in_range(info.threads, 0, 1);
    require(solve(target_context(t->target), &p, &many) && solve(single, &p, &one));
    require(same_bits(&p, &many, &one));
    lr_context_destroy(single);
    results_free(&many);
    results_free(&one);
    problem_free(&p);
}

/* A stride of 0 along time repeats the first token. */
static void broadcast_equals_repeated(void **state) {
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    problem p;
    placement placed;
    results repeated;
    results broadcast;
    make_problem(t, "", &p);
    require(place(context, &p, GUARDED, &placed));
    EACH_OPERAND (x, &p) {
        if (!has_time(x) || is_output(x))
            continue;
        placed_view(&placed, x)->strides[1] = 0;
        for (int64_t i = unit_elements(x), unit = i, end = operand_elements(x); i < end; i++)
            ((float *)x->values)[i] = ((float *)x->values)[i - unit];
    }
    require_ok(lr_op_forward(context, p.op, placed.args, NULL));
    require(fetch_results(&placed, &broadcast) && solve(context, &p, &repeated));
    require(same_bits(&p, &broadcast, &repeated));
    unplace(&placed);
    results_free(&repeated);
    results_free(&broadcast);
    problem_free(&p);
}

/* Runs tokens [begin, end) of a packed problem as a call of their own, which continues a sequence's
 * state in `so_far` and adds its outputs there. */
static void run_piece(lr_context *context, const problem *whole, int64_t sequence, int64_t begin,
                      int64_t end, results *so_far) {
    problem piece = *whole;
    results got;
    find_operand(&piece, "seq_offsets")->dtype = 0;
    EACH_OPERAND (x, &piece) {
        const ptrdiff_t i = x - piece.operands;
        if (is_output(x))
            x->values = NULL;
        else if (has_time(x))
            x->values = (float *)x->values + begin * unit_elements(x);
        else if (is_pool(x))
            x->values = so_far->of[i + 1] + sequence * unit_elements(x);
        if (has_time(x) || is_pool(x))
            x->shape[has_time(x)] = has_time(x) ? end - begin : 1;
    }
    require(solve(context, &piece, &got));
    EACH_OPERAND (x, &piece) {
        const ptrdiff_t i = x - piece.operands;
        if (is_output(x))
            memcpy(so_far->of[i] +
                       (has_time(x) ? begin : sequence) * unit_elements(&whole->operands[i]),
                   got.of[i], (size_t)operand_elements(x) * sizeof(float));
    }
    results_free(&got);
}

/* Each sequence alone, in one call or cut after its first token and again near its middle. */
static void compare_with_pieces(const trial *t, const char *words, bool split) {
    lr_context *context = target_context(t->target);
    problem p;
    results together;
    results apart = {0};
    make_problem(t, words, &p);
    require(solve(context, &p, &together));
    EACH_OPERAND (x, &p) {
        if (!is_output(x))
            continue;
        float *values = allocate(operand_elements(x), sizeof *values);
        if (is_pool(x))
            memcpy(values, x[-1].values, (size_t)operand_elements(x) * sizeof *values);
        apart.of[x - p.operands] = values;
    }

    int64_t sequences;
    const int64_t *offsets = offsets_of(&p, &sequences);
    for (int64_t s = 0; s < sequences; s++) {
        const int64_t length = split ? offsets[s + 1] - offsets[s] : 0;
        const int64_t cuts[] = {offsets[s], offsets[s] + (length > 1), offsets[s] + length / 2,
                                offsets[s + 1]};
        for (int i = split ? 0 : 2; i < 3; i++)
            run_piece(context, &p, s, cuts[i], cuts[i + 1], &apart);
    }
    require(*words ? same_bits(&p, &apart, &together) : within_bounds(&p, &apart, &together));
    results_free(&together);
    results_free(&apart);
    problem_free(&p);
}

static void packed_equals_separate(void **state) {
    compare_with_pieces(*state, "", false);
}

static void split_equals_whole(void **state) {
    compare_with_pieces(*state, "", true);
}

static void recurrent_splits_to_the_same_bits(void **state) {
    compare_with_pieces(*state, "algorithm=recurrent", true);
}

static void nan_stays_in_its_sequence(void **state) {
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    problem p;
    results clean;
    int64_t sequences;
    make_problem(t, "", &p);
    const int64_t *offsets = offsets_of(&p, &sequences);
    require(solve(context, &p, &clean));

    /* Poison the even sequences, so that each odd one lies between two. */
    for (int64_t s = 0; s < sequences; s += 2)
        EACH_OPERAND (x, &p) {
            const int64_t unit =
                (has_time(x) || is_pool(x)) && !is_output(x) ? unit_elements(x) : 0;
            const int64_t end = (has_time(x) ? offsets[s + 1] : s + 1) * unit;
            for (int64_t i = (has_time(x) ? offsets[s] : s) * unit; i < end; i++)
                ((float *)x->values)[i] = NAN;
        }
    results got;
    require(solve(context, &p, &got));
    for (int64_t s = 0; s < sequences; s++)
        EACH_OPERAND (x, &p) {
            if (!is_output(x))
                continue;
            const ptrdiff_t i = x - p.operands;
            const int64_t first = (has_time(x) ? offsets[s] : s) * unit_elements(x);
            const int64_t count =
                (has_time(x) ? offsets[s + 1] - offsets[s] : 1) * unit_elements(x);
            if (s % 2)
                assert_memory_equal(got.of[i] + first, clean.of[i] + first, count * sizeof(float));
            else
                assert_true(!count || isnan(got.of[i][first]));
        }
    results_free(&got);
    results_free(&clean);
    problem_free(&p);
}

/* The sample's descriptor without data, with so many tokens and sequences. */
static uint64_t workspace_for(const placement *placed, int64_t time, int64_t sequences,
                              bool packed) {
    EACH_OPERAND (x, placed->problem) {
        if (!x->dtype)
            continue;
        int64_t shape[LR_MAX_RANK];
        memcpy(shape, x->shape, sizeof shape);
        if (has_time(x)) {
            shape[0] = packed ? 1 : sequences;
            shape[1] = time;
        } else if (is_pool(x) || x->info.type == LR_TYPE_INDEX) {
            shape[0] = sequences + !is_pool(x);
        }
        lr_tensor *view = placed_view(placed, x);
        require_ok(lr_tensor_wrap(NULL, LR_MEMORY_HOST, x->dtype, x->info.rank, shape, view));
        if (x->info.type == LR_TYPE_INDEX && !packed)
            view->dtype = 0;
    }
    lr_query query = {.size = sizeof query};
    require_ok(lr_op_query(placed->context, placed->problem->op, placed->args, &query));
    return query.workspace_bytes;
}

static void workspace_serves_smaller_calls(void **state) {
    static const int64_t counts[] = {0, 1, 2, 7, 11, 12, 13, 63, 64, 65, 511, 513, 4000, 70000};
    const trial *t = *state;
    problem p;
    placement placed;
    make_problem(t, "", &p);
    require(place(target_context(t->target), &p, GUARDED, &placed));
    for (int packed = 0; packed < 2; packed++)
        for (int i = 1; i < COUNT_OF(counts); i++)
            for (int j = 1; j < COUNT_OF(counts); j++) {
                const uint64_t bytes = workspace_for(&placed, counts[i], counts[j], packed);
                assert_in_range(workspace_for(&placed, counts[i - 1], counts[j], packed), 0, bytes);
                assert_in_range(workspace_for(&placed, counts[i], counts[j - 1], packed), 0, bytes);
            }
    unplace(&placed);
    problem_free(&p);
}

void add_property_tests(void) {
#define ADD(function) add_cases(function, #function, *table, (*table)->samples)
    for (const case_table *const *table = case_tables; *table; table++) {
        problem p;
        problem_start(&p, (*table)->op);
        ADD(twice_gives_the_same_bits);
        ADD(strided_equals_dense);
        ADD(slices_and_pools_are_not_staged);
        ADD(broadcast_equals_repeated);
        ADD(threads_change_no_bits);
        ADD(workspace_serves_smaller_calls);
        if (!find_operand(&p, "seq_offsets"))
            continue;
        ADD(in_place_equals_out_of_place);
        ADD(packed_equals_separate);
        ADD(split_equals_whole);
        ADD(nan_stays_in_its_sequence);
        if (find_operand(&p, "algorithm"))
            ADD(recurrent_splits_to_the_same_bits);
    }
}
