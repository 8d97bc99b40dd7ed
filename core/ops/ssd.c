#include "core/arithmetic.h"
#include "core/error.h"
#include "core/schema.h"
#include "core/view.h"

typedef lr_ssd_args args;

/* clang-format off */
static const field fields[] = {
    FIELD(args, x,       IN,            ACT,        {BATCH, TIME, HEADS, HEAD_DIM}),
    FIELD(args, dt,      IN,            FLOAT,      {BATCH, TIME, HEADS}),
    FIELD(args, A,       IN,            FLOAT,      {HEADS}, .values = LR_VALUES_LOG_DECAY),
    FIELD(args, B,       IN,            ACT,        {BATCH, TIME, GROUPS, STATE_DIM}),
    FIELD(args, C,       IN,            ACT,        {BATCH, TIME, GROUPS, STATE_DIM}),
    FIELD(args, D,       IN | OPTIONAL, FLOAT,      {HEADS, HEAD_DIM}, .shared_by = HEAD_DIM),
    FIELD(args, z,       IN | OPTIONAL, ACT,        {BATCH, TIME, HEADS, HEAD_DIM}),
    FIELD(args, dt_bias, IN | OPTIONAL, FLOAT,      {HEADS}),
    RESULT_FIELD(args, BATCH, TIME, HEADS, HEAD_DIM),
    STATE_FIELDS(args, state, HEADS, HEAD_DIM, STATE_DIM),
    SEQUENCE_FIELDS(args),
    OPTION(args, dt_softplus, FLAG,   NULL),
    OPTION(args, algorithm,   CHOICE, algorithm_names),
    OPTION(args, dt_min,      NUMBER, NULL),
    OPTION(args, dt_max,      NUMBER, NULL),
    SNAPSHOT_FIELDS(args),
};
/* clang-format on */

/* The state is a matrix like gated_delta's, and has the same limits. */
static lr_status relate(sizes *s, void *descriptor) {
    const args *a = descriptor;
    TRY(at_most(s, STATE_DIM, MAX_KEY_DIM));
    TRY(at_most(s, HEAD_DIM, MAX_VALUE_DIM));
    TRY(not_negative("dt_min", a->dt_min));
    if (a->dt_max != 0 && a->dt_max < a->dt_min)
        return FAIL(LR_ERROR_INVALID, "dt_max is %g, but must be 0 (none) or at least dt_min, %g",
                    a->dt_max, a->dt_min);
    return divides(s, GROUPS, HEADS);
}

/* Two products with the state: writing it, and reading it by C. */
static token_work count_work(const sizes *s) {
    return (token_work){.operations = 4 * s->of[HEADS] * s->of[HEAD_DIM] * s->of[STATE_DIM]};
}

/* Every element of the state decays alike, so one is enough. */
static int isolate_transition(void *descriptor, const lr_tensor *zeros) {
    args *a = descriptor;
    a->x = view_repeated(zeros, &a->x, 1);
    a->B = view_slab(&a->B, 0, 1);
    a->C = view_slab(&a->C, 0, 1);
    a->D = a->z = (lr_tensor){0};
    return 0;
}

const lr_op ssd_op = {
    .id = OP_ssd,
    .name = "ssd",
    .args_size = sizeof(args),
    .first_args_size = SIZE_THROUGH(args, dt_max),
    .fields = fields,
    .field_count = COUNT_OF(fields),
    .has_backward = true,
    .snapshots = STORES_DRAFTS,
    .relate = relate,
    .count_work = count_work,
    .isolate_transition = isolate_transition,
};

FORWARD_FUNCTIONS(ssd)
BACKWARD_FUNCTIONS(ssd)
SUMMARY_FUNCTIONS(ssd)
