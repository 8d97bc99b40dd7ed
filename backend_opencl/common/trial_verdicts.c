/* Remembers the verdicts of trials, in the device and in the disk cache. */
#include "backend_opencl/common/trial.h"
#include "backend_opencl/runtime/cache.h"
#include "backend_opencl/runtime/matrix_units.h"

#include <stdio.h>

/* A trial that could not run may have lacked only memory, so the disk does not keep that. */
static bool find_verdict(const job *j, const trial *t, int variant) {
    opencl_device *d = device_of(j);
    char name[64] = "";
    append_text(name, sizeof name, "%s%s", j->op->name, j->backward ? " backward" : "");
    uint64_t key = hash_text((uint64_t)variant, name);
    for (const char *const *const *sources = t->sources; *sources; sources++) {
        const recipe r = tile_recipe(d, *sources);
        key = hash_text(key ^ opencl_program_key(d, &r), name);
    }

    bool agreed = false;
    lr_status status = LR_OK;
    if (!cache_read_verdict(key, &agreed)) {
        status = run_trial(j, t, &agreed);
        if (status == LR_OK)
            cache_write_verdict(key, agreed);
    }
    if (d->log)
        fprintf(stderr, "linrec: opencl: the trial of %s on matrix units %s%s\n", name,
                agreed            ? "passed"
                : status == LR_OK ? "gave other results"
                                  : "could not run: ",
                status == LR_OK ? "" : lr_last_error());
    if (!agreed)
        note_failed_trial(d, name, status == LR_OK);
    return agreed;
}

bool passes_trial(const job *j, const trial *t, int variant) {
    matrix_units *m = &device_of(j)->tiles;
    int8_t *verdict = &m->verdicts[j->op->id][j->backward][variant];
    if (!m->body || j->act != LR_BF16)
        return false;
    if (!*verdict)
        *verdict = find_verdict(j, t, variant) ? 1 : -1;
    return *verdict > 0;
}
