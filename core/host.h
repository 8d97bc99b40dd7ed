/* Host memory, for core and for the backends that compute on it. */
#ifndef CORE_HOST_H
#define CORE_HOST_H

#include "core/backend.h"

/* The entries of the backend table that are the same for any backend on the host. */
lr_status host_count(int *devices);
void host_close(device *d); /* of a device from malloc */
lr_status host_allocate(device *d, int64_t bytes, void **data);
void host_release(device *d, void *data);
lr_status host_copy(device *d, void *queue, const lr_tensor *to, const lr_tensor *from);

/* Entry `at` of an index tensor. */
int64_t host_index(const lr_tensor *view, int64_t at);

/* Zeroes a float view. */
void host_clear(const lr_tensor *view);

#endif
