#include "core/arithmetic.h"
#include "core/families/decay.h"
#include "core/view.h"

#include <math.h>

typedef lr_gated_linear_args args;

/* clang-format off */
static const field fields[] = {
    FIELD(args, q,     IN,            ACT,   {BATCH, TIME, KEY_HEADS, KEY_DIM}),
    FIELD(args, k,     IN,            ACT,   {BATCH, TIME, KEY_HEADS, KEY_DIM},
          .values = LR_VALUES_UNIT_ROWS),
    FIELD(args, v,     IN,            ACT,   {BATCH, TIME, HEADS, VALUE_DIM}),
    FIELD(args, a,     IN | OPTIONAL, ACT,   {BATCH, TIME, HEADS, KEY_DIM},
          .values = LR_VALUES_UNIT_ROWS),
    FIELD(args, b,     IN | OPTIONAL, ACT,   {BATCH, TIME, HEADS, KEY_DIM},
          .values = LR_VALUES_AGAINST_PREVIOUS),
    FIELD(args, bonus, IN | OPTIONAL, FLOAT, {HEADS, KEY_DIM}),
    DECAY_FIELD(args, log_decay, LR_VALUES_LOG_DECAY),
    RAW_DECAY_FIELDS(args),
    RESULT_FIELD(args, BATCH, TIME, HEADS, VALUE_DIM),
    STATE_FIELDS(args, state, HEADS, KEY_DIM, VALUE_DIM),
    SEQUENCE_FIELDS(args),
    SNAPSHOT_FIELDS(args),
    OPTION(args, scale,       NUMBER, NULL),
    OPTION(args, decay_floor, NUMBER, NULL),
    OPTION(args, algorithm,   CHOICE, algorithm_names),
};
/* clang-format on */

static lr_status relate(sizes *s, void *descriptor) {
    args *a = descriptor;
    TRY(check_decay(&gated_linear_op, s, DECAY_OF(a)));
    if (!a->a.dtype != !a->b.dtype)
        return FAIL(LR_ERROR_INVALID, "%s is set, but it needs %s, which is absent",
                    a->a.dtype ? "a" : "b", a->a.dtype ? "b" : "a");
    if (a->a.dtype && a->bonus.dtype)
        return FAIL(LR_ERROR_INVALID, "a and bonus are both set, but only one may be");
    if (a->scale == 0)
        a->scale = (float)(1 / sqrt((double)s->of[KEY_DIM]));
    return divides(s, KEY_HEADS, HEADS);
}

/* Writing the state by k, and reading it by q. With a and b there are twice as many. */
static token_work count_work(const sizes *s) {
    return (token_work){.operations = 4 * s->of[HEADS] * s->of[KEY_DIM] * s->of[VALUE_DIM]};
}

static int isolate_transition(void *descriptor, const lr_tensor *zeros) {
    args *a = descriptor;
    a->v = view_repeated(zeros, &a->v, a->k.shape[3]);
    return 2;
}

const lr_op gated_linear_op = {
    .id = OP_gated_linear,
    .name = "gated_linear",
    .args_size = sizeof(args),
    .first_args_size = SIZE_THROUGH(args, reserved),
    .fields = fields,
    .field_count = COUNT_OF(fields),
    .has_backward = true,
    .snapshots = STORES_DRAFTS,
    .relate = relate,
    .count_work = count_work,
    .isolate_transition = isolate_transition,
};

FORWARD_FUNCTIONS(gated_linear)
BACKWARD_FUNCTIONS(gated_linear)
SUMMARY_FUNCTIONS(gated_linear)
