#include "core/arithmetic.h"
#include "core/families/decay.h"
#include "core/view.h"

#include <math.h>

typedef lr_gated_delta_args args;

/* clang-format off */
static const field fields[] = {
    FIELD(args, q,         IN,            ACT,        {BATCH, TIME, KEY_HEADS, KEY_DIM}),
    FIELD(args, k,         IN,            ACT,        {BATCH, TIME, KEY_HEADS, KEY_DIM},
          .values = LR_VALUES_UNIT_ROWS),
    FIELD(args, v,         IN,            ACT,        {BATCH, TIME, HEADS, VALUE_DIM}),
    DECAY_FIELD(args, log_decay, LR_VALUES_LOG_DECAY),
    FIELD(args, beta,      IN,            FLOAT,      {BATCH, TIME, HEADS},
          .values = LR_VALUES_FRACTION),
    RESULT_FIELD(args, BATCH, TIME, HEADS, VALUE_DIM),
    STATE_FIELDS(args, state, HEADS, KEY_DIM, VALUE_DIM),
    SEQUENCE_FIELDS(args),
    OPTION(args, scale,     NUMBER, NULL),
    OPTION(args, qk_l2norm, FLAG,   NULL),
    OPTION(args, algorithm, CHOICE, algorithm_names),
    RAW_DECAY_FIELDS(args),
    OPTION(args, decay_floor, NUMBER, NULL),
    OPTION(args, beta_max,    NUMBER, NULL),
    SNAPSHOT_FIELDS(args),
};
/* clang-format on */

static lr_status relate(sizes *s, void *descriptor) {
    args *a = descriptor;
    TRY(check_decay(&gated_delta_op, s, DECAY_OF(a)));
    if (a->beta_max < 0 || a->beta_max > 2)
        return FAIL(LR_ERROR_INVALID, "beta_max is %g, but must be from 0 to 2", a->beta_max);
    if (a->scale == 0)
        a->scale = (float)(1 / sqrt((double)s->of[KEY_DIM]));
    return divides(s, KEY_HEADS, HEADS);
}

/* Three products with the state: reading it by k, writing it, and reading it by q. */
static token_work count_work(const sizes *s) {
    return (token_work){.operations = 6 * s->of[HEADS] * s->of[KEY_DIM] * s->of[VALUE_DIM]};
}

static int isolate_transition(void *descriptor, const lr_tensor *zeros) {
    args *a = descriptor;
    a->v = view_repeated(zeros, &a->v, a->k.shape[3]);
    return 2;
}

const lr_op gated_delta_op = {
    .id = OP_gated_delta,
    .name = "gated_delta",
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

FORWARD_FUNCTIONS(gated_delta)
BACKWARD_FUNCTIONS(gated_delta)
SUMMARY_FUNCTIONS(gated_delta)
