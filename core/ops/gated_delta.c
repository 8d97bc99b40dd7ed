#include "core/arithmetic.h"
#include "core/error.h"
#include "core/schema.h"

#include <math.h>

typedef lr_gated_delta_args args;

/* clang-format off */
static const field fields[] = {
    FIELD(args, q,         IN,            ACT,        {BATCH, TIME, KEY_HEADS, KEY_DIM}),
    FIELD(args, k,         IN,            ACT,        {BATCH, TIME, KEY_HEADS, KEY_DIM},
          .values = LR_VALUES_UNIT_ROWS),
    FIELD(args, v,         IN,            ACT,        {BATCH, TIME, HEADS, VALUE_DIM}),
    FIELD(args, log_decay, IN | OPTIONAL, FLOAT,      {BATCH, TIME, HEADS},
          .values = LR_VALUES_LOG_DECAY),
    FIELD(args, beta,      IN,            FLOAT,      {BATCH, TIME, HEADS},
          .values = LR_VALUES_FRACTION),
    RESULT_FIELD(args, BATCH, TIME, HEADS, VALUE_DIM),
    STATE_FIELDS(args, state, HEADS, KEY_DIM, VALUE_DIM),
    SEQUENCE_FIELDS(args),
    OPTION(args, scale,     NUMBER, NULL),
    OPTION(args, qk_l2norm, FLAG,   NULL),
    OPTION(args, algorithm, CHOICE, algorithm_names),
};
/* clang-format on */

static lr_status relate(sizes *s, void *descriptor) {
    args *a = descriptor;
    if (a->scale == 0)
        a->scale = (float)(1 / sqrt((double)s->of[KEY_DIM]));
    return divides(s, KEY_HEADS, HEADS);
}

/* Three products with the state: reading it by k, writing it, and reading it by q. */
static token_work count_work(const sizes *s) {
    return (token_work){.operations = 6 * s->of[HEADS] * s->of[KEY_DIM] * s->of[VALUE_DIM]};
}

const lr_op gated_delta_op = {
    .id = OP_gated_delta,
    .name = "gated_delta",
    .args_size = sizeof(args),
    .first_args_size = SIZE_THROUGH(args, reserved),
    .fields = fields,
    .field_count = COUNT_OF(fields),
    .has_backward = true,
    .relate = relate,
    .count_work = count_work,
};

FORWARD_FUNCTIONS(gated_delta)
BACKWARD_FUNCTIONS(gated_delta)
