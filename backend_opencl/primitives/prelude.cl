// What every kernel starts from: elements of any type, and the operations that cross lanes.
// Everything is OpenCL C 1.2, with no double and no arithmetic on half.
#include "backend_opencl/runtime/layout.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

// Intel's compiler unrolls a short loop whatever the pragma says, unless it cannot see the count.
#define ROLLED(index, count)                                                                       \
    _Pragma("unroll 1") for (int index = 0; index < (count) * (int)get_work_dim(); index++)

// Removes and returns the last digit of a number in mixed radix. The compiler would combine a plain
// / and % into an instruction that Oclgrind does not know, and `abs` hides the pair from it.
INLINE long take_digit(long *number, long radix) {
    const long whole = *number;
    *number = whole / radix;
    return whole - (long)abs(*number * radix);
}

// ---- Elements ----

enum { F32 = 1, F16 = 2, BF16 = 3, I32 = 4, I64 = 5, BYTE = 6, F8_E4M3 = 7, I8 = 8 };

INLINE int float_bytes(int dtype) {
    return dtype == F32 ? 4 : 2;
}

// Loading and converting are separate, so that a load can be issued long before it is waited for.
INLINE uint load_bits(const global void *data, int dtype, long at) {
    return dtype == F32 ? ((const global uint *)data)[at] : ((const global ushort *)data)[at];
}

INLINE float bits_to_float(uint bits, int dtype) {
    const ushort narrow = (ushort)bits;
    if (dtype == F16)
        return vload_half(0, (const half *)&narrow);
    return as_float(dtype == F32 ? bits : bits << 16);
}

INLINE float load_float(const global void *data, int dtype, long at) {
    return bits_to_float(load_bits(data, dtype, at), dtype);
}

INLINE uint float_to_bits(float value, int dtype) {
    const uint bits = as_uint(value);
    if (dtype == F16) {
        ushort narrow;
        vstore_half_rte(value, 0, (half *)&narrow);
        return narrow;
    }
    return dtype == F32 ? bits
                        : (isnan(value) ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE void store_float(global void *data, int dtype, long at, float value) {
    if (dtype == F32)
        ((global float *)data)[at] = value;
    else if (dtype == F16)
        vstore_half_rte(value, 0, (global half *)data + at);
    else
        ((global ushort *)data)[at] = (ushort)float_to_bits(value, BF16);
}

INLINE long load_index(const global void *data, int dtype, long at) {
    return dtype == I32 ? ((const global int *)data)[at] : ((const global long *)data)[at];
}

// This is 0 for a count, but Intel's compiler cannot tell. An address that includes it is computed
// where it is used. Otherwise dozens are hoisted out of a kernel's loop, and spill.
#define UNSEEN_ZERO(count) (SUB_GROUPS && (count) < 0)

// Returns entry i of an index tensor.
INLINE long index_at(const global void *data, layout l, long i) {
    return load_index(data, l.dtype, l.offset + i * l.strides[0]);
}

// Returns the position of element [a, b, c, 0].
INLINE long position(layout l, long a, long b, long c) {
    return l.offset + a * l.strides[0] + b * l.strides[1] + c * l.strides[2];
}

// Loads the bits of a parameter [heads] or [heads, columns], or 0 if it is absent.
INLINE uint parameter_bits(const global void *data, layout l, int head, int column) {
    return l.dtype ? load_bits(data, l.dtype, position(l, head, column, 0)) : 0;
}

// Returns exp(log_decay). Near 1 the error of exp would add up over a long memory, so there it uses
// a cubic, which is exact to f32.
INLINE float decay_factor(float log_decay) {
    const float series = fma(log_decay, fma(log_decay, 1.0f / 6, 0.5f), 1.0f);
    return fabs(log_decay) < 1.0f / 64 ? fma(log_decay, series, 1.0f) : exp(log_decay);
}

// ---- Sub-groups of LANES work-items ----
//
// They are Intel's sub-groups where the device has those, and otherwise just adjacent items. A
// "row" is LANES floats in local memory that every lane wants whole. With real sub-groups each lane
// reads one float, and gets the others from its neighbours' registers at no cost. All lanes of a
// sub-group must call these functions together.

#define ROWS __attribute__((aligned(64))) // for local arrays that hold rows

// Returns sum + a . b.
INLINE float dot4(float4 a, float4 b, float sum) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// This is not a float16, because Intel's compiler keeps second copies of those and Oclgrind crashes
// on their shuffles.
typedef struct {
    float at[LANES];
} vec16;

typedef struct {
    float at[4];
} vec4;

// Stores go through this type, and compilers join them. Oclgrind would take a vector that is built
// from scalars to be undefined.
typedef struct __attribute__((aligned(16))) {
    float at[4];
} aligned_vec4;

INLINE vec4 read_vec4(const local float *aligned) {
    const float4 four = *(const local float4 *)aligned;
    const vec4 q = {{four.x, four.y, four.z, four.w}};
    return q;
}

INLINE void write_vec4(local float *aligned, vec4 four) {
    UNROLLED (k, 4)
        ((local aligned_vec4 *)aligned)->at[k] = four.at[k];
}

// `size` must be a constant multiple of 4, up to 20.
INLINE void read_vec4s(float *to, int size, const local float *aligned) {
    UNROLLED (i, LANES / 4 + 1)
        if (4 * i < size) {
            const vec4 four = read_vec4(aligned + 4 * i);
            UNROLLED (k, 4)
                to[4 * i + k] = four.at[k];
        }
}

INLINE vec16 read_row(const local float *aligned) {
    vec16 x;
    read_vec4s(x.at, LANES, aligned);
    return x;
}

INLINE float dot16(vec16 a, vec16 b) {
    float sums[2] = {a.at[0] * b.at[0], a.at[1] * b.at[1]};
    UNROLLED (i, LANES - 2)
        sums[i % 2] = fma(a.at[i + 2], b.at[i + 2], sums[i % 2]);
    return sums[0] + sums[1];
}

INLINE vec16 scale16(vec16 x, float factor) {
    UNROLLED (i, LANES)
        x.at[i] *= factor;
    return x;
}

// Returns x + factor * y.
INLINE vec16 add16(vec16 x, float factor, vec16 y) {
    UNROLLED (i, LANES)
        x.at[i] = fma(y.at[i], factor, x.at[i]);
    return x;
}

// SUB_GROUPS is 0 without Intel's sub-groups of 16. With them it is the narrowest that the device
// has, 8 or 16.
#if SUB_GROUPS
#pragma OPENCL EXTENSION cl_intel_subgroups : enable

#define SUB_GROUP_KERNEL(items)                                                                    \
    kernel __attribute__((reqd_work_group_size(items, 1, 1), intel_reqd_sub_group_size(LANES)))
// Declares a kernel that uses no sub-groups, and whose items need all the registers that they can
// get.
#define ROOMY_KERNEL(items)                                                                        \
    kernel __attribute__((reqd_work_group_size(items, 1, 1), intel_reqd_sub_group_size(SUB_GROUPS)))
#define LANE ((int)get_sub_group_local_id())
#define SUB_GROUP_ID ((int)get_sub_group_id())

// Intel's GPUs cannot add a constant to a local address for free, so an unrolled loop would keep a
// register for each step's address, and spill.
#define STEPPED ROLLED

INLINE vec16 broadcast_lanes(float own) {
    vec16 x;
    UNROLLED (i, LANES)
        x.at[i] = intel_sub_group_shuffle(own, i);
    return x;
}

INLINE vec16 broadcast_row(const local float *row) {
    return broadcast_lanes(row[LANE]);
}

INLINE float row_dot(const local float *a, const local float *b) {
    return sub_group_reduce_add(a[LANE] * b[LANE]);
}

#else
#define SUB_GROUP_KERNEL(items) kernel __attribute__((reqd_work_group_size(items, 1, 1)))
#define ROOMY_KERNEL SUB_GROUP_KERNEL
#define LANE ((int)(get_local_id(0) % LANES))
#define SUB_GROUP_ID ((int)(get_local_id(0) / LANES))
#define STEPPED UNROLLED

#define broadcast_row read_row

INLINE float row_dot(const local float *a, const local float *b) {
    return dot16(broadcast_row(a), broadcast_row(b));
}
#endif

#define ITEM (SUB_GROUP_ID * LANES + LANE)
#define PLAIN_KERNEL kernel __attribute__((reqd_work_group_size(PLAIN_ITEMS, 1, 1)))

INLINE void local_barrier(void) {
    barrier(CLK_LOCAL_MEM_FENCE);
}

// Declares a constant that every item shares. Intel's GPUs would keep it in registers, even as a
// kernel's parameter, and the arithmetic needs those, so there it lives in local memory.
#if SUB_GROUPS
#define UNIFORM(type, name, value)                                                                 \
    local type name;                                                                               \
    if (get_local_id(0) == 0)                                                                      \
        name = value;                                                                              \
    local_barrier()
#else
#define UNIFORM(type, name, value) const type name = value
#endif
