#include "case_file.h"

#include "placement.h"
#include "safetensors.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* The format has only strings here, but a writer of its own may give a number or a boolean. */
static const char *metadata(const tensor_file *file, const char *key, char buffer[64]) {
    const cJSON *item;
    cJSON_ArrayForEach(item, file->metadata) {
        if (!item->string || !is_spelling_of(item->string, key))
            continue;
        if (cJSON_IsString(item))
            return item->valuestring;
        return cJSON_PrintPreallocated((cJSON *)item, buffer, 64, false) ? buffer : "...";
    }
    return NULL;
}

/* Two spellings of a key with two values leave it open which was meant. */
static bool is_unambiguous(const tensor_file *file, const char *key) {
    const cJSON *first = NULL;
    const cJSON *item;
    cJSON_ArrayForEach(item, file->metadata) {
        if (!item->string || !is_spelling_of(item->string, key))
            continue;
        if (first && !cJSON_Compare(first, item, false))
            return COMPLAIN("its metadata gives %s two values, as \"%s\" and \"%s\"", key,
                            first->string, item->string);
        first = item;
    }
    return true;
}

static bool read_dtypes(case_file *c, const char *text) {
    c->holds = !text;
    append(c->dtypes, sizeof c->dtypes, "%s", text ? text : "");
    char list[sizeof c->dtypes];
    char *rest;
    memcpy(list, c->dtypes, sizeof list);
    for (char *name = strtok_r(list, ", ", &rest); name; name = strtok_r(NULL, ", ", &rest)) {
        if (!parse_float_type(name))
            return COMPLAIN("dtypes has \"%s\", but must list f32, f16 or bf16", name);
        c->holds |= parse_float_type(name) == c->problem.act;
    }
    return true;
}

static bool read_metadata(const tensor_file *file, int32_t act, case_file *c) {
    problem *p = &c->problem;
    char buffer[64];
    const char *text = metadata(file, "op", buffer);
    if (!text)
        return COMPLAIN("its metadata has no \"op\"");
    if (!is_unambiguous(file, "op") || !is_unambiguous(file, "slack") ||
        !is_unambiguous(file, "dtypes") || !problem_start(p, text))
        return false;
    p->act = act;
    EACH_OPERAND (x, p) {
        text = has_role(x, LR_FIELD_OPTION) ? metadata(file, x->name, buffer) : NULL;
        if (text && !(is_unambiguous(file, x->name) && set_option(x, text)))
            return false;
    }
    text = metadata(file, "slack", buffer);
    if (text && !(parse_number(text, &p->slack) && p->slack > 0 && isfinite(p->slack)))
        return COMPLAIN("slack is \"%s\", but must be a positive number", text);
    return read_dtypes(c, metadata(file, "dtypes", buffer));
}

/* What follows a prefix, or NULL. */
static const char *after(const char *name, const char *prefix) {
    name += strspn(name, " ");
    return strncasecmp(name, prefix, strlen(prefix)) ? NULL : name + strlen(prefix);
}

static bool read_values(const tensor_file *file, const cJSON *entry, problem *p, operand *x,
                        void **values, int64_t *shape) {
    if (*values)
        return COMPLAIN("the file has it twice");
    lr_tensor tensor;
    int32_t code_type = 0;
    const bool done = tensor_file_read(file, entry, reference_context(), &tensor,
                                       x->info.purpose == LR_PURPOSE_WEIGHT ? &code_type : NULL);
    *values = tensor.data;
    memcpy(shape, tensor.shape, sizeof tensor.shape);
    if (!done)
        return false;
    x->dtype = code_type ? code_type : x->dtype;
    if ((tensor.dtype == LR_I64) != (x->info.type == LR_TYPE_INDEX))
        return COMPLAIN("it must be of %s type", tensor.dtype == LR_I64 ? "a float" : "an integer");
    if (tensor.rank == x->info.rank - 1)
        drop_shared_axis(p, x);
    char axes[128] = "";
    for (int axis = 0; axis < x->info.rank; axis++)
        append(axes, sizeof axes, "%s%s", axis ? ", " : "", x->info.axes[axis]);
    return tensor.rank == x->info.rank ||
           COMPLAIN("it has rank %d, but must be [%s]", tensor.rank, axes);
}

static bool read_input(const tensor_file *file, const cJSON *entry, problem *p) {
    operand *x = find_operand(p, entry->string);
    if (!x || !has_role(x, LR_FIELD_IN))
        return COMPLAIN("%s has no such input", p->info.name);
    x->dtype = x->info.type == LR_TYPE_INDEX ? LR_I64 : usual_float_type(p, x);
    p->trains |= x->is_gradient;
    return read_values(file, entry, p, x, &x->values, x->shape) && round_values(x);
}

static bool read_answer(const tensor_file *file, const cJSON *entry, const char *name,
                        case_file *c) {
    operand *x = find_operand(&c->problem, name);
    if (x && x->is_gradient && !c->problem.trains)
        return COMPLAIN("the file has no grad.out or grad.state_out to start from");
    if (!x || !is_output(x))
        return COMPLAIN("%s has no such output", c->problem.info.name);
    int64_t shape[LR_MAX_RANK];
    float **answer = &c->expected.of[x - c->problem.operands];
    void *values = *answer;
    const bool done = read_values(file, entry, &c->problem, x, &values, shape);
    *answer = values;
    for (int axis = 0; done && axis < x->info.rank; axis++)
        if (shape[axis] != x->shape[axis])
            return COMPLAIN("its shape[%d] is %" PRId64 ", but the result's is %" PRId64, axis,
                            shape[axis], x->shape[axis]);
    c->has_answers = true;
    return done;
}

/* Returns an input with which the call leaves parts of a pool as they were, or NULL. */
static const operand *find_partial_store(const problem *p) {
    EACH_OPERAND (x, p) {
        const int32_t purpose = x->dtype ? x->info.purpose : LR_PURPOSE_NONE;
        if (purpose == LR_PURPOSE_SLOTS_OUT || purpose == LR_PURPOSE_CONV_SLOTS_OUT ||
            purpose == LR_PURPOSE_SNAPSHOT_SLOTS || purpose == LR_PURPOSE_HISTORY_START ||
            purpose == LR_PURPOSE_HISTORY_EXTRA)
            return x;
    }
    return NULL;
}

static bool add_outputs(problem *p) {
    const operand *partial = find_partial_store(p);
    const operand *norm_ranks = find_operand(p, "norm_ranks");
    const bool shares_norm = norm_ranks && norm_ranks->option.choice;
    p->in_place = partial;
    EACH_OPERAND (x, p) {
        if (!has_role(x, LR_FIELD_OUT) || (x->info.purpose == LR_PURPOSE_SQUARES && !shares_norm))
            continue;
        if (!x->is_gradient || (p->trains && field_of(p, x)->dtype))
            x->dtype = shares_norm ? LR_F32 : usual_float_type(p, x);
        if (p->in_place && has_role(x, LR_FIELD_STATE) && !x[-1].dtype)
            return COMPLAIN("with %s, it needs the pool %s", partial->name, x[-1].name);
    }
    return shape_outputs(p);
}

static bool read_tensors(const tensor_file *file, bool answers, case_file *c) {
    const cJSON *entry;
    cJSON_ArrayForEach(entry, file->header) {
        const char *answer = after(entry->string, "expect.");
        if ((answer != NULL) == answers &&
            !(answer ? read_answer(file, entry, answer, c) : read_input(file, entry, &c->problem)))
            return COMPLAIN("tensor \"%s\": %s", entry->string, complaint());
    }
    return true;
}

bool case_file_read(const char *path, int32_t act, case_file *c) {
    *c = (case_file){0};
    if (!reference_context())
        return false;
    tensor_file file;
    const bool done = tensor_file_open(path, &file) && read_metadata(&file, act, c) &&
                      read_tensors(&file, false, c) && add_outputs(&c->problem) &&
                      read_tensors(&file, true, c);
    tensor_file_close(&file);
    return done || COMPLAIN("%s: %s", path, complaint());
}

void case_file_free(case_file *c) {
    problem_free(&c->problem);
    results_free(&c->expected);
}

double case_file_error(const case_file *c, const results *got, const operand *x) {
    const ptrdiff_t index = x - c->problem.operands;
    const int64_t count = operand_elements(x);
    if (c->expected.of[index])
        return output_error(&c->problem, x, got->of[index], &c->expected);
    for (int64_t i = 0; i < count; i++)
        if (!isfinite(got->of[index][i]))
            return INFINITY;
    return 0;
}
