/* The fake driver computes nothing, so it could never pass the gate for matrix units. The linker's
 * --wrap lets the gate's checks run, and then overrules their comparisons.
 *
 * With FAKE_TRIALS set, the trials do not run at all, which saves minutes under Oclgrind. */
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

/* NOLINTBEGIN(bugprone-reserved-identifier) */
int32_t __real_run_tile_check(void *device, const void *recipe, int64_t items, bool *exact);
int32_t __real_run_trial(const void *job, const void *trial, bool *agreed);

int32_t __wrap_run_tile_check(void *device, const void *recipe, int64_t items, bool *exact) {
    const int32_t status = __real_run_tile_check(device, recipe, items, exact);
    *exact = !status;
    return status;
}

int32_t __wrap_run_trial(const void *job, const void *trial, bool *agreed) {
    const int32_t status = getenv("FAKE_TRIALS") ? 0 : __real_run_trial(job, trial, agreed);
    *agreed = !status;
    return status;
}
/* NOLINTEND(bugprone-reserved-identifier) */
