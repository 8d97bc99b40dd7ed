/* A good call, spoiled one field at a time, must be refused by name and write nothing. */
#include "harness.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ARGS_BYTES = 16384 };

typedef struct {
    lr_context *context;
    problem problem;
    placement placed;
    results before;
    lr_call call;
    bool backward;                     /* the pass under test */
    _Alignas(8) char args[ARGS_BYTES]; /* the copy that gets spoiled, of both descriptors */
} victim;

static void restore(victim *v) {
    memset(v->args, 0, sizeof v->args);
    memcpy(v->args, v->placed.args, (v->backward ? 2 : 1) * v->problem.info.args_size);
    v->call = (lr_call){.size = sizeof v->call};
}

static void set_up(void **state, const char *words, victim *v) {
    const trial *t = *state;
    v->context = target_context(t->target);
    v->backward = t->backward;
    make_problem(t, words, &v->problem);
    require(place(v->context, &v->problem, (arrangement){.margin = 64}, &v->placed) &&
            fetch_results(&v->placed, &v->before));
    restore(v);
}

static lr_status call_pass(const victim *v) {
    if (!v->backward)
        return lr_op_forward(v->context, v->problem.op, v->args, &v->call);
    return lr_op_backward(v->context, v->problem.op, v->args, v->args + v->problem.info.args_size,
                          &v->call);
}

static bool takes_part(const victim *v, const operand *x) {
    return x->dtype && (v->backward ? x->is_gradient || !is_output(x) : !x->is_gradient);
}

/* After all the refusals nothing has changed, and the unspoiled call still works. */
static void tear_down(victim *v) {
    results after;
    require(fetch_results(&v->placed, &after) && same_bits(&v->problem, &after, &v->before) &&
            is_undisturbed(&v->placed));
    require_ok(call_pass(v));
    require_ok(lr_synchronize(v->context, NULL));
    results_free(&after);
    results_free(&v->before);
    unplace(&v->placed);
    problem_free(&v->problem);
}

static lr_tensor *spoiled(victim *v, const operand *x) {
    return (lr_tensor *)(v->args + x->info.offset);
}

static void expect(victim *v, lr_status status, const char *text) {
    require_refusal(call_pass(v), status, text);
    assert_memory_equal(lr_last_error(), v->problem.info.name, strlen(v->problem.info.name));
    restore(v);
}

/* The good call passes and writes nothing, which tear_down checks. A spoiled one is refused. */
static void validate_only(void **state) {
    victim v;
    set_up(state, "", &v);
    v.call.flags = LR_VALIDATE_ONLY;
    require_ok(call_pass(&v));
    spoiled(&v, &v.problem.operands[0])->rank = 1;
    expect(&v, LR_ERROR_INVALID, "has rank 1");
    tear_down(&v);
}

static void spoil_handle(victim *v, const operand *x) {
    lr_tensor *view = spoiled(v, x);
    const char *name = x->info.name;
    if (!has_role(x, LR_FIELD_OPTIONAL)) {
        view->dtype = 0;
        expect(v, LR_ERROR_INVALID, name);
    }
    view->dtype = 99;
    expect(v, LR_ERROR_INVALID, name);
    view->dtype = x->info.type == LR_TYPE_INDEX ? LR_F32 : LR_I32;
    expect(v, LR_ERROR_INVALID, name);
    /* The first activation may have any type, as it is the one that the others must match. */
    if (!x->is_gradient && x->info.type != LR_TYPE_FLOAT && x != v->problem.operands) {
        view->dtype = view->dtype == LR_F16 ? LR_BF16 : LR_F16;
        expect(v, LR_ERROR_INVALID, name);
    }
    view->data = NULL;
    expect(v, LR_ERROR_INVALID, name);
    view->offset++;
    expect(v, LR_ERROR_INVALID, name);
    view->memory = (view->memory + 1) % 3;
    expect(v, LR_ERROR_INVALID, name);
    view->reserved[1] = 1;
    expect(v, LR_ERROR_INVALID, name);
    view->rank -= x->info.shared_by ? 2 : 1;
    expect(v, LR_ERROR_INVALID, name);
    view->rank = LR_MAX_RANK + 1;
    expect(v, LR_ERROR_INVALID, name);
}

static void spoil_axes(victim *v, const operand *x) {
    lr_tensor *view = spoiled(v, x);
    for (int axis = 0; axis < x->info.rank; axis++) {
        view->shape[axis] = -1;
        expect(v, LR_ERROR_INVALID, x->info.name);
        view->shape[axis] = INT64_MAX;
        expect(v, LR_ERROR_UNSUPPORTED, "limit");
        /* A narrower filter would be valid, since its pools may have spare columns. */
        const bool is_filter =
            find_operand(&v->problem, "history_start") && !strcmp(x->info.axes[axis], "width");
        view->shape[axis] += is_filter                       ? 1
                             : x->info.type == LR_TYPE_INDEX ? -view->shape[axis]
                                                             : -1;
        expect(v, LR_ERROR_INVALID, x->info.name);
        if (view->shape[axis] == 1)
            continue;
        view->strides[axis] = INT64_MIN;
        expect(v, LR_ERROR_UNSUPPORTED, "limit");
        if (is_output(x)) {
            view->strides[axis] = 0;
            expect(v, LR_ERROR_INVALID, "overlaps itself");
        }
    }
}

static void spoil_option(victim *v, const operand *x) {
    const float not_finite[] = {NAN, INFINITY};
    const int32_t not_chosen[] = {-1, 99};
    for (int i = 0; i < 2; i++) {
        memcpy(v->args + x->info.offset,
               x->info.type == LR_TYPE_NUMBER ? (const void *)&not_finite[i] : &not_chosen[i], 4);
        expect(v, LR_ERROR_INVALID, x->name);
    }
}

static void each_field(void **state) {
    victim v;
    set_up(state, "", &v);
    EACH_OPERAND (x, &v.problem) {
        if (has_role(x, LR_FIELD_OPTION))
            spoil_option(&v, x);
        if (takes_part(&v, x)) {
            spoil_handle(&v, x);
            spoil_axes(&v, x);
        }
    }
    tear_down(&v);
}

static void overlaps(void **state) {
    victim v;
    set_up(state, "", &v);
    EACH_OPERAND (output, &v.problem)
        EACH_OPERAND (input, &v.problem) {
            if (!is_output(output) || !takes_part(&v, output) || !takes_part(&v, input) ||
                input == output || operand_elements(input) > operand_elements(output))
                continue;
            /* One element along, so that a pool is not its own view. */
            spoiled(&v, input)->data = spoiled(&v, output)->data;
            spoiled(&v, input)->offset = spoiled(&v, output)->offset + 4;
            if (lr_dtype_size(input->dtype) <= lr_dtype_size(output->dtype))
                expect(&v, LR_ERROR_INVALID, "overlaps");
            restore(&v);
        }
    tear_down(&v);
}

static void struct_sizes(void **state) {
    victim v;
    set_up(state, "", &v);
    const uint64_t size = v.problem.info.args_size;
    const uint64_t longer = size + 64;
    memset(v.args, 0, sizeof size);
    expect(&v, LR_ERROR_INVALID, "args.size");
    const operand *last = &v.problem.operands[v.problem.info.field_count - 1];
    if (has_role(last, LR_FIELD_OPTION) && last->info.offset + sizeof(int32_t) < size) {
        v.args[size - 1] = 0x7f;
        expect(&v, LR_ERROR_INVALID, "args.reserved");
    }
    memcpy(v.args, &longer, sizeof longer);
    v.args[size + 9] = 1;
    expect(&v, LR_ERROR_UNSUPPORTED, "does not know");
    v.call.size = 8;
    expect(&v, LR_ERROR_INVALID, "call.size");
    v.call.flags = 1U << 30;
    expect(&v, LR_ERROR_UNSUPPORTED, "call.flags");
    v.call.queue = &v;
    expect(&v, LR_ERROR_INVALID, "LR_USE_QUEUE");
    memcpy(v.args, &longer, sizeof longer); /* a newer caller who leaves the new fields zero */
    tear_down(&v);
}

static void spoil_buffer(victim *v, lr_tensor *given, const char *name, int64_t bytes) {
    char needed[32];
    lr_tensor buffer;
    snprintf(needed, sizeof needed, "needs %lld", (long long)bytes);
    require_ok(lr_tensor_alloc(v->context, LR_BYTE, 1, &bytes, &buffer));
    require_ok(lr_tensor_slice(&buffer, 0, 1, bytes, given));
    expect(v, LR_ERROR_INVALID, needed);
    *given = buffer;
    given->strides[0] = 0;
    expect(v, LR_ERROR_INVALID, "dense");
    *given = buffer;
    given->memory = (buffer.memory + 1) % 3;
    expect(v, LR_ERROR_INVALID, name);
    lr_tensor_free(v->context, &buffer);
}

static void misplace_saved(victim *v, const lr_query *query) {
    const int64_t bytes = (int64_t)(query->workspace_bytes + query->saved_bytes) + 4;
    lr_tensor buffer;
    require_ok(lr_tensor_alloc(v->context, LR_BYTE, 1, &bytes, &buffer));
    require_ok(lr_tensor_slice(&buffer, 0, 4, bytes, &v->call.saved));
    expect(v, LR_ERROR_INVALID, "call.saved is not aligned");
    v->call.saved = v->call.workspace = buffer;
    expect(v, LR_ERROR_INVALID, "call.saved overlaps call.workspace");
    lr_tensor_free(v->context, &buffer);
}

static void workspaces(void **state) {
    victim v;
    set_up(state, "", &v);
    lr_query query = {.size = sizeof query};
    require_ok(v.backward
                   ? lr_op_backward_query(v.context, v.problem.op, v.args, v.placed.grads, &query)
                   : lr_op_query(v.context, v.problem.op, v.args, &query));
    if (query.workspace_bytes)
        spoil_buffer(&v, &v.call.workspace, "call.workspace", (int64_t)query.workspace_bytes);
    if (query.saved_bytes) {
        spoil_buffer(&v, &v.call.saved, "call.saved", (int64_t)query.saved_bytes);
        misplace_saved(&v, &query);
    }
    tear_down(&v);
}

static void what_backward_cannot_take(void **state) {
    victim v;
    set_up(state, "", &v);
    const problem *p = &v.problem;
    const operand *packed = find_operand(p, "seq_offsets");
    const lr_tensor offsets = packed ? *spoiled(&v, packed) : (lr_tensor){0};
    EACH_OPERAND (x, p) {
        const operand *field = field_of(p, x);
        if (has_role(x, LR_FIELD_STATE | LR_FIELD_OUT)) {
            *spoiled(&v, x) = *spoiled(&v, x - 1);
            expect(&v, LR_ERROR_INVALID, "in place");
        } else if (!x->is_gradient && x->info.type == LR_TYPE_INDEX && !x->dtype) {
            require_ok(lr_tensor_slice(&offsets, 0, 1, offsets.shape[0], spoiled(&v, x)));
            spoiled(&v, x)->rank = x->info.rank;
            spoiled(&v, x)->shape[1] = 1;
            expect(&v, LR_ERROR_INVALID, "is set, but backward takes no");
        } else if (x->is_gradient && has_role(field, LR_FIELD_OPTION)) {
            v.args[x->info.offset] = 1;
            expect(&v, LR_ERROR_INVALID, "has no gradient");
        } else if (x->is_gradient && x->info.type == LR_TYPE_INDEX) {
            *spoiled(&v, x) = offsets;
            expect(&v, LR_ERROR_INVALID, "has no gradient");
        } else if (x->is_gradient && x->dtype &&
                   field->info.role == (LR_FIELD_IN | LR_FIELD_OPTIONAL)) {
            spoiled(&v, field)->dtype = 0;
            expect(&v, LR_ERROR_INVALID, "is absent");
        }
    }
    memset(v.args + p->info.args_size, 0, sizeof p->info.args_size);
    expect(&v, LR_ERROR_INVALID, "grads.size");
    require_refusal(lr_op_backward(v.context, p->op, v.args, NULL, NULL), LR_ERROR_INVALID,
                    "grads");
    tear_down(&v);
}

static void a_pass_that_it_lacks(void **state) {
    victim v;
    set_up(state, "", &v);
    require_refusal(lr_op_backward(v.context, v.problem.op, v.args, v.placed.grads, NULL),
                    LR_ERROR_UNSUPPORTED, "no backward pass");
    tear_down(&v);
}

static void expect_of_index(victim *v, const char *name, int64_t at, int64_t value,
                            const char *text) {
    operand *x = find_operand(&v->problem, name);
    int64_t *values = x->values;
    const int64_t good = values[at];
    const lr_tensor host = operand_view(x, values);
    values[at] = value;
    require_ok(lr_tensor_copy(v->context, placed_view(&v->placed, x), &host, NULL));
    v->call.flags = LR_CHECK_INDICES;
    expect(v, LR_ERROR_INVALID, text);
    values[at] = good;
    require_ok(lr_tensor_copy(v->context, placed_view(&v->placed, x), &host, NULL));
}

static void offsets_and_slots(void **state) {
    victim v;
    set_up(state, "packed=2+3+1 in_place slots=4 slots_in=0,-1,2 slots_out=0,1,3", &v);
    spoiled(&v, find_operand(&v.problem, "slots_in"))->dtype = 0;
    expect(&v, LR_ERROR_INVALID, "both slots_in and slots_out");
    spoiled(&v, find_operand(&v.problem, "slots_out"))->shape[0] = 2;
    expect(&v, LR_ERROR_INVALID, "slots_out.shape[0] is 2, but sequences is 3 (from seq_offsets)");
    expect_of_index(&v, "seq_offsets", 0, -1, "seq_offsets[0] is -1");
    expect_of_index(&v, "seq_offsets", 2, 1, "seq_offsets[2] is 1");
    expect_of_index(&v, "seq_offsets", 3, 7, "seq_offsets[3] is 7");
    expect_of_index(&v, "slots_in", 1, 4, "slots_in[1] is 4");
    expect_of_index(&v, "slots_out", 2, 9, "slots_out[2] is 9");
    expect_of_index(&v, "slots_out", 2, 1, "slots_out[1] and slots_out[2] are both 1");
    expect_of_index(&v, "slots_in", 2, 1, "slots_in[2] is 1, which slots_out[1] overwrites");
    v.call.flags = LR_CHECK_INDICES;
    tear_down(&v);
}

/* What an op's table of fields cannot say. */
static void relations(void **state) {
#define SSD "ssd time=2 heads=4 groups=2 head_dim=8 state_dim=8 "
#define LAYER "mamba2 time=2 model_dim=8 heads=4 head_dim=6 groups=2 state_dim=8 width=4 "
    static const struct {
        const char *words;
        const char *message;
    } refusals[] = {
        {SSD "groups=3", "heads is 4 (from x), which is not a multiple of groups, 3 (from B)"},
        {SSD "dt_min=-0.5", "dt_min is -0.5, but must not be negative"},
        {SSD "dt_max=-1", "dt_max is -1, but must be 0 (none) or at least dt_min, 0"},
        {SSD "dt_min=2 dt_max=1", "dt_max is 1, but must be 0 (none) or at least dt_min, 2"},
        {SSD "state_dim=513", "state_dim is 513 (from B), but its limit is 512"},
        {SSD "head_dim=4097", "head_dim is 4097 (from x), but its limit is 4096"},
        {LAYER "groups=3",
         "heads is 4 (from A), which is not a multiple of groups, 3 (from the option)"},
        {LAYER "norm_groups=5",
         "inner is 24 (from norm_weight), which is not a multiple of norm_groups, 5"},
        {LAYER "state_dim=513",
         "state_dim is 513 (from conv_weight and groups), but its limit is 512"},
        {LAYER "dt_min=2 dt_max=1", "mamba2: dt_max is 1, but must be 0 (none) or at least dt_min"},
        {LAYER "eps=-1", "mamba2: eps is -1"},
        {LAYER "norm_ranks=2 squares",
         "norm_ranks is set, but the norm has 2 groups instead of one"},
        {LAYER "groups=1 squares", "squares is set, but norm_ranks is 0"},
        {LAYER "groups=1 norm_ranks=2 squares f16", "out is f16, but with norm_ranks"},
        {LAYER "in_weight_scale", "in_weight_scale is set, but in_weight is f32"},
        {LAYER "out_weight=i8 out_scale_rows=1",
         "out_scale_rows is set, but it needs out_weight_scale"},
        {LAYER "conv_weight=i8", "conv_weight is i8, but must be f32, f16 or bf16"},
        {"linear time=1 inputs=4 outputs=4 x=f8_e4m3",
         "x is f8_e4m3, but must be f32, f16 or bf16"},
        {"causal_conv time=2 channels=3 width=17", "the limit of width is 16"},
        {"rms_norm time=2 groups=1 width=8 eps=-1", "eps is -1, but must not be negative"},
    };
    (void)state;
    for (int i = 0; i < COUNT_OF(refusals); i++) {
        problem p;
        assert_false(outline_from_words(&p, refusals[i].words, false));
        if (!strstr(complaint(), refusals[i].message))
            fail_msg("\"%s\" lacks \"%s\"", complaint(), refusals[i].message);
        problem_free(&p);
    }
}

void add_refusal_tests(void) {
    add_test(relations, (trial){0}, "refuses/relations");
#define ADD(function, backward)                                                                    \
    add_test(function, (trial){t, *table, (*table)->samples, LR_F32, "", backward},                \
             "%s/%srefuses/" #function, (*table)->op, (backward) ? "backward-" : "")
    for (const case_table *const *table = case_tables; *table; table++)
        for (const target *t = targets; t->name; t++) {
            problem p;
            problem_start(&p, (*table)->op);
            for (int backward = 0; backward <= p.info.has_backward; backward++) {
                ADD(each_field, backward);
                ADD(overlaps, backward);
                ADD(workspaces, backward);
                ADD(validate_only, backward);
            }
            ADD(struct_sizes, false);
            if (find_operand(&p, "seq_offsets"))
                ADD(offsets_and_slots, false);
            if (p.info.has_backward)
                ADD(what_backward_cannot_take, true);
            else
                ADD(a_pass_that_it_lacks, false);
        }
}
