/* The host's side of kernels/sequences.cl: offsets, and the windows that bound a launch's work. */
#include "backend_opencl/runtime.h"

enum { MIN_WINDOW_TOKENS = 64, MAX_WINDOW_TOKENS = 1 << 16 }; /* the second is for tiny states */

enum { MAX_CLEARING_GROUPS = 128, CLEARED_BY_A_GROUP = 16384 };

static int64_t window_tokens(int64_t state_floats) {
    return max64(min64(LAUNCH_UPDATES / max64(state_floats, 1), MAX_WINDOW_TOKENS),
                 MIN_WINDOW_TOKENS);
}

void plan_sequences(const job *j, int64_t state_floats, plan *p) {
    const bool carries = j->size.of[BATCH] * j->size.of[TIME] > window_tokens(state_floats);
    p->region[BOUNDS] = plan_reserve(p, j->sequences.offsets->shape[0], sizeof(int64_t));
    p->region[CARRY] = plan_reserve(p, carries ? 2 * state_floats : 0, sizeof(float));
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

sequences_layout make_sequences(const job *j, int64_t state_floats, const plan *p) {
    return (sequences_layout){
        .count = j->size.of[SEQUENCES],
        .time = j->size.of[TIME],
        .offsets = make_layout(j->sequences.offsets),
        .slots_in = make_layout(j->sequences.slots_in),
        .slots_out = make_layout(j->sequences.slots_out),
        .bounds = region_floats(j, p, BOUNDS) / 2,
        .carry = region_floats(j, p, CARRY),
        .state_floats = state_floats,
        .window_tokens = window_tokens(state_floats),
    };
}

static lr_status schedule_one(const job *j, const sequences_layout *s, const lr_tensor *out) {
    const recipe r = {.sources = {opencl_schedule_cl}};
    cl_kernel function;
    TRY(opencl_kernel((opencl_device *)j->device, &r, "schedule", &function));
    const int64_t clearing =
        min64(ceil_div(lr_tensor_elements(out), CLEARED_BY_A_GROUP), MAX_CLEARING_GROUPS);
    const schedule_call call = {*s, make_layout(out), out->shape[2], max64(out->shape[3], 1)};
    void *const buffers[] = {j->sequences.offsets->data, out->data,
                             ((const opencl_device *)j->device)->faults, j->workspace.data};
    const arguments a = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    return opencl_launch(j->queue, function, &a, max64(clearing, 1), PLAIN_ITEMS);
}

lr_status run_schedule(const job *j, const sequences_layout *s) {
    static const lr_tensor none;
    const lr_tensor *outputs[MAX_TOKEN_OUTPUTS] = {&none};
    const int64_t count = max64(job_token_outputs(j, outputs), 1);
    for (int i = 0; i < count && j->sequences.offsets->dtype; i++)
        TRY(schedule_one(j, s, outputs[i]));
    return LR_OK;
}

int64_t count_windows(const job *j, const sequences_layout *s) {
    return max64(ceil_div(j->size.of[BATCH] * s->time, s->window_tokens), 1);
}

int64_t enter_window(const job *j, sequences_layout *s, int64_t window) {
    s->windows = count_windows(j, s);
    s->window = window;
    s->first = 0;
    if (s->offsets.dtype || !s->time)
        return s->count;
    s->first = window * s->window_tokens / s->time; /* the host knows which rows it meets */
    return min64(s->count, ceil_div((window + 1) * s->window_tokens, s->time)) - s->first;
}

lr_status leave_window(const job *j, const sequences_layout *s) {
    return s->windows > 1 ? opencl_checked(cl.Flush(j->queue), "submit a launch") : LR_OK;
}

lr_status walk_windows(const job *j, sequences_layout *s, cl_kernel function, const arguments *a,
                       int64_t groups_each, int64_t group_items, bool backwards) {
    const int64_t windows = count_windows(j, s);
    for (int64_t done = 0; done < windows; done++) {
        const int64_t sequences = enter_window(j, s, backwards ? windows - 1 - done : done);
        TRY(opencl_launch(j->queue, function, a, sequences * groups_each, group_items));
        TRY(leave_window(j, s));
    }
    return LR_OK;
}
