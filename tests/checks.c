#include "harness.h"

#include <stdlib.h>
#include <string.h>

void give_up_test(const char *file, int line) {
    print_error("ERROR: %s\n", complaint());
    _fail(file, line);
    abort();
}

bool refused(lr_status got, lr_status want, const char *text) {
    if (got != want)
        return COMPLAIN("the status is %d, not %d, for \"%s\" (%s)", got, want, text,
                        got ? lr_last_error() : "accepted");
    return strstr(lr_last_error(), text) || COMPLAIN("\"%s\" lacks \"%s\"", lr_last_error(), text);
}

void make_problem(const trial *t, const char *more_words, problem *p) {
    char words[1024] = "";
    append(words, sizeof words, "%s %s %s %s", t->table->op, lr_dtype_name(t->act),
           t->test_case->words, more_words);
    require(problem_from_words(p, words));
    p->slack = t->test_case->slack ? t->test_case->slack : 1;
}

/* Reads a whole buffer back, compares the view within it, blanks that, and finds only NaN left. */
static bool buffer_is_undisturbed(const placement *placed, const operand *x) {
    const bool is_input =
        has_role(x, LR_FIELD_IN) && !(placed->problem->in_place && has_role(x, LR_FIELD_STATE));
    const lr_tensor *buffer = &placed->buffers[x - placed->problem->operands];
    lr_context *host = reference_context();
    lr_tensor copy;
    require_ok(lr_tensor_alloc(host, buffer->dtype, 1, buffer->shape, &copy));
    require_ok(lr_tensor_copy(placed->context, &copy, buffer, NULL));
    lr_tensor view = *placed_view(placed, x);
    view.data = copy.data;
    view.memory = LR_MEMORY_HOST;

    const lr_tensor now = operand_view(x, allocate(operand_elements(x), sizeof(int64_t)));
    require_ok(lr_tensor_copy(host, &now, &view, NULL));
    const size_t bytes = (size_t)(operand_elements(x) * lr_dtype_size(now.dtype));
    bool intact = !is_input || !bytes || !memcmp(now.data, x->values, bytes) ||
                  COMPLAIN("the input %s was changed", x->info.name);
    free(now.data);

    int64_t ones = -1;
    lr_tensor blank = view;
    blank.data = &ones;
    blank.offset = 0;
    memset(blank.strides, 0, sizeof blank.strides);
    require_ok(lr_tensor_copy(host, &view, &blank, NULL));
    const int64_t buffer_bytes = buffer->shape[0] * lr_dtype_size(buffer->dtype);
    for (int64_t i = 0; i < buffer_bytes && intact; i++)
        intact = ((const unsigned char *)copy.data)[i] == 0xff ||
                 COMPLAIN("byte %ld of the buffer of %s, outside it, was written", (long)i,
                          x->info.name);
    lr_tensor_free(host, &copy);
    return intact;
}

bool is_undisturbed(const placement *placed) {
    EACH_OPERAND (x, placed->problem)
        if (placed->buffers[x - placed->problem->operands].dtype &&
            !buffer_is_undisturbed(placed, x))
            return false;
    return true;
}

void run_checked(lr_context *context, const problem *p, arrangement how, results *r) {
    placement placed;
    lr_query query = {.size = sizeof query};
    require(place(context, p, how, &placed));
    require_ok(lr_op_query(context, p->op, placed.args, &query));

    const int64_t end = how.margin + (int64_t)query.workspace_bytes;
    const int64_t bytes = end + how.margin;
    lr_tensor buffer;
    lr_tensor host;
    lr_call call = {.size = sizeof call};
    unsigned char *contents = memset(allocate(bytes, 1), 0xff, (size_t)bytes);
    require_ok(lr_tensor_wrap(contents, LR_MEMORY_HOST, LR_BYTE, 1, &bytes, &host));
    require_ok(lr_tensor_alloc(context, LR_BYTE, 1, &bytes, &buffer));
    require_ok(lr_tensor_copy(context, &buffer, &host, NULL));
    require_ok(lr_tensor_slice(&buffer, 0, how.margin, end, &call.workspace));

    require_ok(lr_op_forward(context, p->op, placed.args, &call));
    require(fetch_results(&placed, r) && is_undisturbed(&placed));
    require_ok(lr_tensor_copy(context, &host, &buffer, NULL));
    for (int64_t i = 0; i < how.margin; i++)
        require((contents[i] == 0xff && contents[end + i] == 0xff) ||
                COMPLAIN("a byte outside the workspace was written"));
    free(contents);
    lr_tensor_free(context, &buffer);
    unplace(&placed);
}

bool within_bounds(const problem *p, const results *got, const results *want) {
    const verdict v = judge(p, got, want);
    return v.error <= v.bound ||
           COMPLAIN("the error of %s is %g, but its bound is %g", v.name, v.error, v.bound);
}

bool same_bits(const problem *p, const results *a, const results *b) {
    EACH_OPERAND (x, p) {
        const ptrdiff_t i = x - p->operands;
        const int64_t count = is_output(x) ? operand_elements(x) : 0;
        if (count && memcmp(a->of[i], b->of[i], (size_t)count * sizeof(float)) != 0)
            return COMPLAIN("%s differs, by %g", x->info.name,
                            relative_error(a->of[i], b->of[i], count));
    }
    return true;
}
