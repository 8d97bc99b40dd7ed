/* Host memory, for core and for the backends that compute in it. */
#ifndef CORE_HOST_H
#define CORE_HOST_H

#include "core/backend.h"

/* These are the entries that every backend on the host shares. */
lr_status host_count(int *devices);
void host_close(device *d); /* of a device from malloc */
lr_status host_allocate(device *d, int64_t bytes, void **data);
void host_release(device *d, void *data);
lr_status host_copy(device *d, void *queue, const lr_tensor *to, const lr_tensor *from);
lr_status host_cut_sequences(const job *j, const lr_tensor *intervals, bool drafts_first);
lr_status host_clear_outside(const job *j);
lr_status host_add_floats(const job *j, int64_t offset, int64_t count);

/* Returns entry `at` of an index tensor. */
int64_t host_index(const lr_tensor *view, int64_t at);

/* Zeroes a float view. */
void host_clear(const lr_tensor *view);

#endif
