// Makes the compacted work list of the packed sequences that are long enough for chunks.
//
// A GPU spreads a small launch evenly over its compute units. In a large launch whose work-groups
// mostly end at once, the few long ones land unevenly, and the fullest unit sets the time. Only the
// device knows the lengths, so the host makes both launches, and the list gives the work to one of
// them. It has `few` entries for the small launch, and then one for every sequence. An empty entry
// is -1.
#include "backend_opencl/common/sequences.cl"
#include "backend_opencl/linear_attention/calls.h"

INLINE bool is_chunked(pass_layout c, const global void *workspace, long sequence) {
    return sequence_span(c.sequences, workspace, sequence).length >= c.shortest;
}

// This is one work-group, whose items each take a range of the sequences.
PLAIN_KERNEL void fill_work_list(const pass_layout c, global long *workspace, long first_group) {
    local long counts[PLAIN_ITEMS];
    global long *work_list = workspace + c.work_list;
    const int item = (int)get_local_id(0);
    const long stretch = c.sequences.count / PLAIN_ITEMS + 1;
    const long first = item * stretch;
    const long end = min(first + stretch, c.sequences.count);

    for (long place = item; place < c.few + c.sequences.count; place += PLAIN_ITEMS)
        work_list[place] = -1;
    long own = 0;
    for (long sequence = first; sequence < end; sequence++)
        own += is_chunked(c, workspace, sequence);
    counts[item] = own;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);

    long before = 0;
    long all = 0;
    for (int other = 0; other * stretch < c.sequences.count; other++) {
        before = other == item ? all : before;
        all += counts[other];
    }
    long place = before + (all > c.few ? c.few : 0);
    for (long sequence = first; sequence < end; sequence++)
        if (is_chunked(c, workspace, sequence))
            work_list[place++] = sequence;
}
