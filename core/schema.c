/* Fields that may come without one of their axes. */
#include "core/schema.h"

field without_shared_axis(const field *f) {
    field brief = *f;
    for (int axis = 0, kept = 0; axis < LR_MAX_RANK; axis++) {
        brief.axes[axis] = NO_AXIS;
        if (f->axes[axis] != f->shared_by)
            brief.axes[kept++] = f->axes[axis];
    }
    return brief;
}

bool has_every_axis(const lr_op *op, const sizes *s, const void *args, const lr_tensor *tensor) {
    int index = 0;
    while ((const char *)args + op->fields[index].offset != (const char *)tensor)
        index++;
    return tensor->dtype && !(s->shared >> index & 1);
}
