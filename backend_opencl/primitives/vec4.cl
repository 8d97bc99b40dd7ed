// Loads and stores of a tensor's rows, four elements at a time, for kernels that stream straight
// through memory.
#include "backend_opencl/primitives/prelude.cl"

typedef struct {
    global void *data;
    long at;
    long step;
    int dtype;
    int width; // if 0, it loads as zeros and is not stored
} row;

// `known` is the row's type if it consists of aligned vec4s, and otherwise 0.
INLINE vec4 load_vec4(row r, int known, int column) {
    vec4 q = {{0, 0, 0, 0}};
    if (!known) {
        STEPPED (i, 4) {
            const float value = column + i < r.width
                                    ? load_float(r.data, r.dtype, r.at + (column + i) * r.step)
                                    : 0.0f;
            UNROLLED (k, 4) // an index that is not constant would send the vec4 to memory
                q.at[k] = k == i ? value : q.at[k];
        }
        return q;
    }
    uint4 wide = 0;
    uint2 narrow = 0;
    if (column < r.width && known == F32)
        wide = *(const global uint4 *)((const global uint *)r.data + r.at + column);
    else if (column < r.width)
        narrow = *(const global uint2 *)((const global ushort *)r.data + r.at + column);
    q.at[0] = bits_to_float(known == F32 ? wide.x : narrow.x & 0xffff, known);
    q.at[1] = bits_to_float(known == F32 ? wide.y : narrow.x >> 16, known);
    q.at[2] = bits_to_float(known == F32 ? wide.z : narrow.y & 0xffff, known);
    q.at[3] = bits_to_float(known == F32 ? wide.w : narrow.y >> 16, known);
    return q;
}

INLINE void store_vec4(row r, int known, int column, vec4 q) {
    const long at = r.at + column * (known ? 1 : r.step);
    if (!known) {
        UNROLLED (i, 4)
            if (column + i < r.width)
                store_float(r.data, r.dtype, at + i * r.step, q.at[i]);
    } else if (column < r.width && known == F32) {
        UNROLLED (i, 4)
            ((global aligned_vec4 *)((global float *)r.data + at))->at[i] = q.at[i];
    } else if (column < r.width) {
        ulong bits = 0;
        UNROLLED (i, 4)
            bits |= (ulong)float_to_bits(q.at[i], known) << 16 * i;
        *(global ulong *)((global ushort *)r.data + at) = bits;
    }
}
