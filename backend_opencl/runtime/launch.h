/* Passing tensors to kernels, and launching them. */
#ifndef BACKEND_OPENCL_RUNTIME_LAUNCH_H
#define BACKEND_OPENCL_RUNTIME_LAUNCH_H

#include "backend_opencl/runtime/program.h"

layout make_layout(const lr_tensor *tensor);

/* Returns whether a tensor is absent, or its last axis consists of aligned vec4s of this type. */
bool has_vec4s(const lr_tensor *view, int32_t dtype);

/* Returns where a region of the workspace starts, in floats. */
int64_t region_floats(const job *j, const plan *p, int region);

/* Returns a dense tensor that starts at that many floats into the workspace's buffer. */
lr_tensor workspace_tensor(const job *j, int64_t floats, int32_t dtype, int32_t rank,
                           const int64_t *shape);

/* A driver may reset a GPU whose launch runs for seconds. On a small integrated GPU, of 0.3
 * TFLOP/s, this many updates of a state's element take under one second. */
#define LAUNCH_UPDATES ((int64_t)1 << 35)

/* A kernel's parameters are one struct, then buffers, and then the index of the launch's first
 * work-group. */
typedef struct {
    const void *call;
    size_t call_bytes;
    void *const *buffers;
    int buffer_count;
    int64_t most_groups; /* in one launch, which bounds its work; 0 for no limit */
} arguments;

lr_status opencl_launch(void *queue, cl_kernel function, const arguments *a, int64_t groups,
                        int64_t group_items);

/* Refuses a kernel whose work-groups the device cannot hold. */
lr_status opencl_fits(const opencl_device *d, int64_t group_items, int64_t local_bytes);

#endif
