/* The host's side of kernels/segments.cl, strips.cl and sums.cl. */
#include "backend_opencl/runtime.h"

enum {
    MOST_UNSPLIT = 3, /* splitting reads the inputs twice, so it must multiply the groups by more */
    SHORTEST_SEGMENT = 64,
    LONGEST_SEGMENT = 1 << 14, /* which bounds the time of one work-group */
    UPDATE_COST = 16,          /* of an update with an exponential, in those by products */
};

static const opencl_device *device_of(const job *j) {
    return (const opencl_device *)j->device;
}

int run_tokens(const job *j) {
    return device_of(j)->is_gpu && !device_of(j)->sub_groups ? 16 : 8;
}

/* Intel's compute unit is one vector engine, and other vendors' a whole multiprocessor. */
segmentation split_time(const job *j, int64_t slices) {
    const int64_t groups = device_of(j)->compute_units * (device_of(j)->sub_groups ? 4 : 16);
    return job_segments(
        j, (split_rule){groups / slices, MOST_UNSPLIT, SHORTEST_SEGMENT, LONGEST_SEGMENT});
}

segments_layout make_segments(const job *j, const plan *p, segmentation split) {
    return (segments_layout){make_sequences(j, 0, p), split.length, split.whole, split.row_parts,
                             split.ids};
}

lr_status strip_kernel(const job *j, const char *source, const char *more, const char *name,
                       cl_kernel *function) {
    recipe r = {
        .sources = {opencl_sequences_cl, opencl_segments_cl, opencl_strips_cl, source, more}};
    append_text(r.options, sizeof r.options, "-DACT=%d -DRUN=%d", j->act, run_tokens(j));
    return opencl_kernel((opencl_device *)j->device, &r, name, function);
}

lr_status launch_segments(const job *j, const segments_layout *s, cl_kernel function, arguments a,
                          int64_t slices, int64_t states) {
    const int64_t tokens = max64(min64(s->whole, s->sequences.time), 1);
    a.most_groups = max64(LAUNCH_UPDATES / (UPDATE_COST * tokens * states * STRIP_ITEMS), 1);
    return opencl_launch(j->queue, function, &a, s->ids * slices, STRIP_ITEMS);
}

static lr_status run_sum(const job *j, const char *name, const arguments *a, int64_t groups) {
    const recipe r = {.sources = {opencl_sequences_cl, opencl_segments_cl, opencl_sums_cl}};
    cl_kernel function;
    TRY(opencl_kernel((opencl_device *)j->device, &r, name, &function));
    return opencl_launch(j->queue, function, a, groups, PLAIN_ITEMS);
}

lr_status run_chain(const job *j, const segments_layout *s, int64_t seams, int64_t width,
                    bool backward) {
    const chain_call call = {*s, seams, width, backward};
    const arguments a = {&call, sizeof call, &j->workspace.data, 1, 0};
    return run_sum(j, "chain", &a, ceil_div(s->sequences.count * width, PLAIN_ITEMS));
}

static lr_status run_fold(const job *j, const lr_tensor *to, const fold_call *call) {
    void *const buffers[] = {to->data, j->workspace.data};
    const arguments a = {call, sizeof *call, buffers, COUNT_OF(buffers), 0};
    const int64_t groups = ceil_div(call->length, PLAIN_ITEMS) * call->groups * call->rows;
    return to->dtype ? run_sum(j, "fold", &a, groups) : LR_OK;
}

lr_status fold_parameter_parts(const job *j, const lr_tensor *to, int64_t parts, int64_t count,
                               int64_t pitch) {
    fold_call call = {make_layout(to),        parts, count, pitch, to->shape[0], to->shape[0], 1,
                      max64(to->shape[1], 1), -1,    -1};
    call.to.strides[1] = to->strides[0];
    call.to.strides[3] = to->strides[1];
    return run_fold(j, to, &call);
}

lr_status fold_matrix_parts(const job *j, const lr_tensor *to, int64_t rows, int64_t parts,
                            int64_t count) {
    const int64_t channels = to->shape[0];
    if (to->rank != 1)
        return fold_parameter_parts(j, to, parts, count, rows * channels);
    const int64_t last = parts + count * rows * channels;
    lr_tensor sums = workspace_tensor(j, last, LR_F32, 2, (int64_t[]){channels, rows});
    sums.strides[0] = 1;
    sums.strides[1] = channels;
    TRY(fold_parameter_parts(j, &sums, parts, count, rows * channels));
    return fold_parameter_parts(j, to, last, rows, channels);
}

lr_status fold_token_parts(const job *j, const sequences_layout *s, const lr_tensor *to,
                           int64_t parts, int64_t count, int64_t pitch) {
    const fold_call call = {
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
    return run_fold(j, to, &call);
}
