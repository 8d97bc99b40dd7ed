// The strided copy, which also converts types. An absent source is zeros. A work-item moves one
// element.
#include "backend_opencl/common/calls.h"
#include "backend_opencl/primitives/prelude.cl"

PLAIN_KERNEL void copy(const copy_call c, global void *to, const global void *from,
                       long first_group) {
    long rest = first_group * PLAIN_ITEMS + (long)get_global_id(0);
    if (rest >= c.elements)
        return;
    long to_at = c.to.offset;
    long from_at = c.from.offset;
    UNROLLED (back, 6) {
        const int axis = 5 - back;
        if (axis < c.rank) {
            const long index = take_digit(&rest, c.shape[axis]);
            to_at += index * c.to_strides[axis];
            from_at += index * c.from_strides[axis];
        }
    }

    const int to_type = c.to.dtype;
    const int from_type = c.from.dtype;
    if (to_type == BYTE || to_type == F8_E4M3 || to_type == I8)
        ((global char *)to)[to_at] = ((const global char *)from)[from_at];
    else if (to_type == I64)
        ((global long *)to)[to_at] = load_index(from, from_type, from_at);
    else if (to_type == I32) // saturating, so that a bad slot stays bad
        ((global int *)to)[to_at] = convert_int_sat(load_index(from, from_type, from_at));
    else if (to_type == from_type && to_type != F32)
        ((global ushort *)to)[to_at] = ((const global ushort *)from)[from_at];
    else
        store_float(to, to_type, to_at, from_type ? load_float(from, from_type, from_at) : 0.0f);
}
