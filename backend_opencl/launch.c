/* Passing tensors to kernels and launching them, and the strided copy. */
#include "backend_opencl/runtime.h"

#include <inttypes.h>

/* Some devices number a launch's work-items in 32 bits. */
enum { MAX_LAUNCH_ITEMS = 1 << 30 };

layout make_layout(const lr_tensor *tensor) {
    layout l = {.dtype = tensor->dtype, .rows = tensor->shape[0]};
    if (tensor->dtype)
        l.offset = (int64_t)tensor->offset / lr_dtype_size(tensor->dtype);
    for (int axis = 0; axis < COUNT_OF(l.strides); axis++)
        l.strides[axis] = tensor->strides[axis];
    return l;
}

bool has_quads(const lr_tensor *view, int32_t dtype) {
    const int last = view->rank - 1;
    return !view->dtype ||
           (view->dtype == dtype && view->shape[last] % 4 == 0 && view_has_dense_rows(view) &&
            view_alignment(view, last) >= 4 * float_size(dtype));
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

lr_status opencl_copy(device *d, void *queue, const lr_tensor *to, const lr_tensor *from) {
    copy_call call = {
        .elements = lr_tensor_elements(to),
        .rank = to->rank,
        .to = make_layout(to),
        .from = make_layout(from),
    };
    for (int axis = 0; axis < to->rank; axis++) {
        call.shape[axis] = to->shape[axis];
        call.to_strides[axis] = to->strides[axis];
        call.from_strides[axis] = from->strides[axis];
    }
    const recipe r = {.sources = {opencl_copy_cl}};
    cl_kernel function;
    TRY(opencl_kernel((opencl_device *)d, &r, "copy", &function));
    void *const buffers[] = {to->data, from->data};
    const arguments a = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    return opencl_launch(queue, function, &a, ceil_div(call.elements, PLAIN_ITEMS), PLAIN_ITEMS);
}
