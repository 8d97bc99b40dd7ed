#include "backend_opencl/common/tables.h"

EMBEDDED common_intervals_cl[];

tables_layout make_tables_layout(const job *j) {
    const sequence_fields *s = &j->sequences;
    return (tables_layout){make_layout(s->offsets),         make_layout(s->slots_in),
                           make_layout(s->slots_out),       make_layout(s->snapshot_slots),
                           make_layout(s->snapshot_tokens), make_layout(s->history_start),
                           make_layout(s->history_extra),   describe_indices(j, -1).size};
}

lr_status opencl_cut_sequences(const job *j, const lr_tensor *intervals, bool drafts_first) {
    const recipe r = {.sources = common_intervals_cl};
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &r, "cut_sequences", &function));
    const cut_call call = {make_tables_layout(j), make_layout(intervals).offset,
                           intervals->shape[0], drafts_first};
    void *const buffers[] = {TABLE_BUFFERS(j), intervals->data};
    const arguments a = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    return opencl_launch(j->queue, function, &a, ceil_div(intervals->shape[1], PLAIN_ITEMS),
                         PLAIN_ITEMS);
}
