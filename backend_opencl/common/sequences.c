#include "backend_opencl/common/sequences.h"

EMBEDDED common_schedule_cl[];

/* The maximum applies to tiny states. */
enum { MIN_WINDOW_TOKENS = 64, MAX_WINDOW_TOKENS = 1 << 16 };

enum { MAX_CLEARING_GROUPS = 128, CLEARED_BY_A_GROUP = 16384 };

static int64_t window_tokens(int64_t state_floats) {
    return max64(min64(LAUNCH_UPDATES / max64(state_floats, 1), MAX_WINDOW_TOKENS),
                 MIN_WINDOW_TOKENS);
}

void plan_sequences(const job *j, int64_t state_floats, plan *p) {
    const bool crosses_windows = j->size.of[BATCH] * j->size.of[TIME] > window_tokens(state_floats);
    p->region[BOUNDS] = plan_reserve(p, job_bounds(j), sizeof(int64_t));
    p->region[WINDOW_STATES] =
        plan_reserve(p, crosses_windows ? 2 * state_floats : 0, sizeof(float));
}

sequences_layout make_sequences(const job *j, int64_t state_floats, const plan *p) {
    const int64_t bounds = region_floats(j, p, BOUNDS) / 2;
    return (sequences_layout){
        .count = j->size.of[SEQUENCES],
        .time = j->size.of[TIME],
        .offsets = make_layout(j->sequences.offsets),
        .slots_in = make_layout(j->sequences.slots_in),
        .slots_out = make_layout(j->sequences.slots_out),
        .bounds = bounds,
        .ends = bounds + (j->round.ends.dtype ? j->sequences.offsets->shape[0] : 1),
        .window_states = region_floats(j, p, WINDOW_STATES),
        .state_floats = state_floats,
        .window_tokens = window_tokens(state_floats),
    };
}

segments_layout make_segments(const job *j, const plan *p, segmentation split) {
    return (segments_layout){make_sequences(j, 0, p), split.length, split.whole, split.row_parts,
                             split.ids};
}

static lr_status schedule_one(const job *j, const sequences_layout *s, const lr_tensor *out) {
    const recipe r = {.sources = common_schedule_cl};
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &r, "schedule", &function));
    const int64_t clearing =
        min64(ceil_div(lr_tensor_elements(out), CLEARED_BY_A_GROUP), MAX_CLEARING_GROUPS);
    const schedule_call call = {*s, make_layout(&j->round.ends), make_layout(out), out->shape[2],
                                max64(out->shape[3], 1)};
    void *const buffers[] = {j->sequences.offsets->data, out->data, device_of(j)->faults,
                             j->workspace.data};
    const arguments a = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    return opencl_launch(j->queue, function, &a, max64(clearing, 1), PLAIN_ITEMS);
}

lr_status run_schedule(const job *j, const sequences_layout *s) {
    static const lr_tensor none;
    const lr_tensor *outputs[MAX_FIELDS] = {&none};
    const int64_t count = max64(job_token_outputs(j, outputs), 1);
    for (int i = 0; i < count && j->sequences.offsets->dtype; i++)
        TRY(schedule_one(j, s, outputs[i]));
    return LR_OK;
}

lr_status opencl_clear_outside(const job *j) {
    const sequences_layout s = make_sequences(j, 0, &(plan){0});
    return run_schedule(j, &s);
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
    /* The host knows which rows the window covers. */
    s->first = window * s->window_tokens / s->time;
    return min64(s->count, ceil_div((window + 1) * s->window_tokens, s->time)) - s->first;
}

lr_status leave_window(const job *j, const sequences_layout *s) {
    return s->windows > 1 ? opencl_checked(cl.Flush(j->queue), "submit a launch") : LR_OK;
}

lr_status launch_windows(const job *j, sequences_layout *s, cl_kernel function, const arguments *a,
                         int64_t groups_each, int64_t group_items, bool backwards) {
    const int64_t windows = count_windows(j, s);
    for (int64_t done = 0; done < windows; done++) {
        const int64_t sequences = enter_window(j, s, backwards ? windows - 1 - done : done);
        TRY(opencl_launch(j->queue, function, a, sequences * groups_each, group_items));
        TRY(leave_window(j, s));
    }
    return LR_OK;
}
