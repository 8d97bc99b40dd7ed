#include "core/families/quantised.h"

#include <inttypes.h>

enum {
    /* A panel of this size stays in a GPU's last-level cache between its two kernels. */
    SMALLEST_PANEL_BYTES = 32 << 20,
    PANEL_MULTIPLE = 128, /* rows, which keeps out and the bias aligned */
};

lr_status relate_scale(const char *prefix, const lr_tensor *weight, const lr_tensor *scale,
                       int32_t *rows, int32_t *columns) {
    if (!scale->dtype && (*rows || *columns))
        return FAIL(LR_ERROR_INVALID,
                    "%sscale_%s is set, but it needs %sweight_scale, which is absent", prefix,
                    *rows ? "rows" : "columns", prefix);
    if (scale->dtype && !is_quantised(weight->dtype))
        return FAIL(
            LR_ERROR_INVALID,
            "%sweight_scale is set, but %sweight is %s, and only f8_e4m3 and i8 have scales",
            prefix, prefix, lr_dtype_name(weight->dtype));
    int32_t *const sides[] = {rows, columns};
    for (int axis = 0; axis < 2 && scale->dtype; axis++) {
        const int64_t extent = weight->shape[axis];
        const int64_t side = *sides[axis] ? min64(*sides[axis], extent) : extent;
        if (scale->shape[axis] != ceil_div(extent, side))
            return FAIL(LR_ERROR_INVALID,
                        "%sweight_scale.shape[%d] is %" PRId64 ", but must be %" PRId64
                        ", since %sweight.shape[%d] is %" PRId64 " and %sscale_%s is %d",
                        prefix, axis, scale->shape[axis], ceil_div(extent, side), prefix, axis,
                        extent, prefix, axis ? "columns" : "rows", *sides[axis]);
        *sides[axis] = (int32_t)side;
    }
    return LR_OK;
}

/* Each panel ends in a partial wave of the GEMM's blocks, so long prompts take larger ones: up to
 * the size of x and out together. */
lr_tensor widened_panel(const job *j, int32_t dtype) {
    const lr_linear_args *a = &j->args.linear;
    const int64_t bytes = max64(view_bytes(&a->x) + view_bytes(&a->out), SMALLEST_PANEL_BYTES);
    const int64_t pitch = round_up(j->size.of[INPUTS], 16);
    const int64_t rows = round_up(ceil_div(bytes, pitch * float_bytes(dtype)), PANEL_MULTIPLE);
    const int64_t shape[] = {min64(rows, j->size.of[OUTPUTS]), pitch};
    return view_dense(j->workspace.memory, dtype, 2, shape);
}

lr_linear_args panel_product(const job *j, const lr_tensor *panel, int64_t first) {
    const lr_linear_args *a = &j->args.linear;
    const int64_t rows = min64(panel->shape[0], j->size.of[OUTPUTS] - first);
    lr_linear_args part = {
        .size = sizeof part,
        .x = a->x,
        .weight = *panel,
        .bias = view_slab(&a->bias, first, rows),
        .out = view_slab(&a->out, first, rows),
    };
    part.weight.shape[0] = rows;
    part.weight.shape[1] = j->size.of[INPUTS];
    return part;
}
