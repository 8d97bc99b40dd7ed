/* The fields from which gated_delta and gated_linear take their decay. */
#ifndef CORE_FAMILIES_DECAY_H
#define CORE_FAMILIES_DECAY_H

#include "core/error.h"
#include "core/schema.h"

/* These point into a descriptor. */
typedef struct {
    const void *args;
    const lr_tensor *log_decay;
    const lr_tensor *dt;
    const lr_tensor *A_log;
    const lr_tensor *dt_bias;
    float floor;
} decay_fields;

#define DECAY_OF(a)                                                                                \
    ((decay_fields){a, &(a)->log_decay, &(a)->dt, &(a)->A_log, &(a)->dt_bias, (a)->decay_floor})

static inline bool decays_by_key(const lr_op *op, const sizes *s, decay_fields d) {
    return has_every_axis(op, s, d.args, d.dt->dtype ? d.dt : d.log_decay);
}

/* For `relate`. */
static inline lr_status check_decay(const lr_op *op, const sizes *s, decay_fields d) {
    if (d.dt->dtype && d.log_decay->dtype)
        return FAIL(LR_ERROR_INVALID, "log_decay and dt are both set, but only one may be");
    if (!d.dt->dtype && (d.A_log->dtype || d.dt_bias->dtype || d.floor != 0))
        return FAIL(LR_ERROR_INVALID, "%s is set, but it needs dt, which is absent",
                    d.A_log->dtype     ? "A_log"
                    : d.dt_bias->dtype ? "dt_bias"
                                       : "decay_floor");
    if (has_every_axis(op, s, d.args, d.dt_bias) && !decays_by_key(op, s, d))
        return FAIL(LR_ERROR_INVALID, "dt_bias has a key axis, but dt has none");
    if (d.floor > 0)
        return FAIL(LR_ERROR_INVALID, "decay_floor is %g, but must be at most 0", d.floor);
    return LR_OK;
}

#endif
