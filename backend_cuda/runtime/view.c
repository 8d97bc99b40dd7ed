#include "backend_cuda/runtime/view.h"

#include "core/view.h"

view make_view(const lr_tensor *tensor) {
    view v = {.data = view_start(tensor), .rows = tensor->shape[0], .dtype = tensor->dtype};
    for (int axis = 0; axis < tensor->rank; axis++)
        v.strides[axis] = tensor->strides[axis];
    if (view_has_dense_rows(tensor))
        v.alignment = view_alignment(tensor, tensor->rank - 1);
    else if (tensor->rank > 1 && tensor->strides[tensor->rank - 2] == 1)
        v.alignment = view_alignment(tensor, tensor->rank - 2);
    return v;
}
