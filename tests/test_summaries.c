/* A row's summary (M, N) must take any state where the op itself takes it. */
#include "harness.h"

#include <linrec/ops.h>
#include <stdlib.h>

typedef struct {
    const char *words;
    int key_axes; /* of M */
} summary_case;

#define DELTA "gated_delta qk_l2norm key_heads=1 heads=2 beta=0:0.1 "
#define LINEAR "gated_linear key_heads=1 heads=2 key_dim=12 value_dim=20 "
#define SSD "ssd D z dt_softplus groups=1 heads=2 "

static const summary_case cases[] = {
    {DELTA "batch=2 time=21 key_dim=12 value_dim=20", 2},
    {DELTA "batch=2 time=0 key_dim=12 value_dim=20 bf16", 2},
    {DELTA "batch=2 time=70 key_dim=12 value_dim=20 bf16 transposed dt A_log=-9:-7", 2},
    {DELTA "time=70 key_dim=12 value_dim=20 f16 algorithm=recurrent", 2},
    {SSD "batch=2 time=21 head_dim=12 state_dim=20", 0},
    {SSD "batch=2 time=70 head_dim=12 state_dim=20 bf16 transposed", 0},
    {DELTA "batch=2 time=70 key_dim=12 value_dim=20 bf16 keyed", 2},
    {LINEAR "time=21 keyed a b b=0:0.1", 2},
    {LINEAR "time=70 bf16", 2},
    /* A GPU splits these in time. */
    {DELTA "time=900 key_dim=128 value_dim=100 bf16", 2},
    {DELTA "batch=3 time=600 key_dim=200 value_dim=32 bf16", 2},
    {SSD "batch=2 time=900 head_dim=64 state_dim=128 bf16", 0},
};
enum { TINY_CASES = 9 };

/* Replaces each head's N by M S + N. With fewer than two key axes, M is diagonal. */
static void apply(const float *m, int key_axes, const operand *state, float *n) {
    const int64_t rows = state->shape[2];
    const int64_t columns = state->shape[3];
    const float *s = state->values;
    for (int64_t at = 0; at < operand_elements(state); at++) {
        const int64_t line = at / columns;
        if (key_axes < 2)
            n[at] += m[key_axes ? line : line / rows] * s[at];
        for (int64_t key = 0; key_axes == 2 && key < rows; key++)
            n[at] += m[line * rows + key] * s[(line / rows * rows + key) * columns + at % columns];
    }
}

static lr_tensor new_transition(lr_context *context, const operand *state, int key_axes) {
    const int64_t shape[] = {state->shape[0], state->shape[1], state->shape[2], state->shape[2]};
    lr_tensor transition;
    require_ok(lr_tensor_alloc(context, LR_F32, 2 + key_axes, shape, &transition));
    return transition;
}

static void check_summary(lr_context *context, const summary_case *c) {
    char words[256] = "";
    append(words, sizeof words, "%s state_in state_out", c->words);
    problem p;
    placement placed;
    results want;
    results got;
    require(problem_from_words(&p, words, false) && solve_by_reference(&p, &want) &&
            place(context, &p, (arrangement){.margin = 64}, &placed));
    const operand *state = find_operand(&p, "state_in");
    lr_tensor transition = new_transition(context, state, c->key_axes);
    require_refusal(lr_op_summary(context, p.op, placed.args, &transition, NULL), LR_ERROR_INVALID,
                    "state_in is set, but a summary");
    const lr_tensor pool = *placed_view(&placed, state);
    *placed_view(&placed, state) = (lr_tensor){0};

    lr_query query = {.size = sizeof query};
    lr_call call = {.size = sizeof call};
    require_ok(lr_op_summary_query(context, p.op, placed.args, &transition, &query));
    require_ok(lr_tensor_alloc(context, LR_BYTE, 1, &(int64_t){(int64_t)query.workspace_bytes},
                               &call.workspace));
    require_ok(lr_op_summary(context, p.op, placed.args, &transition, &call));
    *placed_view(&placed, state) = pool;
    require(fetch_results(&placed, &got) && is_undisturbed(&placed));

    lr_tensor host;
    require_ok(lr_tensor_wrap(allocate(lr_tensor_elements(&transition), sizeof(float)),
                              LR_MEMORY_HOST, LR_F32, transition.rank, transition.shape, &host));
    require_ok(lr_tensor_copy(context, &host, &transition, NULL));
    apply(host.data, c->key_axes, state, got.of[state + 1 - p.operands]);
    find_operand(&p, "out")->dtype = 0;
    require(within_bounds(&p, &got, &want));

    free(host.data);
    lr_tensor_free(context, &call.workspace);
    lr_tensor_free(context, &transition);
    results_free(&got);
    results_free(&want);
    unplace(&placed);
    problem_free(&p);
}

static void take_a_state_as_the_op_does(void **state) {
    const target *t = ((const trial *)*state)->target;
    for (int i = 0; i < (largest_tier(t) < FULL ? TINY_CASES : COUNT_OF(cases)); i++)
        check_summary(target_context(t), &cases[i]);
}

static void bad_calls_are_named(void **state) {
    (void)state;
    lr_context *context = reference_context();
    problem p;
    placement placed;
    require(problem_from_words(&p, DELTA "time=3 key_dim=4 value_dim=4 state_out", false) &&
            place(context, &p, (arrangement){0}, &placed));
    lr_gated_delta_args *a = placed.args;
    lr_tensor m = a->state_out;
    require_refusal(lr_gated_delta_summary(context, a, &m, NULL), LR_ERROR_INVALID,
                    "transition overlaps state_out");
    require_refusal(lr_gated_delta_summary(context, a, NULL, NULL), LR_ERROR_INVALID,
                    "transition is null");
    m.shape[3] = 3;
    require_refusal(lr_gated_delta_summary(context, a, &m, NULL), LR_ERROR_INVALID,
                    "transition.shape[3] is 3, but must be 4");
    m.rank = 2;
    require_refusal(lr_gated_delta_summary(context, a, &m, NULL), LR_ERROR_INVALID,
                    "must be f32 [batch, heads, key_dim, key_dim]");
    a->state_out.dtype = 0;
    require_refusal(lr_gated_delta_summary(context, a, &m, NULL), LR_ERROR_INVALID,
                    "state_out is required");
    require_refusal(lr_op_summary(context, lr_op_find("wkv4"), a, &m, NULL), LR_ERROR_UNSUPPORTED,
                    "wkv4 summary: this op has no summary");
    unplace(&placed);
    problem_free(&p);
}

void add_summary_tests(void) {
    add_test(bad_calls_are_named, (trial){0}, "summaries/bad_calls_are_named");
    for (const target *t = targets; t->name; t++)
        add_test(take_a_state_as_the_op_does, (trial){.target = t},
                 "summaries/take_a_state_as_the_op_does");
}
