// Adds up partial gradients in a fixed order, so that no kernel needs float atomics. An item takes
// one element.
#include "backend_opencl/common/calls.h"
#include "backend_opencl/primitives/prelude.cl"

#define AT_ONCE 8 // loads that are in flight together

PLAIN_KERNEL void partial_sums(const partial_sums_call c, global void *to,
                               const global float *workspace, long first_group) {
    long rest = first_group + (long)get_group_id(0);
    const long row = take_digit(&rest, c.rows);
    const long group = take_digit(&rest, c.groups);
    long i = rest * PLAIN_ITEMS + (long)get_local_id(0);
    const global long *bounds = (const global long *)workspace;
    if (c.first < 0 ? i >= c.length : i < bounds[c.first] || i >= bounds[c.end])
        return;
    const global float *parts =
        workspace + c.parts + group * c.count * c.pitch + row * c.length + i;
    float sum = 0;
    long part = 0;
    for (; part + AT_ONCE <= c.count; part += AT_ONCE)
        UNROLLED (more, AT_ONCE)
            sum += parts[(part + more) * c.pitch];
    for (; part < c.count; part++)
        sum += parts[part * c.pitch];
    const long token = take_digit(&i, c.time);
    store_float(to, c.to.dtype, position(c.to, i, token, group) + row * c.to.strides[3], sum);
}
