#include "core/arithmetic.h"
#include "core/error.h"
#include "core/schema.h"

typedef lr_wkv4_args args;

/* clang-format off */
static const field fields[] = {
    FIELD(args, k,         IN, ACT,   {BATCH, TIME, CHANNELS}),
    FIELD(args, v,         IN, ACT,   {BATCH, TIME, CHANNELS}),
    FIELD(args, log_decay, IN, FLOAT, {CHANNELS},
          .values = LR_VALUES_LOG_DECAY),
    FIELD(args, bonus,     IN, FLOAT, {CHANNELS}),
    RESULT_FIELD(args, BATCH, TIME, CHANNELS),
    POOL_FIELDS(args, state, F32, LR_VALUES_SCALED_SUMS, THREE, CHANNELS),
    SEQUENCE_FIELDS(args),
    SNAPSHOT_FIELDS(args),
};
/* clang-format on */

/* For each channel: 5 for the output, and 5 for the two sums. */
static token_work count_work(const sizes *s) {
    return (token_work){.operations = 10 * s->of[CHANNELS], .exponentials = 2 * s->of[CHANNELS]};
}

const lr_op wkv4_op = {
    .id = OP_wkv4,
    .name = "wkv4",
    .args_size = sizeof(args),
    .first_args_size = SIZE_THROUGH(args, slots_out),
    .fields = fields,
    .field_count = COUNT_OF(fields),
    .has_backward = true,
    .count_work = count_work,
};

FORWARD_FUNCTIONS(wkv4)
BACKWARD_FUNCTIONS(wkv4)
