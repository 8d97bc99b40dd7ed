#include "backend_opencl/common/copy.h"

#include "backend_opencl/common/calls.h"
#include "backend_opencl/runtime/launch.h"

EMBEDDED common_copy_cl[];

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
    const recipe r = {.sources = common_copy_cl};
    cl_kernel function;
    TRY(opencl_kernel((opencl_device *)d, &r, "copy", &function));
    void *const buffers[] = {to->data, from->data};
    const arguments a = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    return opencl_launch(queue, function, &a, ceil_div(call.elements, PLAIN_ITEMS), PLAIN_ITEMS);
}
