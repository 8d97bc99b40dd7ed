/* linrec run: one case file in, its results out. */
#include "case_file.h"
#include "commands.h"
#include "placement.h"
#include "safetensors.h"

#include <getopt.h>
#include <stdio.h>

static bool write_results(const char *path, const problem *p, const results *r) {
    named_tensor tensors[MAX_OPERANDS];
    int count = 0;
    EACH_OPERAND (x, p)
        if (is_output(x))
            tensors[count++] = (named_tensor){x->name, operand_view(x, r->of[x - p->operands])};
    return tensor_file_write(path, p->info.name, tensors, count);
}

static bool report_errors(const case_file *c, const results *got) {
    char failed[256] = "";
    EACH_OPERAND (x, &c->problem) {
        if (!is_output(x))
            continue;
        const double error = case_file_error(c, got, x);
        const double bound = error_bound(&c->problem, x);
        if (c->expected.of[x - c->problem.operands])
            printf("%-16s error %.2e, bound %.2e: %s\n", x->name, error, bound,
                   error <= bound ? "ok" : "FAILED");
        else
            printf("%-16s no answer: %s\n", x->name, error <= bound ? "finite" : "NOT FINITE");
        if (error > bound)
            append(failed, sizeof failed, "%s%s", *failed ? ", " : "", x->name);
    }
    return !*failed || COMPLAIN("the error is past its bound in %s", failed);
}

static bool run_file(lr_context *context, const char *path, const char *output, int32_t act) {
    case_file c;
    results got = {0};
    bool done = case_file_read(path, act, &c);
    if (done && c.has_answers && !c.holds)
        done =
            COMPLAIN("%s: its answers hold for %s, not for %s", path, c.dtypes, lr_dtype_name(act));
    done = done && solve(context, &c.problem, &got) && write_results(output, &c.problem, &got);
    done = done && (!c.has_answers || report_errors(&c, &got));
    results_free(&got);
    case_file_free(&c);
    return done;
}

static bool check_arguments(int count, char **paths, const char *output) {
    if (count == 0)
        return COMPLAIN("run needs a case file");
    if (count > 1)
        return COMPLAIN("run takes one case file, but also got \"%s\"", paths[1]);
    if (!output || !*output)
        return COMPLAIN("run needs -o OUT, the file for its results");
    return !is_same_file(paths[0], output) ||
           COMPLAIN("-o %s would overwrite the case file", output);
}

int command_run(int argc, char **argv) {
    static const struct option flags[] = {{"output", required_argument, NULL, 'o'},
                                          {"dtype", required_argument, NULL, 'd'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    const char *output = NULL;
    const char *dtype = "f32";
    for (int flag; (flag = getopt_long(argc, argv, ":o:h", flags, NULL)) != -1;) {
        if (flag == 'o')
            output = optarg;
        else if (flag == 'd')
            dtype = optarg;
        else
            return other_flag(flag, argv);
    }
    const int32_t act = parse_float_type(dtype);
    if (!(act || COMPLAIN("--dtype is \"%s\", but must be f32, f16 or bf16", dtype)) ||
        !check_arguments(argc - optind, argv + optind, output))
        return give_up(EXIT_USAGE);

    lr_context *context;
    const bool done =
        ok(lr_context_create(NULL, &context)) && run_file(context, argv[optind], output, act);
    lr_context_destroy(context);
    return done ? 0 : give_up(EXIT_FAILED);
}
