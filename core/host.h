/* Host memory, for core and for the backends that compute on it. */
#ifndef CORE_HOST_H
#define CORE_HOST_H

#include "core/backend.h"

/* The host's `allocate`, `release` and `copy` of the backend table. They ignore the device. */
lr_status host_allocate(device *d, int64_t bytes, void **data);
void host_release(device *d, void *data);
lr_status host_copy(device *d, void *queue, const lr_tensor *to, const lr_tensor *from);

/* Zeroes a float view. */
void host_clear(const lr_tensor *view);

#endif
