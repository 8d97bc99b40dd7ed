#include "core/arithmetic.h"
#include "core/error.h"
#include "core/schema.h"

typedef lr_rms_norm_args args;

/* clang-format off */
static const field fields[] = {
    FIELD(args, x,      IN,            ACT,        {BATCH, TIME, GROUPS, WIDTH}),
    FIELD(args, gate,   IN | OPTIONAL, ACT,        {BATCH, TIME, GROUPS, WIDTH}),
    FIELD(args, weight, IN | OPTIONAL, FLOAT,      {GROUPS, WIDTH}, .shared_by = GROUPS),
    RESULT_FIELD(args, BATCH, TIME, GROUPS, WIDTH),
    OPTION(args, eps,          NUMBER, NULL),
    OPTION(args, gate_first,   FLAG,   NULL),
    OPTION(args, gate_sigmoid, FLAG,   NULL),
};
/* clang-format on */

static lr_status relate(sizes *s, void *descriptor) {
    (void)s;
    args *a = descriptor;
    if (a->eps == 0)
        a->eps = USUAL_EPS;
    return not_negative("eps", a->eps);
}

/* A square that is added, and two products. */
static token_work count_work(const sizes *s) {
    return (token_work){.operations = 4 * s->of[GROUPS] * s->of[WIDTH]};
}

const lr_op rms_norm_op = {
    .id = OP_rms_norm,
    .name = "rms_norm",
    .args_size = sizeof(args),
    .first_args_size = SIZE_THROUGH(args, gate_first),
    .fields = fields,
    .field_count = COUNT_OF(fields),
    .has_backward = true,
    .relate = relate,
    .count_work = count_work,
};

FORWARD_FUNCTIONS(rms_norm)
BACKWARD_FUNCTIONS(rms_norm)
