#include "core/arithmetic.h"
#include "core/error.h"
#include "core/schema.h"

typedef lr_selective_scan_args args;

/* clang-format off */
static const field fields[] = {
    FIELD(args, x,       IN,            ACT,        {BATCH, TIME, CHANNELS}),
    FIELD(args, dt,      IN,            ACT,        {BATCH, TIME, CHANNELS}),
    FIELD(args, A,       IN,            FLOAT,      {CHANNELS, STATE_DIM},
          .values = LR_VALUES_LOG_DECAY),
    FIELD(args, B,       IN,            ACT,        {BATCH, TIME, GROUPS, STATE_DIM}),
    FIELD(args, C,       IN,            ACT,        {BATCH, TIME, GROUPS, STATE_DIM}),
    FIELD(args, D,       IN | OPTIONAL, FLOAT,      {CHANNELS}),
    FIELD(args, z,       IN | OPTIONAL, ACT,        {BATCH, TIME, CHANNELS}),
    FIELD(args, dt_bias, IN | OPTIONAL, FLOAT,      {CHANNELS}),
    RESULT_FIELD(args, BATCH, TIME, CHANNELS),
    STATE_FIELDS(args, state, CHANNELS, STATE_DIM),
    SEQUENCE_FIELDS(args),
    OPTION(args, dt_softplus, FLAG, NULL),
    SNAPSHOT_FIELDS(args),
};
/* clang-format on */

static lr_status relate(sizes *s, void *descriptor) {
    (void)descriptor;
    return divides(s, GROUPS, CHANNELS);
}

/* For each element of the state: two products, and two that are added to something. */
static token_work count_work(const sizes *s) {
    const int64_t elements = s->of[CHANNELS] * s->of[STATE_DIM];
    return (token_work){.operations = 6 * elements, .exponentials = elements};
}

const lr_op selective_scan_op = {
    .id = OP_selective_scan,
    .name = "selective_scan",
    .args_size = sizeof(args),
    .first_args_size = SIZE_THROUGH(args, reserved),
    .fields = fields,
    .field_count = COUNT_OF(fields),
    .has_backward = true,
    .relate = relate,
    .count_work = count_work,
};

FORWARD_FUNCTIONS(selective_scan)
BACKWARD_FUNCTIONS(selective_scan)
