/* Tensor parallel: the ranks' outputs must add up to the whole layer's. */
#include "harness.h"

#include <linrec/serving.h>
#include <stdlib.h>

#define LAYER                                                                                      \
    "mamba2 in_bias conv_bias out_bias packed=18+1 model_dim=12 heads=8 head_dim=4 state_dim=12 "  \
    "width=4 "

/* Adds what one rank has written to `sum`. */
static void add_outputs(const placement *placed, results *sum) {
    results got;
    require(fetch_results(placed, &got));
    EACH_OPERAND (x, placed->problem) {
        const ptrdiff_t at = x - placed->problem->operands;
        if (is_output(x) && !sum->of[at])
            sum->of[at] = allocate(operand_elements(x), sizeof(float));
        for (int64_t i = 0; is_output(x) && i < operand_elements(x); i++)
            sum->of[at][i] += got.of[at][i];
    }
    results_free(&got);
}

/* Stands in for the end of an all-reduce, and then finishes. */
static void finish_sums(const placement *placed, const lr_mamba2_args *shard, results *sum) {
    EACH_OPERAND (x, placed->problem) {
        const lr_tensor host = operand_view(x, sum->of[x - placed->problem->operands]);
        if (is_output(x))
            require_ok(lr_tensor_copy(placed->context, placed_view(placed, x), &host, NULL));
    }
    require_ok(lr_mamba2_finish(placed->context, shard, NULL));
    results_free(sum);
    require(fetch_results(placed, sum));
}

/* The whole layer's weights lie in `source`'s memory. */
static void compare_ranks(lr_context *context, lr_context *source, const problem *p, int ranks) {
    placement whole;
    placement placed;
    results want;
    results sum = {0};
    problem part = *p;
    operand *squares = find_operand(&part, "squares");
    squares->dtype = LR_F32;
    memcpy(squares->shape, p->operands[0].shape, 2 * sizeof(int64_t));
    require(solve_by_reference(p, &want) &&
            place(source, p, (arrangement){.margin = 1, .padding = 3}, &whole) &&
            place(context, &part, (arrangement){0}, &placed));
    const lr_mamba2_args *tokens = placed.args;
    for (int rank = 0; rank < ranks; rank++) {
        lr_mamba2_args shard = {.size = sizeof shard};
        require_ok(lr_mamba2_shard(context, whole.args, rank, ranks, &shard, NULL));
        assert_int_equal(shard.A.shape[0], 8 / ranks);
        shard.x = tokens->x;
        shard.out = tokens->out;
        shard.seq_offsets = tokens->seq_offsets;
        if (shard.norm_ranks) {
            require_refusal(lr_mamba2(context, &shard, NULL), LR_ERROR_INVALID,
                            "squares is absent");
            shard.squares = tokens->squares;
        }
        require_ok(lr_mamba2(context, &shard, NULL));
        add_outputs(&placed, &sum);
        if (rank == ranks - 1)
            finish_sums(&placed, &shard, &sum);
        lr_mamba2_shard_free(context, &shard);
    }
    require(within_bounds(p, &sum, &want));
    results_free(&sum);
    results_free(&want);
    unplace(&placed);
    unplace(&whole);
}

static void compare_with_ranks(lr_context *context, lr_context *source, const char *words,
                               int ranks) {
    problem p;
    require(problem_from_words(&p, words, false));
    compare_ranks(context, source, &p, ranks);
    problem_free(&p);
}

static void ranks_add_up_to_the_whole(void **state) {
    lr_context *context = target_context(((const trial *)*state)->target);
    for (int ranks = 1; ranks <= 4; ranks *= 2) {
        compare_with_ranks(context, context, LAYER "groups=4", ranks);
        compare_with_ranks(context, context, LAYER "groups=4 bf16 out=f32 dt_max=0.5 eps=0.1",
                           ranks);
        /* Ranks that share a group each have its B and C. */
        compare_with_ranks(context, reference_context(), LAYER "groups=2 norm_groups=8", ranks);
    }
}

/* The first rank's part of the norm's input is multiplied by a factor, through its D. */
static void one_norm_group_is_shared(void **state) {
    lr_context *context = target_context(((const trial *)*state)->target);
    for (int ranks = 1; ranks <= 8; ranks *= 2) {
        compare_with_ranks(context, context, LAYER "groups=1 seq_offsets=2,5,17", ranks);
        compare_with_ranks(context, context, LAYER "groups=2 norm_groups=1 bf16 eps=0.1", ranks);
        for (int factor = 0; factor <= 1000; factor += 1000) {
            problem p;
            require(problem_from_words(&p, LAYER "groups=1 f16 out=f32 dt_bias=-40:-30", false));
            for (int head = 0; head < 8 / ranks; head++)
                ((float *)find_operand(&p, "D")->values)[head] *= (float)factor;
            compare_ranks(context, context, &p, ranks);
            problem_free(&p);
        }
    }
}

/* With 4 ranks, the rows are cut at multiples of 2, and the columns at multiples of 8. */
static void scales_are_cut_with_their_weights(void **state) {
#define QUANTISED LAYER "groups=4 in_weight=f8_e4m3 in_weight_scale out_weight=i8 out_weight_scale "
    static const char *const layers[] = {
        QUANTISED,
        QUANTISED "in_scale_rows=1 out_scale_rows=1 in_weight_scale=bf16",
        QUANTISED "in_scale_rows=2 in_scale_columns=5 out_scale_rows=5 out_scale_columns=4",
        QUANTISED "in_scale_rows=16 in_scale_columns=8 out_scale_columns=12 groups=1",
        QUANTISED "in_scale_rows=7 out_scale_columns=31 out_weight=f32 out_weight_scale=none "
                  "out_scale_columns=0",
    };
    lr_context *context = target_context(((const trial *)*state)->target);
    for (int i = 0; i < COUNT_OF(layers); i++)
        for (int ranks = 1; ranks <= 4; ranks *= 2)
            compare_with_ranks(context, ranks == 2 ? reference_context() : context, layers[i],
                               ranks);
}

static void bad_splits_are_named(void **state) {
    static const struct {
        const char *words;
        int rank;
        int ranks;
        const char *message;
    } splits[] = {
        {LAYER "groups=4", 0, 3, "3 ranks cannot share 8 heads"},
        {LAYER "groups=2", 0, 4,
         "4 ranks would cut through the norm's groups, of which there are 2"},
        {LAYER "groups=1 norm_ranks=2 squares", 0, 2, "this is a shard, not a whole layer"},
        {LAYER "groups=4 norm_groups=2", 0, 4, "change the result"},
        {LAYER "heads=12 groups=3 norm_groups=2", 0, 2, "would fall unequally among the groups"},
        {LAYER "groups=4", 2, 2, "rank is 2 of 2 ranks"},
        {LAYER "groups=4", 0, 0, "rank is 0 of 0 ranks"},
    };
    (void)state;
    for (int i = 0; i < COUNT_OF(splits); i++) {
        problem p;
        placement whole;
        const lr_mamba2_args before = {.size = sizeof before, .groups = 77};
        lr_mamba2_args shard = before;
        require(problem_from_words(&p, splits[i].words, false) &&
                place(reference_context(), &p, (arrangement){0}, &whole));
        require_refusal(lr_mamba2_shard(whole.context, whole.args, splits[i].rank, splits[i].ranks,
                                        &shard, NULL),
                        LR_ERROR_INVALID, splits[i].message);
        assert_memory_equal(&shard, &before, sizeof shard);
        unplace(&whole);
        problem_free(&p);
    }
}

void add_shard_tests(void) {
    add_test(bad_splits_are_named, (trial){0}, "shard/bad_splits_are_named");
#define ADD(function) add_test(function, (trial){.target = t}, "shard/" #function)
    for (const target *t = targets; t->name; t++) {
        ADD(ranks_add_up_to_the_whole);
        ADD(one_norm_group_is_shared);
        ADD(scales_are_cut_with_their_weights);
    }
}
