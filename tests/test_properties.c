/* What must hold of every op, stated on its schema alone. */
#include "harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const arrangement GUARDED = {.margin = 64};

static const int64_t *offsets_of(const problem *p, int64_t *sequences) {
    const operand *offsets = find_operand(p, "seq_offsets");
    *sequences = offsets->shape[0] - 1;
    return offsets->values;
}

/* cuBLAS chooses its kernel, and so the order of its sums, by the strides and alignment. */
static bool has_steady_bits(const trial *t, arrangement how) {
    const bool dense = !how.padding && !how.reversed && !how.backwards;
    return dense || !t->table->multiplies || strcmp(t->target->backend, "cuda") != 0;
}

/* With its lanes along time, the convolution adds up its filter's gradient in another order. */
static void require_same_bits(const trial *t, const problem *p, arrangement how, const results *got,
                              const results *want, int variant) {
    problem steady = *p;
    const bool by_time = how.reversed || p->operands[0].time_fastest;
    EACH_OPERAND (x, &steady)
        if (!has_steady_bits(t, how) || (by_time && !strcmp(t->table->op, "causal_conv") &&
                                         x->is_gradient && !has_time(x) && !is_pool(x)))
            x->dtype = 0;
    require((within_bounds(p, got, want) && same_bits(&steady, got, want)) ||
            COMPLAIN("variant %d: %s", variant, complaint()));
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
        require_same_bits(t, &variant, how[i], &got, &plain, i);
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
        {.margin = 1, .backwards = true}, {0},
        {.margin = 1, .padding = 3},
    };
    compare_with_variants(state, COUNT_OF(how),
                          (const char *[]){"", "transposed", "", "transposed", "", "",
                                           "time-fastest", "time-fastest"},
                          how);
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
    require_ok(run_passes(&placed, NULL));
    require(fetch_results(&placed, &broadcast) && solve(context, &p, &repeated));
    require(same_bits(&p, &broadcast, &repeated));
    unplace(&placed);
    results_free(&repeated);
    results_free(&broadcast);
    problem_free(&p);
}

/* Tokens [begin, end) of one sequence of a packed problem. */
typedef struct {
    int64_t sequence;
    int64_t begin;
    int64_t end;
    results got;
} piece;

/* Runs a piece as a call of its own. Its states come from the piece before it and their gradients
 * from the piece after it, where there is one. */
static void run_piece(lr_context *context, const problem *whole, piece *own, const piece *before,
                      const piece *after) {
    problem p = *whole;
    find_operand(&p, "seq_offsets")->dtype = 0;
    EACH_OPERAND (x, &p) {
        const ptrdiff_t i = x - p.operands;
        const piece *neighbour = x->is_gradient ? after : before;
        if (is_output(x))
            x->values = NULL;
        else if (has_time(x))
            x->values = (float *)x->values + own->begin * unit_elements(x);
        else if (is_pool(x) && neighbour)
            x->values = neighbour->got.of[x->is_gradient ? i - 1 : i + 1];
        else if (is_pool(x))
            x->values = (float *)x->values + own->sequence * unit_elements(x);
        if (has_time(x) || is_pool(x))
            x->shape[has_time(x)] = has_time(x) ? own->end - own->begin : 1;
    }
    results_free(&own->got);
    require(solve(context, &p, &own->got));
}

/* A sequence's state is its last piece's, and that state's gradient its first piece's. The
 * gradients of parameters add up. */
static void gather(const problem *whole, const piece *own, bool first, bool last, results *all) {
    EACH_OPERAND (x, whole) {
        const ptrdiff_t i = x - whole->operands;
        if (!is_output(x) || (is_pool(x) && !(x->is_gradient ? first : last)))
            continue;
        const int64_t unit = has_time(x) || is_pool(x) ? unit_elements(x) : operand_elements(x);
        const int64_t start = has_time(x) ? own->begin : is_pool(x) ? own->sequence : 0;
        const int64_t count = unit * (has_time(x) ? own->end - own->begin : 1);
        if (has_time(x) || is_pool(x))
            memcpy(all->of[i] + start * unit, own->got.of[i], (size_t)count * sizeof(float));
        else
            for (int64_t e = 0; e < count; e++)
                all->of[i][e] += own->got.of[i][e];
    }
}

static void run_chain(lr_context *context, const problem *p, piece *pieces, int count,
                      results *all) {
    const problem forward = forward_part(p);
    for (int i = 0; i < count; i++)
        run_piece(context, &forward, &pieces[i], i ? &pieces[i - 1] : NULL, NULL);
    for (int i = count - 1; i >= 0 && p->trains; i--)
        run_piece(context, p, &pieces[i], i ? &pieces[i - 1] : NULL,
                  i + 1 < count ? &pieces[i + 1] : NULL);
    for (int i = 0; i < count; i++) {
        gather(p, &pieces[i], i == 0, i + 1 == count, all);
        results_free(&pieces[i].got);
    }
}

/* Each sequence alone: in one call if `unit` is 0, and otherwise cut after that many tokens, and
 * again at a multiple of them near its middle. */
static void compare_with_pieces(const trial *t, const char *words, int64_t unit) {
    lr_context *context = target_context(t->target);
    problem p;
    results together;
    results apart = {0};
    make_problem(t, words, &p);
    require(solve(context, &p, &together));
    EACH_OPERAND (x, &p)
        if (is_output(x))
            apart.of[x - p.operands] = allocate(operand_elements(x), sizeof(float));

    int64_t sequences;
    const int64_t *offsets = offsets_of(&p, &sequences);
    for (int64_t s = 0; s < sequences; s++) {
        const int64_t units = unit ? (offsets[s + 1] - offsets[s]) / unit : 0;
        const int64_t second = offsets[s] + (units > 0) * unit;
        const int64_t middle = offsets[s] + (units + 1) / 2 * unit;
        piece pieces[] = {{s, offsets[s], second, {{0}}},
                          {s, second, middle, {{0}}},
                          {s, middle, offsets[s + 1], {{0}}}};
        run_chain(context, &p, unit ? pieces : &pieces[2], unit ? 3 : 1, &apart);
    }
    const problem forward = forward_part(&p);
    require(within_bounds(&p, &apart, &together));
    require(!*words || same_bits(&forward, &apart, &together));
    results_free(&together);
    results_free(&apart);
    problem_free(&p);
}

static void packed_equals_separate(void **state) {
    compare_with_pieces(*state, "", 0);
}

static void split_equals_whole(void **state) {
    compare_with_pieces(*state, "", 1);
}

static void recurrent_splits_to_the_same_bits(void **state) {
    compare_with_pieces(*state, "algorithm=recurrent", 1);
}

/* Its lengths have every kind of remainder. */
static void invariant_ignores_neighbours_and_cuts(void **state) {
    static const char words[] = "algorithm=invariant packed=3+203+1+0+64+76+11+12+129";
    compare_with_pieces(*state, words, 0);
    compare_with_pieces(*state, words, 64);
}

/* With few heads, any other algorithm would split this prompt in time. */
static void invariant_holds_on_long_prompts(void **state) {
    compare_with_pieces(*state, "algorithm=invariant packed=70+32768+5", 64);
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
            if (!is_output(x) || !(has_time(x) || is_pool(x)))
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
static needs needs_for(const placement *placed, int64_t time, int64_t sequences, bool packed) {
    EACH_OPERAND (x, placed->problem) {
        if (!x->dtype)
            continue;
        int64_t shape[LR_MAX_RANK];
        memcpy(shape, x->shape, sizeof shape);
        if (has_time(x)) {
            shape[0] = packed ? 1 : sequences;
            shape[1] = time;
        } else if (is_pool(x) || x->info.type == LR_TYPE_INDEX) {
            shape[0] = sequences + (x->info.purpose == LR_PURPOSE_SEQ_OFFSETS);
        }
        lr_tensor *view = placed_view(placed, x);
        require_ok(lr_tensor_wrap(NULL, LR_MEMORY_HOST, x->dtype, x->info.rank, shape, view));
        if (x->info.purpose == LR_PURPOSE_SEQ_OFFSETS && !packed)
            view->dtype = 0;
    }
    needs n;
    require(query_needs(placed, &n));
    return n;
}

static void check_at_most(needs smaller, needs larger) {
    assert_in_range(smaller.workspace_bytes, 0, larger.workspace_bytes);
    assert_in_range(smaller.saved_bytes, 0, larger.saved_bytes);
}

static void check_growth(const trial *t, const char *words) {
    static const int64_t counts[] = {0, 1, 2, 7, 11, 12, 13, 63, 64, 65, 511, 513, 4000, 70000};
    problem p;
    placement placed;
    make_problem(t, words, &p);
    const problem forward = forward_part(&p);
    require(place(target_context(t->target), &p, GUARDED, &placed));
    for (int variant = 0; variant < (p.trains ? 4 : 2); variant++) {
        const bool packed = variant % 2;
        placed.problem = variant < 2 ? &forward : &p;
        for (int i = 1; i < COUNT_OF(counts); i++)
            for (int j = 1; j < COUNT_OF(counts); j++) {
                const needs n = needs_for(&placed, counts[i], counts[j], packed);
                check_at_most(needs_for(&placed, counts[i - 1], counts[j], packed), n);
                check_at_most(needs_for(&placed, counts[i], counts[j - 1], packed), n);
            }
    }
    unplace(&placed);
    problem_free(&p);
}

static void workspace_serves_smaller_calls(void **state) {
    const trial *t = *state;
    check_growth(t, "");
    if (!has_sequences(t->table))
        return;
    check_growth(t, "packed=9 drafts=4");
    check_growth(t, "packed=9 slots=3 snapshot_slots=1,2 snapshot_tokens=3,4");
}

/* Beyond one sequence for each 32 tokens, only the offsets take room. */
static void training_is_bounded_by_tokens(void **state) {
    enum { TOKENS = 8192, SEQUENCES = 100000 };
    const trial *t = *state;
    problem p;
    placement placed;
    make_problem(t, "", &p);
    require(place(target_context(t->target), &p, GUARDED, &placed));
    lr_query few = {.size = sizeof few};
    lr_query many = few;
    needs_for(&placed, TOKENS, TOKENS / 32, true);
    require_ok(lr_op_backward_query(placed.context, p.op, placed.args, placed.grads, &few));
    const needs both = needs_for(&placed, TOKENS, SEQUENCES, true);
    require_ok(lr_op_backward_query(placed.context, p.op, placed.args, placed.grads, &many));
    const uint64_t offsets = 2 * sizeof(int64_t) * SEQUENCES;
    assert_int_equal(many.saved_bytes, few.saved_bytes);
    assert_in_range(many.workspace_bytes, 0, few.workspace_bytes + offsets);
    assert_in_range(both.workspace_bytes, 0,
                    needs_for(&placed, TOKENS, TOKENS, true).workspace_bytes + offsets);
    unplace(&placed);
    problem_free(&p);
}

/* clang-format off */
static const test_case few_heads[][2] = {
    {{"few-heads", HUGE, "bf16 state_in state_out key_heads=1 heads=1 key_dim=64 value_dim=16 beta=0:0.1", 0}},
    {{"few-heads", HUGE, "bf16 state_in state_out groups=1 heads=1 state_dim=64 head_dim=16 dt=0:0.1", 0}},
    {{"few-heads", HUGE, "bf16 state_in state_out key_heads=1 heads=1 key_dim=64 value_dim=16", 0}},
};
/* clang-format on */

void add_property_tests(void) {
#define ADD(function) add_cases(function, #function, *table, (*table)->samples)
    for (const case_table *const *table = case_tables; *table; table++) {
        problem p;
        problem_start(&p, (*table)->op);
        ADD(twice_gives_the_same_bits);
        ADD(strided_equals_dense);
        ADD(slices_and_pools_are_not_staged);
        ADD(broadcast_equals_repeated);
        add_cases_on("cpu", threads_change_no_bits, "threads_change_no_bits", *table,
                     (*table)->samples);
        ADD(workspace_serves_smaller_calls);
        if (!find_operand(&p, "seq_offsets"))
            continue;
        ADD(in_place_equals_out_of_place);
        ADD(packed_equals_separate);
        ADD(split_equals_whole);
        ADD(nan_stays_in_its_sequence);
        if (p.info.has_backward)
            ADD(training_is_bounded_by_tokens);
        if (!find_operand(&p, "algorithm") || (*table)->multiplies)
            continue;
        ADD(recurrent_splits_to_the_same_bits);
        ADD(invariant_ignores_neighbours_and_cuts);
        if (p.info.has_backward)
            add_cases(invariant_holds_on_long_prompts, "invariant_holds_on_long_prompts", *table,
                      few_heads[find_operand(&p, "beta") ? 0
                                : find_operand(&p, "D")  ? 1
                                                         : 2]);
    }
}
