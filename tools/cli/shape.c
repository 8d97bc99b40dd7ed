#include "shape.h"

#include "draw.h"
#include "placement.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SIZES = 16, MAX_LISTED = 1 << 24, TYPE_UNDECIDED = -1, LIKE_ITS_FIELD = -2 };

typedef struct {
    problem *p;
    struct {
        const char *name; /* as reflection has it */
        int64_t value;
    } sizes[MAX_SIZES];
    distribution wanted[MAX_OPERANDS];
    bool shuffled;
    bool time_fastest;
    bool keyed;
    int64_t drafts;
    int64_t spare_columns;
    uint64_t random;
} draft;

/* Slow decay, because a fast one hides what is carried wrongly. Unit rows have their
 * length here. */
static const range usual_ranges[] = {
    [LR_VALUES_ANY] = {-1.5, 1.5},         [LR_VALUES_LOG_DECAY] = {-0.002, 0},
    [LR_VALUES_FRACTION] = {0, 1},         [LR_VALUES_UNIT_ROWS] = {0.5, 1},
    [LR_VALUES_SCALED_SUMS] = {-1.5, 1.5}, [LR_VALUES_AGAINST_PREVIOUS] = {0, 1},
};

/* The place of a size's value, which is negative until it is given. NULL if no axis has
 * the name. */
static int64_t *size_named(draft *d, const char *name) {
    for (int i = 0; i < MAX_SIZES && d->sizes[i].name; i++)
        if (is_word(name, d->sizes[i].name))
            return &d->sizes[i].value;
    return NULL;
}

/* An axis is a sum of products of numbers, sizes and counts: "width - 1". */
static bool find_extent(draft *d, const char *axis, int64_t *extent) {
    char text[128] = "";
    char *rest;
    double sum = 0;
    double term = 1;
    append(text, sizeof text, "%s", axis);
    for (char *word = strtok_r(text, " *", &rest); word; word = strtok_r(NULL, " *", &rest)) {
        if (*word == '+' || *word == '-') {
            sum += term;
            term = *word == '+' ? 1 : -1;
            continue;
        }
        int64_t factor;
        const operand *count = find_operand(d->p, word);
        if (!parse_integer(word, &factor))
            factor = size_named(d, word)    ? *size_named(d, word)
                     : count->option.choice ? count->option.choice
                                            : -1;
        if (factor < 0)
            return COMPLAIN("%s needs %s=N", d->p->info.name, word);
        term *= (double)factor;
    }
    *extent = sum + term < 0x1p62 ? (int64_t)(sum + term) : INT64_MAX;
    return true;
}

static bool is_size_name(const char *axis) {
    return !strchr(axis, ' ') && !isdigit((unsigned char)*axis);
}

/* Returns the field whose place dt takes, or NULL. A problem has it unless it is given dt. */
static operand *usual_decay(const problem *p) {
    return find_operand(p, p->op == lr_op_find("gated_delta_mixer") ? "a" : "log_decay");
}

static void start_draft(draft *d) {
    int count = 0;
    EACH_OPERAND (x, d->p) {
        d->wanted[x - d->p->operands].range = usual_ranges[x->info.values];
        if (x->info.purpose == LR_PURPOSE_WEIGHT_SCALE)
            d->wanted[x - d->p->operands].range = (range){0.5, 2};
        if (!(x->info.role & (LR_FIELD_OPTION | LR_FIELD_OPTIONAL)) || x == usual_decay(d->p))
            x->dtype = TYPE_UNDECIDED;
        if (x->is_gradient)
            x->dtype = LIKE_ITS_FIELD;
        for (int axis = 0; axis < x->info.rank && x->info.type != LR_TYPE_INDEX; axis++)
            if (is_size_name(x->info.axes[axis]) && !size_named(d, x->info.axes[axis])) {
                d->sizes[count].name = x->info.axes[axis];
                d->sizes[count++].value = strcmp(x->info.axes[axis], "batch") ? -1 : 1;
            }
    }
}

static void want(operand *x) {
    x->dtype = x->dtype ? x->dtype : TYPE_UNDECIDED;
}

static void push_index(operand *x, int64_t value) {
    const int64_t count = x->shape[0]++;
    if (!(count & (count - 1))) { /* full at each power of two */
        int64_t *grown = allocate(2 * count + 1, sizeof *grown);
        if (count)
            memcpy(grown, x->values, (size_t)count * sizeof *grown);
        free(x->values);
        x->values = grown;
    }
    ((int64_t *)x->values)[count] = value;
}

static void restart_list(operand *x) {
    want(x);
    x->shape[0] = 0;
}

/* A table is kept as a list until its shape is settled, with the length of a row in shape[1]. */
static bool read_list(operand *x, char *text) {
    int64_t rows = 1;
    for (const char *c = text; *c; c++)
        rows += *c == '/';
    if (rows > 1 && x->info.rank < 2)
        return COMPLAIN("%s has only one row", x->name);
    restart_list(x);
    x->shape[1] = 0;
    char *later;
    for (char *row = strtok_r(text, "/", &later); row; row = strtok_r(NULL, "/", &later)) {
        const int64_t before = x->shape[0];
        char *rest;
        for (char *item = strtok_r(row, ",", &rest); item; item = strtok_r(NULL, ",", &rest)) {
            int64_t value;
            if (!parse_integer(item, &value))
                return COMPLAIN("\"%s\" is not a whole number", item);
            push_index(x, value);
        }
        if (x->info.rank > 1 && before && x->shape[0] - before != x->shape[1])
            return COMPLAIN("its rows differ in length");
        x->shape[1] = x->info.rank > 1 ? x->shape[0] - before : 0;
    }
    return true;
}

static bool read_packing(draft *d, char *text) {
    operand *offsets = find_operand(d->p, "seq_offsets");
    if (!offsets)
        return COMPLAIN("%s has no sequences", d->p->info.name);
    int64_t time = 0;
    restart_list(offsets);
    push_index(offsets, 0);
    char *rest;
    for (char *item = strtok_r(text, "+", &rest); item; item = strtok_r(NULL, "+", &rest)) {
        char *times = strpbrk(item, "xX");
        int64_t count = 1;
        int64_t length;
        if (times)
            *times = 0;
        if ((times && !parse_integer(item, &count)) ||
            !parse_integer(times ? times + 1 : item, &length) || count < 0 || count > MAX_LISTED ||
            length < 0 || length > INT32_MAX)
            return COMPLAIN("each part must be LENGTH or COUNTxLENGTH");
        for (int64_t i = 0; i < count; i++)
            push_index(offsets, time += length);
    }
    *size_named(d, "time") = time;
    return true;
}

/* Rows grow longer, and packed sequences are repeated. */
static bool multiply_tokens(draft *d, int64_t times) {
    operand *offsets = find_operand(d->p, "seq_offsets");
    int64_t *time = size_named(d, "time");
    const int64_t sequences = offsets && offsets->dtype ? offsets->shape[0] - 1 : 0;
    if (*time < 0 || *time > INT32_MAX || sequences * times > MAX_LISTED)
        return COMPLAIN(
            "it must follow time=N or packed=, with under 2^31 tokens and 2^24 sequences");
    for (int64_t i = 0; i < sequences * (times - 1); i++)
        push_index(offsets, (int64_t)(((uint64_t *)offsets->values)[i + 1] + *time));
    *time *= times;
    return true;
}

static bool read_cosine(draft *d, const operand *x, const char *text) {
    double *cosine = &d->wanted[x - d->p->operands].cosine;
    if (x->info.values != LR_VALUES_UNIT_ROWS || !has_time(x))
        return COMPLAIN("%s has no keys or queries to make alike", x->name);
    return (parse_number(text, cosine) && *cosine >= 0 && *cosine <= 1) ||
           COMPLAIN("a cosine must be from 0 to 1");
}

static bool read_tensor_word(draft *d, operand *x, char *value) {
    const bool index = x->info.type == LR_TYPE_INDEX;
    char *colon = value ? strchr(value, ':') : NULL;
    range *r = &d->wanted[x - d->p->operands].range;
    if (!(x->info.role & (LR_FIELD_IN | LR_FIELD_OUT)))
        return COMPLAIN("%s has no gradient", field_of(d->p, x)->name);
    want(x);
    if (!strcmp(x->name, "dt") && usual_decay(d->p))
        usual_decay(d->p)->dtype = 0;
    if (!value && x->is_gradient)
        x->dtype = TYPE_UNDECIDED;
    if (!value)
        return true;
    if (is_word(value, "none"))
        x->dtype = 0;
    else if (is_word(value, "time-fastest") && has_time(x))
        x->time_fastest = true;
    else if (is_word(value, "shared"))
        return drop_shared_axis(d->p, x) ||
               COMPLAIN("%s has no axis that it may leave out", x->name);
    else if (index && (is_word(value, "i32") || is_word(value, "i64")))
        x->dtype = is_word(value, "i32") ? LR_I32 : LR_I64;
    else if (index)
        return read_list(x, value);
    else if (parse_float_type(value))
        x->dtype = parse_float_type(value);
    else if (parse_code_type(value))
        x->dtype = parse_code_type(value);
    else if (colon && (*colon = 0, is_word(value, "cosine")))
        return read_cosine(d, x, colon + 1);
    else if (!colon || !parse_number(value, &r->low) || !parse_number(colon + 1, &r->high))
        return COMPLAIN("the value must be none, f32, f16, bf16, f8_e4m3, i8 or LOW:HIGH");
    return true;
}

static bool read_pool_word(draft *d, const char *name, const char *value) {
    problem *p = d->p;
    const int32_t dtype = value && is_word(name, "state") ? parse_float_type(value) : 0;
    if (!value && is_word(name, "transposed")) {
        p->transposed = true;
        return true;
    }
    if (!value && (is_word(name, "in_place") || is_word(name, "shuffled"))) {
        p->in_place = true;
        d->shuffled |= is_word(name, "shuffled");
    } else if (!dtype) {
        char known[512] = "";
        for (int i = 0; i < MAX_SIZES && d->sizes[i].name; i++)
            append(known, sizeof known, " %s=N", d->sizes[i].name);
        EACH_OPERAND (x, p)
            if (!x->is_gradient)
                append(known, sizeof known, " %s", x->name);
        return COMPLAIN("%s has no such size or field; it has:%s", p->info.name, known);
    }
    EACH_OPERAND (x, p)
        if (has_role(x, LR_FIELD_STATE)) {
            want(x);
            x->dtype = dtype ? dtype : x->dtype;
        }
    return true;
}

static bool read_word(draft *d, char *name) {
    char *value = strchr(name, '=');
    if (value)
        *value++ = 0;
    operand *x = find_operand(d->p, name);
    int64_t *size = size_named(d, name);
    if (!value && parse_float_type(name)) {
        d->p->act = parse_float_type(name);
        return true;
    }
    if (!value && is_word(name, "time-fastest")) {
        d->time_fastest = true;
        return true;
    }
    if (!value && is_word(name, "keyed") && size_named(d, "key_dim")) {
        d->keyed = true;
        return true;
    }
    if (!value && is_word(name, "tenfold"))
        return multiply_tokens(d, 10);
    if (!size && is_word(name, "drafts") && find_operand(d->p, "snapshot_slots"))
        size = &d->drafts;
    if (!size && is_word(name, "spare_columns") && find_operand(d->p, "history_start"))
        size = &d->spare_columns;
    if (size)
        return (value && parse_integer(value, size) && *size >= 0) ||
               COMPLAIN("a size needs a whole number that is not negative");
    if (x && has_role(x, LR_FIELD_OPTION))
        return set_option(x, value ? value : x->info.type == LR_TYPE_FLAG ? "1" : "");
    if (x)
        return read_tensor_word(d, x, value);
    return value && is_word(name, "packed") ? read_packing(d, value)
                                            : read_pool_word(d, name, value);
}

static void shuffle_slots(draft *d, int64_t sequences) {
    operand *in = find_operand(d->p, "slots_in");
    operand *out = find_operand(d->p, "slots_out");
    restart_list(in);
    restart_list(out);
    for (int64_t i = 0; i < sequences; i++) {
        push_index(in, i);
        int64_t *slots = in->values;
        const int64_t other = (int64_t)(next_random(&d->random) * (double)(i + 1));
        slots[i] = slots[other];
        slots[other] = i;
    }
    for (int64_t i = 0; i < sequences; i++)
        push_index(out, ((int64_t *)in->values)[i]);
}

/* Each sequence starts from its first snapshot's row, and has no final state, as in vLLM. */
static void list_drafts(draft *d, int64_t sequences) {
    operand *in = find_operand(d->p, "slots_in");
    operand *out = find_operand(d->p, "slots_out");
    operand *table = find_operand(d->p, "snapshot_slots");
    shuffle_slots(d, sequences);
    restart_list(table);
    table->shape[1] = d->drafts;
    for (int64_t i = 0; i < sequences; i++) {
        for (int64_t column = 0; column < d->drafts; column++)
            push_index(table, ((int64_t *)in->values)[i] + column * sequences);
        ((int64_t *)out->values)[i] = -1;
    }
}

static bool can_train(const draft *d) {
    EACH_OPERAND (x, d->p)
        if (x->dtype && !x->is_gradient && x->info.type == LR_TYPE_INDEX &&
            x->info.purpose != LR_PURPOSE_SEQ_OFFSETS)
            return false;
    return d->p->info.has_backward && !d->p->in_place && !d->spare_columns;
}

/* Fields come before gradients, so theirs is settled by now. */
static void settle_type(const draft *d, operand *x) {
    const problem *p = d->p;
    const operand *field = field_of(p, x);
    if (x->is_gradient && !(p->trains && x->info.role & (LR_FIELD_IN | LR_FIELD_OUT)))
        x->dtype = 0;
    else if (x->dtype == LIKE_ITS_FIELD)
        x->dtype = field->dtype;
    else if (x->dtype == TYPE_UNDECIDED)
        x->dtype = x->info.type == LR_TYPE_INDEX ? LR_I32 : usual_float_type(p, x);
    x->time_fastest |= has_time(x) && (d->time_fastest || field->time_fastest);
}

/* The mixer's heads are key_heads times share, and either of the two may be given. */
static bool relate_heads(draft *d) {
    const int64_t key_heads = *size_named(d, "key_heads");
    int64_t *heads = size_named(d, "heads");
    int64_t *share = size_named(d, "share");
    if (key_heads <= 0 || key_heads > INT32_MAX || *share > INT32_MAX)
        return true; /* which the library refuses */
    if (*share < 0 && *heads >= 0 && *heads % key_heads)
        return COMPLAIN("heads must be a multiple of key_heads");
    *share = *share < 0 && *heads >= 0 ? *heads / key_heads : *share;
    *heads = *heads < 0 && *share >= 0 ? key_heads * *share : *heads;
    return true;
}

static void shape_scale(const problem *p, operand *scale) {
    for (int axis = 0; axis < 2; axis++) {
        const int64_t side = scale[1 + axis].option.choice;
        scale->shape[axis] = side ? (weight_of(p, scale)->shape[axis] - 1) / side + 1 : 1;
    }
}

static bool settle_shapes(draft *d) {
    problem *p = d->p;
    const operand *offsets = find_operand(p, "seq_offsets");
    if (size_named(d, "share") && !relate_heads(d))
        return false;
    if (offsets) {
        const int64_t sequences = offsets->dtype ? offsets->shape[0] - 1 : *size_named(d, "batch");
        int64_t *slots = size_named(d, "slots");
        const int64_t each = d->drafts ? d->drafts : 1;
        if ((d->shuffled || d->drafts) && (each > MAX_LISTED || sequences > MAX_LISTED / each))
            return COMPLAIN("cannot shuffle more than %d sequences", MAX_LISTED);
        *slots = *slots < 0 && sequences >= 0 ? sequences * each : *slots;
        if (d->drafts)
            list_drafts(d, sequences);
        else if (d->shuffled)
            shuffle_slots(d, sequences);
    }
    EACH_OPERAND (x, p) {
        const bool index = x->info.type == LR_TYPE_INDEX;
        if (!d->keyed && x->info.shared_by && !strcmp(x->info.shared_by, "key_dim"))
            drop_shared_axis(p, x);
        settle_type(d, x);
        if (index && x->dtype && !x->values && !d->shuffled && !d->drafts)
            return COMPLAIN("%s needs its values, as in %s=0,1", x->name, x->name);
        if (index && x->shape[1])
            x->shape[0] /= x->shape[1];
        const bool is_scale = x->info.purpose == LR_PURPOSE_WEIGHT_SCALE;
        if (is_scale)
            shape_scale(p, x);
        for (int axis = 0; axis < x->info.rank && x->dtype && !index && !is_scale; axis++)
            if (!find_extent(d, x->info.axes[axis], &x->shape[axis]))
                return false;
        if (x->dtype && x->info.rank == 3 && !strcmp(x->info.axes[2], "width - 1"))
            x->shape[2] += d->spare_columns < INT32_MAX ? d->spare_columns : INT32_MAX;
    }
    problem trial = *p; /* so that bad sizes are refused before memory is spent on them */
    return shape_outputs(&trial);
}

/* A separate state_out gets values too, to show that the slots which no sequence uses keep them. */
static bool needs_values(const problem *p, const operand *x) {
    if (!x->dtype || x->info.type == LR_TYPE_INDEX)
        return false;
    return has_role(x, LR_FIELD_IN) || (has_role(x, LR_FIELD_STATE) && !p->in_place);
}

static bool read_words(problem *p, char *words, bool train, bool draws) {
    char *rest;
    const char *op_name = strtok_r(words, " \t\n", &rest);
    if (!problem_start(p, op_name ? op_name : ""))
        return false;
    draft d = {.p = p};
    start_draft(&d);
    for (char *word; (word = strtok_r(NULL, " \t\n", &rest));) {
        char typed[64] = "";
        append(typed, sizeof typed, "%s", word);
        if (!read_word(&d, word))
            return COMPLAIN("\"%s\": %s", typed, complaint());
    }
    if (d.drafts && !read_pool_word(&d, "in_place", NULL))
        return false;
    p->trains = train && can_train(&d);
    if (!settle_shapes(&d))
        return false;
    /* Outputs come last, so that `in_place` changes no input. */
    for (int outputs = 0; draws && outputs < 2; outputs++)
        EACH_OPERAND (x, p)
            if (is_output(x) == outputs && needs_values(p, x) &&
                !draw_values(p, x, d.wanted[x - p->operands], &d.random))
                return false;
    return true;
}

static bool read_copy(problem *p, const char *words, bool train, bool draws) {
    const size_t size = strlen(words) + 1;
    char *copy = memcpy(allocate(1, size), words, size);
    const bool done = read_words(p, copy, train, draws);
    free(copy);
    return done;
}

bool problem_from_words(problem *p, const char *words, bool train) {
    return read_copy(p, words, train, true);
}

bool outline_from_words(problem *p, const char *words, bool train) {
    return read_copy(p, words, train, false);
}
