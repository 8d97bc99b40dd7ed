/* Any bytes as a case file: they are refused with a cause, or else read and run. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier): for memfd_create */
#include "tools/cli/case_file.h"
#include "tools/cli/placement.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Empty inputs may truly ask for a large state. */
static bool is_small(const problem *p) {
    EACH_OPERAND (x, p)
        for (int axis = 0; x->dtype && axis < x->info.rank; axis++)
            if (x->shape[axis] > 1 << 12 || operand_elements(x) > 1 << 16)
                return false;
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    char path[32] = "";
    const int file = memfd_create("case", 0);
    append(path, sizeof path, "/proc/self/fd/%d", file);
    if (write(file, bytes, size) != (ssize_t)size)
        abort();

    case_file c;
    results got = {0};
    set_complaint("%s", "");
    const bool done = case_file_read(path, LR_F32 + (int32_t)(size % 3), &c) &&
                      (!is_small(&c.problem) || solve(reference_context(), &c.problem, &got));
    if (!done && !*complaint())
        abort();
    EACH_OPERAND (x, &c.problem)
        if (done && got.of[x - c.problem.operands])
            case_file_error(&c, &got, x);
    results_free(&got);
    case_file_free(&c);
    close(file);
    return 0;
}
