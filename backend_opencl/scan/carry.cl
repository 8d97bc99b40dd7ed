// Carry propagation for the scans. An item takes one element of one sequence's state across all
// boundaries, and overwrites each summary with the true value.
#include "backend_opencl/common/segments.cl"
#include "backend_opencl/scan/calls.h"

#define AT_ONCE 8 // boundaries whose loads are in flight together

PLAIN_KERNEL void scan_carry(const carry_call c, global float *workspace, long first_group) {
    long sequence = first_group * PLAIN_ITEMS + (long)get_global_id(0);
    const long element = take_digit(&sequence, c.width);
    if (sequence >= c.segments.sequences.count)
        return;
    const span tokens = sequence_span(c.segments.sequences, workspace, sequence);
    const long boundaries = parts_of(c.segments, tokens.length) - 1;
    const long first = tokens.number / c.segments.length + (c.backward ? boundaries - 1 : 0);
    const long step = (c.backward ? -2 : 2) * c.width;
    global float *at = workspace + c.boundaries + first * 2 * c.width + element;
    float value = 0;
    for (long done = 0; done < boundaries; done += AT_ONCE) {
        float added[AT_ONCE];
        float factor[AT_ONCE];
        UNROLLED (i, AT_ONCE) {
            added[i] = at[min(done + i, boundaries - 1) * step];
            factor[i] = at[min(done + i, boundaries - 1) * step + c.width];
        }
        UNROLLED (i, AT_ONCE) {
            value = done + i ? fma(factor[i], value, added[i]) : added[i];
            if (done + i < boundaries)
                at[(done + i) * step] = value;
        }
    }
}
