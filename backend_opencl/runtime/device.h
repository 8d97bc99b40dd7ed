/* An open OpenCL device, and the entries of core's `backend` that manage devices, queues and
 * buffers. */
#ifndef BACKEND_OPENCL_RUNTIME_DEVICE_H
#define BACKEND_OPENCL_RUNTIME_DEVICE_H

#include "backend_opencl/runtime/layout.h"
#include "backend_opencl/runtime/loader.h"
#include "core/backend.h"

/* What the programs on matrix units are built with, and how far the device is trusted with them. */
typedef struct {
    int body; /* of primitives/tile.cl, or 0 if matrix units are not used */
    int lanes;
    bool emulated;
    /* For each op, pass and variant: 1 if it has passed its trial, -1 if not, and 0 until then. */
    int8_t verdicts[OP_COUNT][2][12];
} matrix_units;

typedef struct {
    device base;
    cl_device_id id;
    cl_context context;
    int64_t max_buffer_bytes;
    int64_t local_bytes;
    int64_t max_group_items;
    int64_t compute_units;
    /* 0 without Intel's sub-groups of 16. With them, the narrowest that the device has: 8 or 16. */
    int sub_groups;
    bool is_gpu;
    matrix_units tiles;
    bool log;
    uint64_t identity; /* a hash of the device and its driver, for the program cache */
    struct built_kernel *kernels;
    cl_mem faults; /* see faults.c */
    struct fault_words *fault_words;
    uint64_t calls;
} opencl_device;

static inline opencl_device *device_of(const job *j) {
    return (opencl_device *)j->device;
}

lr_status opencl_count(int *devices);
void opencl_summarize(int index, device_summary *summary);
lr_status opencl_open(int index, const lr_context_options *options, device **opened);
void opencl_close(device *base);
lr_status opencl_allocate(device *base, int64_t bytes, void **data);
void opencl_release(device *d, void *data);
lr_status opencl_transfer(device *d, void *queue, const lr_tensor *to, const lr_tensor *from);
lr_status opencl_upload(device *d, void *queue, const lr_tensor *to, const lr_tensor *from);
lr_status opencl_synchronize(device *d, void *queue);
lr_status opencl_accept_queue(device *base, void *queue);
lr_status opencl_accept_view(device *base, const char *name, const lr_tensor *view);

/* These two are in faults.c. */
lr_status open_faults(opencl_device *d);
lr_status opencl_take_fault(device *base, void *queue, bool waited, uint64_t *fault);

#endif
