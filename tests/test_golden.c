/* The case files, on every target and in every type that they hold for. */
#include "case_file.h"
#include "harness.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>

static void gives_its_answers(void **state) {
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    int types = 0;
    for (int32_t act = LR_F32; act <= LR_BF16; act++) {
        case_file c;
        results got = {0};
        require(case_file_read(t->path, act, &c));
        assert_true(c.has_answers);
        require(!c.holds || solve(context, &c.problem, &got));
        EACH_OPERAND (x, &c.problem) {
            const double error = c.holds && is_output(x) ? case_file_error(&c, &got, x) : 0;
            require(error <= error_bound(&c.problem, x) ||
                    COMPLAIN("in %s the error of %s is %g", lr_dtype_name(act), x->name, error));
        }
        types += c.holds;
        results_free(&got);
        case_file_free(&c);
    }
    assert_true(types > 0);
}

static void is_missing(void **state) {
    fail_msg("no case file matches %s", ((const trial *)*state)->path);
}

/* A file is named for its op, and waits until the library has that. */
static void add_folder(const char *root, const char *folder, const char *op, bool needed) {
    trial t = {0};
    glob_t found = {0};
    append(t.path, sizeof t.path, "%s/golden/%s/%s-*.safetensors", root, folder, op);
    if (glob(t.path, 0, NULL, &found) && needed && largest_tier(NULL) >= FULL)
        add_test(is_missing, t, "%s/golden/%s", op, folder);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        t.path[0] = 0;
        append(t.path, sizeof t.path, "%s", found.gl_pathv[i]);
        const char *name = strrchr(t.path, '/') + strlen(op) + 2;
        for (t.target = targets; t.target->name; t.target++)
            if (largest_tier(t.target) >= FULL)
                add_test(gives_its_answers, t, "%s/golden/%s/%.*s", op, folder,
                         (int)strcspn(name, "."), name);
    }
    globfree(&found);
}

void add_golden_tests(void) {
    const char *data = getenv("LINREC_TEST_DATA");
    for (const case_table *const *table = case_tables; *table; table++) {
        add_folder("tests", "small", (*table)->op, true);
        add_folder("tests", "hard", (*table)->op, false);
        if (data && *data)
            add_folder(data, "model", (*table)->op, false);
    }
}
