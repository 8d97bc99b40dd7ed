// Loads and stores of single elements, whose type is known at run time, and of aligned vec4s, whose
// type is known at compile time.
#ifndef BACKEND_CUDA_PRIMITIVES_ELEMENT_CUH
#define BACKEND_CUDA_PRIMITIVES_ELEMENT_CUH

#include "backend_cuda/runtime/launch.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

using f16 = __half;
using bf16 = __nv_bfloat16;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

// A kernel without registers to spare can stop the compiler from hoisting addresses out of its
// loops. With FRESH_LANES every read of the lane is a new value. With RELOADED_LANES it is new
// after each barrier, and the kernel must first clear `lane_zero`.
#ifdef RELOADED_LANES
static __shared__ int lane_zero;
#endif

DEVICE int lane_index() {
#if defined(FRESH_LANES)
    int lane = 0;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    __builtin_assume(lane >= 0 && lane < WARP);
    return lane;
#elif defined(RELOADED_LANES)
    return int((threadIdx.x + lane_zero) % WARP);
#else
    return int(threadIdx.x % WARP);
#endif
}

// Returns a value that every lane already has, in a form that the compiler can keep in a uniform
// register.
DEVICE int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

DEVICE int warp_index() {
    return uniform(int(threadIdx.x / WARP));
}

// Calls `action` with a value of the float type that `dtype` names.
#pragma nv_exec_check_disable
template <class Action>
__host__ DEVICE auto with_float_type(int32_t dtype, Action action) {
    if (dtype == LR_F32)
        return action(float());
    return dtype == LR_F16 ? action(f16()) : action(bf16());
}

// Does the same on the host, for the two 16-bit types.
template <class Action>
auto with_narrow_type(int32_t dtype, Action action) {
    return dtype == LR_F16 ? action(f16()) : action(bf16());
}

// Returns the address of element [a, b, c, d] of a float view.
DEVICE char *element_at(const view &v, int64_t a, int64_t b, int64_t c, int64_t d = 0) {
    const int64_t index = a * v.strides[0] + b * v.strides[1] + c * v.strides[2] + d * v.strides[3];
    return v.data + index * float_bytes(v.dtype);
}

// Returns the address of element [a, b, c, 0] of a view whose type is known.
template <class T>
DEVICE T *element_at(const view &v, int64_t a, int64_t b, int c) {
    return reinterpret_cast<T *>(v.data) + (a * v.strides[0] + b * v.strides[1] + c * v.strides[2]);
}

// These loads and stores are predicated by hand. Without a branch, many loads can be issued before
// any is waited for, and a hundred in a row compile in seconds. A load that is not wanted gives 0.
template <int BYTES>
DEVICE uint32_t load_if(bool wanted, const char *at) {
    uint32_t bits = 0;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u%3 %0, [%1]; }"
                 : "+r"(bits)
                 : "l"(at), "r"(int(wanted)), "n"(8 * BYTES));
    return bits;
}

template <int BYTES>
DEVICE void store_if(bool wanted, char *at, uint32_t bits) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.u%3 [%1], %0; }"
                 :
                 : "r"(bits), "l"(at), "r"(int(wanted)), "n"(8 * BYTES));
}

DEVICE void store_pair_if(bool wanted, char *at, uint2 words) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.u32 [%0], {%1, %2}; }"
                 :
                 : "l"(at), "r"(words.x), "r"(words.y), "r"(int(wanted)));
}

DEVICE void store_bits_if(bool wanted, char *at, int32_t dtype, uint32_t bits) {
    store_if<4>(wanted & (dtype == LR_F32), at, bits);
    store_if<2>(wanted & (dtype != LR_F32), at, bits);
}

DEVICE float widen(uint32_t bits, int32_t dtype) {
    return dtype == LR_F16 ? __half2float(__ushort_as_half(uint16_t(bits)))
                           : __uint_as_float(bits << 16);
}

// An element whose load has been issued but not waited for. Its value is 0 if it was not wanted or
// its tensor is absent. Each width has its own register, because a second load into the same one
// would wait for the first.
struct PendingLoad {
    uint32_t wide;
    uint32_t narrow;

    DEVICE float value(int32_t dtype) const {
        return dtype == LR_F32 ? __uint_as_float(wide) : widen(narrow, dtype);
    }
};

DEVICE PendingLoad request_if(bool wanted, const char *at, int32_t dtype) {
    return {load_if<4>(wanted & (dtype == LR_F32), at), load_if<2>(wanted & (dtype > LR_F32), at)};
}

DEVICE float load_float(const char *at, int32_t dtype) {
    return request_if(true, at, dtype).value(dtype);
}

DEVICE void store_float(char *at, int32_t dtype, float value) {
    with_float_type(dtype, [&](auto type) {
        using T = decltype(type);
        *reinterpret_cast<T *>(at) = T(value);
    });
}

// Four adjacent elements, which move in one instruction.
template <class T>
struct alignas(4 * sizeof(T)) Vec4 {
    T x[4];
};

// Loads an aligned vec4 without a branch, or gives zeros. For f32 it has L2 fetch the whole line,
// because a warp may read only half of it and a neighbouring warp the rest.
template <class T>
DEVICE Vec4<T> load_vec4_if(bool wanted, const T *from) {
    uint32_t w[4] = {};
    if constexpr (sizeof(T) == 4)
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L2::128B.v4.u32 {%0, %1, "
                     "%2, %3}, [%4]; }"
                     : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
                     : "l"(from), "r"(int(wanted)));
    else
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; }"
                     : "+r"(w[0]), "+r"(w[1])
                     : "l"(from), "r"(int(wanted)));
    Vec4<T> vec4;
    memcpy(static_cast<void *>(&vec4), w, sizeof vec4);
    return vec4;
}

// Loads the first `count` elements of a vec4, and gives 0 for the rest. `alignment` is the view's.
template <class T>
DEVICE Vec4<T> load_vec4(const T *from, int count, int alignment) {
    if (count >= 4 && alignment >= int(sizeof(Vec4<T>)))
        return *reinterpret_cast<const Vec4<T> *>(from);
    Vec4<T> vec4 = {};
    UNROLLED (i, 4)
        if (i < count)
            vec4.x[i] = from[i];
    return vec4;
}

template <class T>
DEVICE void store_vec4(T *to, int count, int alignment, const float (&values)[4]) {
    Vec4<T> vec4;
    UNROLLED (i, 4)
        vec4.x[i] = T(values[i]);
    if (count >= 4 && alignment >= int(sizeof(Vec4<T>))) {
        *reinterpret_cast<Vec4<T> *>(to) = vec4;
        return;
    }
    UNROLLED (i, 4)
        if (i < count)
            to[i] = vec4.x[i];
}

// Returns exp(log_decay). Near 1 the error of expf would add up over a long memory, so there it
// uses a cubic, which is exact to f32.
DEVICE float decay_factor(float log_decay) {
    const float series = fmaf(log_decay, fmaf(log_decay, 1.0F / 6, 0.5F), 1);
    return fabsf(log_decay) < 1.0F / 64 ? fmaf(log_decay, series, 1) : expf(log_decay);
}

#endif
