#include "backend_opencl/scan/scan.h"

EMBEDDED scan_carry_cl[];

enum {
    /* Splitting reads the inputs twice, so it must multiply the work-groups by more than this. */
    MOST_UNSPLIT = 3,
    SHORTEST_SEGMENT = 64,
    LONGEST_SEGMENT = 1 << 14, /* which bounds the time of one work-group */
    UPDATE_COST = 16,          /* of an update with an exponential, in updates by FMAs */
};

int run_tokens(const job *j) {
    return device_of(j)->is_gpu && !device_of(j)->sub_groups ? 16 : 8;
}

/* Intel's compute unit is one vector engine, and other vendors' is a whole multiprocessor. */
segmentation split_time(const job *j, int64_t slices) {
    const int64_t groups = device_of(j)->compute_units * (device_of(j)->sub_groups ? 4 : 16);
    return job_segments(
        j, (split_rule){groups / slices, MOST_UNSPLIT, SHORTEST_SEGMENT, LONGEST_SEGMENT});
}

lr_status scan_kernel(const job *j, const char *const *sources, const char *name,
                      cl_kernel *function) {
    recipe r = {.sources = sources};
    append_text(r.options, sizeof r.options, "-DACT=%d -DRUN=%d", j->act, run_tokens(j));
    return opencl_kernel(device_of(j), &r, name, function);
}

lr_status launch_segments(const job *j, const segments_layout *s, cl_kernel function, arguments a,
                          int64_t slices, int64_t states) {
    const int64_t tokens = max64(min64(s->whole, s->sequences.time), 1);
    a.most_groups = max64(LAUNCH_UPDATES / (UPDATE_COST * tokens * states * RUN_CHANNELS), 1);
    return opencl_launch(j->queue, function, &a, s->ids * slices, RUN_CHANNELS);
}

lr_status propagate_carries(const job *j, const segments_layout *s, int64_t boundaries,
                            int64_t width, bool backward) {
    const carry_call call = {*s, boundaries, width, backward};
    const arguments a = {&call, sizeof call, &j->workspace.data, 1, 0};
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &(recipe){.sources = scan_carry_cl}, "scan_carry", &function));
    return opencl_launch(j->queue, function, &a, ceil_div(s->sequences.count * width, PLAIN_ITEMS),
                         PLAIN_ITEMS);
}
