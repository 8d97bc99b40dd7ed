#include "core/arithmetic.h"
#include "core/error.h"
#include "core/schema.h"

typedef lr_token_shift_args args;

/* clang-format off */
static const field fields[] = {
    FIELD(args, x,           IN, ACT,   {BATCH, TIME, HEADS, HEAD_DIM}),
    FIELD(args, prev_weight, IN, FLOAT, {BATCH, TIME, HEADS}),
    FIELD(args, curr_weight, IN, FLOAT, {BATCH, TIME, HEADS}),
    RESULT_FIELD(args, BATCH, TIME, HEADS, HEAD_DIM),
    STATE_FIELDS(args, state, HEADS, HEAD_DIM),
    SEQUENCE_FIELDS(args),
    SNAPSHOT_FIELDS(args),
};
/* clang-format on */

static token_work count_work(const sizes *s) {
    return (token_work){.operations = 3 * s->of[HEADS] * s->of[HEAD_DIM]};
}

const lr_op token_shift_op = {
    .id = OP_token_shift,
    .name = "token_shift",
    .args_size = sizeof(args),
    .first_args_size = SIZE_THROUGH(args, slots_out),
    .fields = fields,
    .field_count = COUNT_OF(fields),
    .has_backward = true,
    .count_work = count_work,
};

FORWARD_FUNCTIONS(token_shift)
BACKWARD_FUNCTIONS(token_shift)
