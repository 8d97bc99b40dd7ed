#include "problem.h"

#include <stdlib.h>

/* Its tensor lies in a second descriptor, which follows the first. */
static operand gradient_of(const problem *p, const operand *x) {
    operand gradient = {.info = x->info, .is_gradient = true};
    append(gradient.name, sizeof gradient.name, "grad.%s", x->name);
    gradient.info.offset += p->info.args_size;
    gradient.info.values = LR_VALUES_ANY;
    gradient.info.role = LR_FIELD_OPTIONAL;
    if (!has_role(x, LR_FIELD_OPTION) && x->info.type != LR_TYPE_INDEX)
        gradient.info.role |= has_role(x, LR_FIELD_IN) ? LR_FIELD_OUT : LR_FIELD_IN;
    return gradient;
}

bool problem_start(problem *p, const char *op_name) {
    char known[512] = "";
    *p = (problem){.info.size = sizeof p->info, .act = LR_F32, .slack = 1};
    for (int i = 0; (p->op = lr_op_at(i)); i++) {
        lr_op_describe(p->op, &p->info);
        if (is_spelling_of(op_name, p->info.name))
            break;
        append(known, sizeof known, "%s%s", i ? ", " : "", p->info.name);
    }
    if (!p->op)
        return COMPLAIN("there is no op \"%s\"; the ops are: %s", op_name, known);
    p->count = p->info.field_count;
    EACH_OPERAND (x, p) {
        x->info.size = sizeof x->info;
        lr_op_field(p->op, (int32_t)(x - p->operands), &x->info);
        append(x->name, sizeof x->name, "%s", x->info.name);
    }
    for (int i = 0; p->info.has_backward && i < p->info.field_count; i++)
        p->operands[p->count++] = gradient_of(p, &p->operands[i]);
    return true;
}

problem forward_part(const problem *p) {
    problem part = *p;
    part.trains = false;
    part.count = p->info.field_count;
    return part;
}

void problem_free(problem *p) {
    EACH_OPERAND (x, p) {
        free(x->values);
        x->values = NULL;
    }
}

void results_free(results *r) {
    for (int i = 0; i < MAX_OPERANDS; i++)
        free(r->of[i]);
    *r = (results){0};
}

static void drop_axis(operand *x) {
    int kept = 0;
    for (int axis = 0; axis < x->info.rank; axis++)
        if (strcmp(x->info.axes[axis], x->info.shared_by) != 0)
            x->info.axes[kept++] = x->info.axes[axis];
    x->info.rank = kept;
    x->info.shared_by = NULL;
}

bool drop_shared_axis(problem *p, operand *x) {
    if (!x->info.shared_by || x->is_gradient)
        return false;
    drop_axis(x);
    if (p->info.has_backward)
        drop_axis(x + p->info.field_count);
    return true;
}

operand *find_operand(const problem *p, const char *name) {
    EACH_OPERAND (x, p)
        if (is_word(name, x->name))
            return (operand *)x;
    return NULL;
}

lr_tensor operand_view(const operand *x, void *values) {
    lr_tensor view = {0};
    lr_tensor_wrap(values, LR_MEMORY_HOST, x->info.type == LR_TYPE_INDEX ? LR_I64 : LR_F32,
                   x->info.rank, x->shape, &view);
    return view;
}

const operand *weight_of(const problem *p, const operand *scale) {
    char name[sizeof scale->name] = "";
    append(name, sizeof name, "%.*s", (int)(strlen(scale->name) - strlen("_scale")), scale->name);
    return find_operand(p, name);
}

int64_t operand_elements(const operand *x) {
    const lr_tensor view = operand_view(x, NULL);
    return lr_tensor_elements(&view);
}

static lr_context *reference;

static void destroy_reference(void) {
    lr_context_destroy(reference);
}

lr_context *reference_context(void) {
    const lr_context_options options = {.size = sizeof options, .backend = "reference"};
    if (!reference && ok(lr_context_create(&options, &reference)))
        atexit(destroy_reference);
    return reference;
}

bool round_values(operand *x) {
    if (x->dtype != LR_F16 && x->dtype != LR_BF16 && !is_code_type(x->dtype))
        return true;
    lr_context *host = reference_context();
    const lr_tensor wide = operand_view(x, x->values);
    lr_tensor narrow = {0};
    const bool done = host && ok(lr_tensor_alloc(host, x->dtype, wide.rank, wide.shape, &narrow)) &&
                      copy_values(host, &narrow, &wide) && copy_values(host, &wide, &narrow);
    lr_tensor_free(host, &narrow);
    return done;
}

bool set_option(operand *x, const char *text) {
    static const char *const flag_names[] = {"0", "1", "false", "true", NULL};
    double number;
    if (x->info.type == LR_TYPE_NUMBER) {
        if (!parse_number(text, &number))
            return COMPLAIN("%s is \"%s\", but must be a number", x->name, text);
        x->option.number = (float)number;
        return true;
    }
    int64_t count;
    if (x->info.type == LR_TYPE_COUNT) {
        if (!parse_integer(text, &count) || count < 0 || count > INT32_MAX)
            return COMPLAIN("%s is \"%s\", but must be a whole number that is not negative",
                            x->name, text);
        x->option.choice = (int32_t)count;
        return true;
    }
    const char *const *names = x->info.choices ? x->info.choices : flag_names;
    char known[256] = "";
    for (int i = 0; names[i]; i++) {
        if (is_word(text, names[i])) {
            x->option.choice = x->info.choices ? i : i % 2;
            return true;
        }
        append(known, sizeof known, "%s%s", i ? ", " : "", names[i]);
    }
    return COMPLAIN("%s is \"%s\", but must be one of %s", x->name, text, known);
}
