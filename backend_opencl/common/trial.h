/* The last step of the gate in runtime/matrix_units.h: a pass on matrix units must agree with the
 * same pass in FMAs, within the accuracy bounds, on one small problem. */
#ifndef BACKEND_OPENCL_COMMON_TRIAL_H
#define BACKEND_OPENCL_COMMON_TRIAL_H

#include "backend_opencl/runtime/device.h"

typedef struct {
    const char *const *sources[4]; /* of its programs on matrix units, which key the verdict */
    /* Sets the sizes and options of the small job, which must need the same programs as the real
     * one. The job then gets every float tensor that `gives` accepts, and each gradient if it goes
     * backwards. */
    void (*shrink)(const job *real, job *small);
    bool (*gives)(const job *real, const char *name); /* NULL accepts all */
    lr_status (*plan)(const job *, bool on_tiles, plan *);
    lr_status (*run)(const job *, const plan *);
} trial;

/* Runs the trial of a job's pass, and sets `agreed`. It fails if a program cannot be built or run.
 */
lr_status run_trial(const job *real, const trial *t, bool *agreed);

/* Returns whether a job may use matrix units. `variant`, from 0 to 11, tells the pass's sets of
 * programs apart. The first call for each runs the trial, unless the disk cache has its verdict. */
bool passes_trial(const job *j, const trial *t, int variant);

#endif
