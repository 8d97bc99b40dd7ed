#include "harness.h"
#include "presets.h"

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
    require(problem_from_words(p, words, true));
    p->slack = t->test_case->slack > 0 ? t->test_case->slack : 1;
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
    require(copy_values(host, &now, &view));
    const size_t bytes = (size_t)(operand_elements(x) * lr_dtype_size(now.dtype));
    bool intact = !is_input || !bytes || !memcmp(now.data, x->values, bytes) ||
                  COMPLAIN("the input %s was changed", x->name);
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
                 COMPLAIN("byte %lld of the buffer of %s, outside it, was written", (long long)i,
                          x->name);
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

/* Bytes of NaN between two margins. */
typedef struct {
    lr_tensor whole;
    lr_tensor host;
    int64_t margin;
} scratch;

static scratch make_scratch(lr_context *context, int64_t bytes, int64_t margin, lr_tensor *inside) {
    scratch s = {.margin = margin};
    const int64_t total = bytes + 2 * margin;
    void *contents = memset(allocate(total, 1), 0xff, (size_t)total);
    require_ok(lr_tensor_wrap(contents, LR_MEMORY_HOST, LR_BYTE, 1, &total, &s.host));
    require_ok(lr_tensor_alloc(context, LR_BYTE, 1, &total, &s.whole));
    require_ok(lr_tensor_copy(context, &s.whole, &s.host, NULL));
    require_ok(lr_tensor_slice(&s.whole, 0, margin, margin + bytes, inside));
    return s;
}

static void check_and_free(lr_context *context, scratch *s, const char *name) {
    const unsigned char *contents = s->host.data;
    require_ok(lr_tensor_copy(context, &s->host, &s->whole, NULL));
    for (int64_t i = 0; i < s->margin; i++)
        require((contents[i] == 0xff && contents[s->host.shape[0] - 1 - i] == 0xff) ||
                COMPLAIN("a byte outside %s was written", name));
    free(s->host.data);
    lr_tensor_free(context, &s->whole);
}

void run_checked(lr_context *context, const problem *p, arrangement how, results *r) {
    placement placed;
    needs n;
    lr_call call = {.size = sizeof call};
    require(place(context, p, how, &placed) && query_needs(&placed, &n));
    scratch workspace =
        make_scratch(context, n.lesser_workspace_bytes, how.margin, &call.workspace);
    scratch saved = make_scratch(context, n.saved_bytes, 16 * how.margin, &call.saved);
    if (!p->trains)
        call.saved.dtype = 0;

    if (first_bad_index(p))
        run_with_bad_indices(&placed, &call);
    else
        require_ok(run_passes(&placed, &call));
    require(fetch_results(&placed, r) && is_undisturbed(&placed));
    check_and_free(context, &workspace, "the workspace");
    check_and_free(context, &saved, "saved");
    unplace(&placed);
}

void check_against_reference(lr_context *context, const problem *p) {
    results got;
    results want;
    if (first_bad_index(p) && is_on_host(context)) {
        require_index_refusal(context, p);
        return;
    }
    /* Without margins, the memory checkers that run the tiny tier see every stray read. */
    run_checked(context, p, (arrangement){.margin = largest_tier(NULL) == TINY ? 0 : 64}, &got);
    solve_with_bounded_indices(p, &want);
    require(within_bounds(p, &got, &want));
    results_free(&got);
    results_free(&want);
}

bool is_pool(const operand *x) {
    return x->dtype && x->info.rank && !strcmp(x->info.axes[0], "slots");
}

int64_t unit_elements(const operand *x) {
    return operand_elements(x) / (has_time(x) ? x->shape[0] * x->shape[1] : x->shape[0]);
}

bool is_index(const operand *x) {
    return x->dtype && x->info.type == LR_TYPE_INDEX;
}

bool is_keyed(const problem *p) {
    EACH_OPERAND (x, p) {
        const bool has_key_axis = x->info.shared_by && !strcmp(x->info.shared_by, "key_dim") &&
                                  !strcmp(x->info.axes[x->info.rank - 1], "key_dim");
        if (x->dtype && has_key_axis)
            return true;
    }
    return p->op == lr_op_find("gated_linear") &&
           (find_operand(p, "a")->dtype || find_operand(p, "bonus")->dtype);
}

bool is_on_host(const lr_context *context) {
    lr_context_info info = {.size = sizeof info};
    require_ok(lr_context_describe(context, &info));
    return info.memory == LR_MEMORY_HOST;
}

bool has_sequences(const case_table *table) {
    problem p;
    return problem_start(&p, table->op) && find_operand(&p, "seq_offsets");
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
            return COMPLAIN("%s differs, by %g", x->name,
                            relative_error(a->of[i], b->of[i], count));
    }
    return true;
}

static int64_t tensor_bytes(const problem *p) {
    int64_t bytes = 0;
    EACH_OPERAND (x, p)
        bytes += x->dtype ? operand_elements(x) * lr_dtype_size(x->dtype) : 0;
    return bytes;
}

void check_benchmark_memory(lr_context *context) {
    for (const bench_case *c = bench_cases; c->name; c++)
        for (int train = 0; train < 2 && strncmp(c->words, "mamba2", 6) != 0; train++) {
            problem p;
            placement placed;
            needs n;
            require(outline_from_words(&p, c->words, train) &&
                    place_outline(context, &p, &placed) && query_needs(&placed, &n));
            const int64_t bytes = n.lesser_workspace_bytes + n.saved_bytes;
            /* The keyed form stores each chunk's operands, with room for two terms. */
            const int times = 1 + p.trains + is_keyed(&p);
            require(bytes <= times * tensor_bytes(&p) ||
                    COMPLAIN("%s needs %lld bytes", c->name, (long long)bytes));
            unplace(&placed);
            problem_free(&p);
        }
}
