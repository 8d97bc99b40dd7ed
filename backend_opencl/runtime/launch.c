#include "backend_opencl/runtime/launch.h"

#include <inttypes.h>

/* Some devices number a launch's work-items in 32 bits. */
enum { MAX_LAUNCH_ITEMS = 1 << 30 };

layout make_layout(const lr_tensor *tensor) {
    layout l = {.dtype = tensor->dtype, .rows = tensor->shape[0]};
    if (tensor->dtype)
        l.offset = (int64_t)tensor->offset / lr_dtype_size(tensor->dtype);
    for (int axis = 0; axis < COUNT_OF(l.strides); axis++)
        l.strides[axis] = tensor->strides[axis];
    const int last = tensor->rank - 1;
    l.has_pieces = tensor->dtype && last >= 0 && view_has_dense_rows(tensor) &&
                   tensor->shape[last] * lr_dtype_size(tensor->dtype) % 16 == 0 &&
                   view_alignment(tensor, last) == 16;
    return l;
}

bool has_vec4s(const lr_tensor *view, int32_t dtype) {
    const int last = view->rank - 1;
    return !view->dtype ||
           (view->dtype == dtype && view->shape[last] % 4 == 0 && view_has_dense_rows(view) &&
            view_alignment(view, last) >= 4 * float_bytes(dtype));
}

int64_t region_floats(const job *j, const plan *p, int region) {
    return ((int64_t)j->workspace.offset + p->region[region]) / (int64_t)sizeof(float);
}

lr_tensor workspace_tensor(const job *j, int64_t floats, int32_t dtype, int32_t rank,
                           const int64_t *shape) {
    lr_tensor tensor = view_dense(LR_MEMORY_OPENCL, dtype, rank, shape);
    tensor.data = j->workspace.data;
    tensor.offset = (uint64_t)floats * sizeof(float);
    return tensor;
}

lr_status opencl_launch(void *queue, cl_kernel function, const arguments *a, int64_t groups,
                        int64_t group_items) {
    cl_int error = cl.SetKernelArg(function, 0, a->call_bytes, a->call);
    for (int i = 0; i < a->buffer_count && error == CL_SUCCESS; i++)
        error = cl.SetKernelArg(function, 1 + i, sizeof(cl_mem), &a->buffers[i]);
    const int64_t most =
        min64(MAX_LAUNCH_ITEMS / group_items, a->most_groups ? a->most_groups : INT64_MAX);
    for (int64_t first = 0; first < groups && error == CL_SUCCESS; first += most) {
        const size_t local = (size_t)group_items;
        const size_t global = local * (size_t)min64(most, groups - first);
        error = cl.SetKernelArg(function, 1 + a->buffer_count, sizeof first, &first);
        if (error == CL_SUCCESS)
            error =
                cl.EnqueueNDRangeKernel(queue, function, 1, NULL, &global, &local, 0, NULL, NULL);
    }
    return opencl_checked(error, "launch a kernel");
}

lr_status opencl_fits(const opencl_device *d, int64_t group_items, int64_t local_bytes) {
    if (group_items <= d->max_group_items && local_bytes <= d->local_bytes)
        return LR_OK;
    return FAIL(LR_ERROR_UNSUPPORTED,
                "these sizes need work-groups of %" PRId64 " items and %" PRId64
                " bytes of local memory, but the device's limits are %" PRId64 " and %" PRId64,
                group_items, local_bytes, d->max_group_items, d->local_bytes);
}
