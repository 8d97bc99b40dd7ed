#include "backend_opencl/common/partial_sums.h"

EMBEDDED common_partial_sums_cl[];

static lr_status launch_partial_sums(const job *j, const lr_tensor *to,
                                     const partial_sums_call *call) {
    void *const buffers[] = {to->data, j->workspace.data};
    const arguments a = {call, sizeof *call, buffers, COUNT_OF(buffers), 0};
    const int64_t groups = ceil_div(call->length, PLAIN_ITEMS) * call->groups * call->rows;
    if (!to->dtype)
        return LR_OK;
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &(recipe){.sources = common_partial_sums_cl}, "partial_sums",
                      &function));
    return opencl_launch(j->queue, function, &a, groups, PLAIN_ITEMS);
}

lr_status sum_parameter_parts(const job *j, const lr_tensor *to, int64_t parts, int64_t count,
                              int64_t pitch) {
    partial_sums_call call = {
        make_layout(to),        parts, count, pitch, to->shape[0], to->shape[0], 1,
        max64(to->shape[1], 1), -1,    -1};
    call.to.strides[1] = to->strides[0];
    call.to.strides[3] = to->strides[1];
    return launch_partial_sums(j, to, &call);
}

lr_status sum_matrix_parts(const job *j, const lr_tensor *to, int64_t rows, int64_t parts,
                           int64_t count) {
    const int64_t channels = to->shape[0];
    if (to->rank != 1)
        return sum_parameter_parts(j, to, parts, count, rows * channels);
    const int64_t last = parts + count * rows * channels;
    lr_tensor sums = workspace_tensor(j, last, LR_F32, 2, (int64_t[]){channels, rows});
    sums.strides[0] = 1;
    sums.strides[1] = channels;
    TRY(sum_parameter_parts(j, &sums, parts, count, rows * channels));
    return sum_parameter_parts(j, to, last, rows, channels);
}

lr_status sum_token_parts(const job *j, const sequences_layout *s, const lr_tensor *to,
                          int64_t parts, int64_t count, int64_t pitch) {
    const partial_sums_call call = {
        .to = make_layout(to),
        .parts = parts,
        .count = count,
        .pitch = pitch,
        .length = to->shape[0] * s->time,
        .time = s->time,
        .groups = to->shape[2],
        .rows = to->shape[3],
        .first = s->offsets.dtype ? s->bounds : -1,
        .end = s->bounds + s->count,
    };
    return launch_partial_sums(j, to, &call);
}

lr_status opencl_add_floats(const job *j, int64_t offset, int64_t count) {
    const lr_tensor sums = in_workspace(j, offset, view_dense(LR_MEMORY_OPENCL, LR_F32, 1, &count));
    return sum_parameter_parts(j, &sums, (int64_t)(sums.offset / sizeof(float)), 2, count);
}
