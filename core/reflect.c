#include "core/error.h"
#include "core/schema.h"

#include <string.h>

#define OP_ADDRESS(name) &name##_op,
static const lr_op *const ops[OP_COUNT] = {OPS(OP_ADDRESS)};

const lr_op *lr_op_at(int32_t index) {
    return index >= 0 && index < OP_COUNT ? ops[index] : NULL;
}

const lr_op *lr_op_find(const char *name) {
    for (int i = 0; name && i < OP_COUNT; i++)
        if (!strcmp(name, ops[i]->name))
            return ops[i];
    return NULL;
}

lr_status lr_op_describe(const lr_op *op, lr_op_info *info) {
    if (!op)
        return FAIL(LR_ERROR_INVALID, "the op is null");
    const lr_op_info ours = {
        .name = op->name,
        .args_size = op->args_size,
        .field_count = op->field_count,
        .has_backward = op->has_backward,
    };
    return struct_write("info", info, &ours, sizeof ours, SIZE_THROUGH(lr_op_info, has_backward));
}

lr_status lr_op_field(const lr_op *op, int32_t index, lr_field_info *info) {
    if (!op)
        return FAIL(LR_ERROR_INVALID, "the op is null");
    if (index < 0 || index >= op->field_count)
        return FAIL(LR_ERROR_INVALID, "%s: the field index is %d, but there are %d fields",
                    op->name, index, op->field_count);
    const field *f = &op->fields[index];
    lr_field_info ours = {
        .name = f->name,
        .offset = f->offset,
        .role = f->role,
        .type = f->type,
        .values = f->values,
        .purpose = f->purpose,
        .rank = field_rank(f),
        .choices = f->choices,
        .shared_by = f->shared_by ? size_name(f->shared_by) : NULL,
    };
    for (int axis = 0; axis < ours.rank; axis++)
        ours.axes[axis] = size_formula(f->axes[axis]);
    return struct_write("info", info, &ours, sizeof ours, SIZE_THROUGH(lr_field_info, choices));
}
