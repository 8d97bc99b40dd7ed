/* A driver's threads and locks do not survive a fork, so a child that used a driver started by its
 * parent would wait for ever. Such a backend is refused in the child, and its resources are left
 * alone. */
#include "core/devices.h"

#include <stdatomic.h>

/* Each has a bit for each kind of device memory. */
static atomic_uint started;
static unsigned inherited;

static void inherit(void) {
    inherited = started;
}

__attribute__((constructor)) static void watch_for_forks(void) {
    after_fork(inherit);
}

bool is_inherited(const backend *b) {
    return inherited >> b->memory & 1;
}

lr_status refuse_inherited(const backend *b) {
    if (!is_inherited(b))
        return LR_OK;
    return FAIL(LR_ERROR_UNAVAILABLE,
                "%s was started before a fork, and only the parent can use it; fork first, or exec",
                b->name);
}

lr_status start_backend(const backend *b, int *devices) {
    TRY(refuse_inherited(b));
    TRY(b->count(devices));
    if (b->memory != LR_MEMORY_HOST)
        started |= 1U << b->memory;
    return LR_OK;
}
