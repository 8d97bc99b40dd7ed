/* Tensor parallel: the ranks' outputs must add up to the whole layer's. */
#include "harness.h"

#include <linrec/serving.h>
#include <stdlib.h>

#define LAYER                                                                                      \
    "mamba2 in_bias conv_bias out_bias packed=18+1 model_dim=12 heads=8 head_dim=4 state_dim=12 "  \
    "width=4 "

/* The whole layer's weights lie in `source`'s memory. */
static void compare_with_ranks(lr_context *context, lr_context *source, const char *words,
                               int ranks) {
    problem p;
    placement whole;
    placement placed;
    results want;
    results sum = {0};
    require(problem_from_words(&p, words, false) && solve_by_reference(&p, &want));
    require(place(source, &p, (arrangement){.margin = 1, .padding = 3}, &whole) &&
            place(context, &p, (arrangement){0}, &placed));
    const operand *out = find_operand(&p, "out");
    float *total = sum.of[out - p.operands] = allocate(operand_elements(out), sizeof(float));
    const lr_mamba2_args *tokens = placed.args;
    for (int rank = 0; rank < ranks; rank++) {
        results got;
        lr_mamba2_args shard = {.size = sizeof shard};
        require_ok(lr_mamba2_shard(context, whole.args, rank, ranks, &shard, NULL));
        assert_int_equal(shard.A.shape[0], 8 / ranks);
        shard.x = tokens->x;
        shard.out = tokens->out;
        shard.seq_offsets = tokens->seq_offsets;
        require_ok(lr_mamba2(context, &shard, NULL));
        require(fetch_results(&placed, &got));
        for (int64_t i = 0; i < operand_elements(out); i++)
            total[i] += got.of[out - p.operands][i];
        results_free(&got);
        lr_mamba2_shard_free(context, &shard);
    }
    require(within_bounds(&p, &sum, &want));
    results_free(&sum);
    results_free(&want);
    unplace(&placed);
    unplace(&whole);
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

static void bad_splits_are_named(void **state) {
    static const struct {
        const char *words;
        int rank;
        int ranks;
        const char *message;
    } splits[] = {
        {LAYER "groups=4", 0, 3, "3 ranks cannot share 8 heads"},
        {LAYER "groups=1", 0, 2,
         "2 ranks would cut through the norm's groups, of which there are 1"},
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
    for (const target *t = targets; t->name; t++)
        add_test(ranks_add_up_to_the_whole, (trial){.target = t},
                 "shard/ranks_add_up_to_the_whole");
}
