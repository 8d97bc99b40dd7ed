// Bounds the offsets of packed sequences, and zeroes the output's tokens that lie outside all of
// them.
//
// Each work-item takes a range of the offsets. Every work-group finds their maximum and clears its
// share of the tokens. The first also writes the running maximum to the workspace.
#include "backend_opencl/common/calls.h"
#include "backend_opencl/common/faults.cl"
#include "backend_opencl/primitives/prelude.cl"

PLAIN_KERNEL void schedule(const schedule_call c, const global void *offsets, global void *out,
                           global uint *faults, global long *workspace, long first_group) {
    local long largest[PLAIN_ITEMS];
    const sequences_layout s = c.sequences;
    const int item = (int)get_local_id(0);
    const long stretch = s.count / PLAIN_ITEMS + 1;
    const long first = item * stretch;
    const long end = min(first + stretch, s.count + 1);

    long own = 0;
    for (long i = first; i < end; i++)
        own = max(own, index_at(offsets, s.offsets, i));
    largest[item] = own;
    local_barrier();

    long before = 0;
    long all = 0;
    for (int other = 0; other * stretch <= s.count; other++) {
        before = other == item ? all : before;
        all = max(all, largest[other]);
    }
    for (long i = first; i < end && get_group_id(0) == 0; i++) {
        const long given = index_at(offsets, s.offsets, i);
        before = max(before, given);
        workspace[s.bounds + i] = min(before, s.time);
        if (given != min(before, s.time))
            record_fault(faults, i, BAD_OFFSET);
        if (c.ends.dtype && i < s.count) {
            const long next = max(before, index_at(offsets, s.offsets, i + 1));
            workspace[s.ends + i] =
                min(clamp(index_at(workspace, c.ends, i), before, next), s.time);
        }
    }

    const long begin = clamp(index_at(offsets, s.offsets, 0), 0L, s.time);
    const long inside = min(all, s.time) - begin;
    const long elements = (s.time - inside) * c.rows * c.columns;
    for (long i = (long)get_global_id(0); i < elements; i += (long)get_global_size(0)) {
        long outsider = i;
        const long column = take_digit(&outsider, c.columns);
        const long row = take_digit(&outsider, c.rows);
        const long token = outsider < begin ? outsider : outsider + inside;
        store_float(out, c.out.dtype, position(c.out, 0, token, row) + column * c.out.strides[3],
                    0);
    }
}
