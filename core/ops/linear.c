#include "core/families/quantised.h"

typedef lr_linear_args args;

/* clang-format off */
static const field fields[] = {
    FIELD(args, x,      IN,            ACT,        {BATCH, TIME, INPUTS}),
    WEIGHT_FIELD(args, weight, OUTPUTS, INPUTS),
    FIELD(args, bias,   IN | OPTIONAL, FLOAT,      {OUTPUTS}),
    RESULT_FIELD(args, BATCH, TIME, OUTPUTS),
    SCALE_FIELDS(args, ),
};
/* clang-format on */

static lr_status relate(sizes *s, void *descriptor) {
    (void)s;
    args *a = descriptor;
    return relate_scale("", &a->weight, &a->weight_scale, &a->scale_rows, &a->scale_columns);
}

static token_work count_work(const sizes *s) {
    return (token_work){.operations = 2 * s->of[INPUTS] * s->of[OUTPUTS]};
}

const lr_op linear_op = {
    .id = OP_linear,
    .name = "linear",
    .args_size = sizeof(args),
    .first_args_size = SIZE_THROUGH(args, out),
    .fields = fields,
    .field_count = COUNT_OF(fields),
    .relate = relate,
    .count_work = count_work,
};

FORWARD_FUNCTIONS(linear)
