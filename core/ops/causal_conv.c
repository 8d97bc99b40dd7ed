#include "core/arithmetic.h"
#include "core/error.h"
#include "core/schema.h"

typedef lr_causal_conv_args args;

/* clang-format off */
static const field fields[] = {
    FIELD(args, x,      IN,            ACT,        {BATCH, TIME, CHANNELS}),
    FIELD(args, weight, IN,            FLOAT,      {CHANNELS, TAPS}),
    FIELD(args, bias,   IN | OPTIONAL, FLOAT,      {CHANNELS}),
    RESULT_FIELD(args, BATCH, TIME, CHANNELS),
    STATE_FIELDS(args, state, CHANNELS, HISTORY),
    SEQUENCE_FIELDS(args),
    OPTION(args, silu, FLAG, NULL),
    SNAPSHOT_FIELDS(args),
    HISTORY_FIELDS(args),
};
/* clang-format on */

static token_work count_work(const sizes *s) {
    return (token_work){.operations = 2 * s->of[CHANNELS] * s->of[TAPS]};
}

const lr_op causal_conv_op = {
    .id = OP_causal_conv,
    .name = "causal_conv",
    .args_size = sizeof(args),
    .first_args_size = SIZE_THROUGH(args, reserved),
    .fields = fields,
    .field_count = COUNT_OF(fields),
    .has_backward = true,
    .snapshots = STORES_ALL_SNAPSHOTS,
    .count_work = count_work,
};

FORWARD_FUNCTIONS(causal_conv)
BACKWARD_FUNCTIONS(causal_conv)
