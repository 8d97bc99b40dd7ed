// Loads and stores of single elements, whose type is known at run time, and of aligned vec4s, whose
// type is known at compile time.
#ifndef BACKEND_CUDA_PRIMITIVES_ELEMENT_CUH
#define BACKEND_CUDA_PRIMITIVES_ELEMENT_CUH

#include "backend_cuda/runtime/launch.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define DEVICE __device__ __forceinline__
#define INLINED __attribute__((always_inline)) // for a lambda
#define RARELY(condition) __builtin_expect(bool(condition), false)
#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

using f16 = __half;
using bf16 = __nv_bfloat16;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

DEVICE int lane_index() {
// Makes each read a new value, so that the compiler hoists no address out of a loop.
#ifdef FRESH_LANES
    int lane = 0;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    __builtin_assume(lane >= 0 && lane < WARP);
    return lane;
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

DEVICE bool holds(const condition &c) {
    return !c.flag || bool(*c.flag) == c.wanted;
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

DEVICE int float_bytes(int32_t dtype) {
    return dtype == LR_F32 ? 4 : 2;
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

// Returns a grid of at least `blocks` blocks, even past the limit of one axis. block_index gives a
// block's place in it.
inline dim3 grid_of(int64_t blocks) {
    const int64_t rows = ceil_div(blocks, INT32_MAX);
    return {unsigned(ceil_div(blocks, rows)), unsigned(rows)};
}

DEVICE int64_t block_index() {
    return int64_t(blockIdx.y) * gridDim.x + blockIdx.x;
}

// Returns the number of blocks for a kernel that loops over its items. A conditional kernel seldom
// has work, and then costs only the start of its blocks, so it gets at most `at_once`.
inline int64_t blocks_for(int64_t items, const condition &c, int64_t at_once) {
    return c.flag ? min64(items, at_once) : items;
}

// Lets a kernel use all the shared memory that the device has. Asking for less could lower the
// limit under another host thread that needs more. A failure is left as the last error.
template <class Kernel>
void allow_shared_memory(Kernel kernel) {
    int device = 0;
    int most = 0;
    cudaFuncAttributes attributes = {};
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    cudaFuncGetAttributes(&attributes, kernel);
    most -= int(attributes.sharedSizeBytes);
    if (attributes.maxDynamicSharedSizeBytes < most)
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most);
}

template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), dim3 grid, int threads, int shared_bytes,
                   cudaStream_t stream, const Arguments &...arguments) {
    constexpr int ALWAYS_ALLOWED = 40 * 1024; // 48 KiB, less a kernel's static arrays
    if (shared_bytes > ALWAYS_ALLOWED)
        allow_shared_memory(kernel);
    kernel<<<grid, threads, shared_bytes, stream>>>(arguments...);
    return cudaGetLastError();
}

// Programmatic dependent launch (PDL), for kernels whose start-up time matters. From sm_90 on, the
// blocks become resident while the previous kernel ends. They must call pdl_wait before they use
// any data, and may only prefetch until then.
template <class... Parameters, class... Arguments>
cudaError_t launch_dependent(void (*kernel)(Parameters...), dim3 grid, int threads,
                             int shared_bytes, cudaStream_t stream, const Arguments &...arguments) {
    cudaFuncAttributes built = {};
    CUDA_TRY(cudaFuncGetAttributes(&built, kernel));
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {grid,   unsigned(threads),     size_t(shared_bytes), stream,
                                       &early, built.ptxVersion >= 90};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Lets the blocks of a dependent launch become resident.
DEVICE void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Launches a kernel as a dependent if it is conditional, since it then follows one of the library's
// own kernels, which often does nothing. The kernel must call pdl_wait.
template <class... Parameters, class... Arguments>
cudaError_t launch_under(const condition &c, void (*kernel)(Parameters...), dim3 grid, int threads,
                         int shared_bytes, cudaStream_t stream, const Arguments &...arguments) {
    if (!c.flag)
        return launch(kernel, grid, threads, shared_bytes, stream, arguments...);
    allow_shared_memory(kernel);
    CUDA_TRY(cudaGetLastError());
    return launch_dependent(kernel, grid, threads, shared_bytes, stream, arguments...);
}

#endif
