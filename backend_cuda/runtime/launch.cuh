// Launching kernels: grids, shared memory, conditions and programmatic dependent launch.
#ifndef BACKEND_CUDA_RUNTIME_LAUNCH_CUH
#define BACKEND_CUDA_RUNTIME_LAUNCH_CUH

#include "backend_cuda/runtime/launch.h"

#define DEVICE __device__ __forceinline__
#define INLINED __attribute__((always_inline)) // for a lambda
#define RARELY(condition) __builtin_expect(bool(condition), false)
#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

DEVICE bool holds(const condition &c) {
    return !c.flag || bool(*c.flag) == c.wanted;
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

// Returns a grid with `blocks` for each sequence. block_sequence may be past the last of them.
inline dim3 grid_by_sequence(int64_t blocks, int64_t sequences) {
    constexpr int MAX_GRID_Y = 65535;
    return {unsigned(blocks), unsigned(min64(sequences, MAX_GRID_Y)),
            unsigned(ceil_div(sequences, MAX_GRID_Y))};
}

DEVICE int64_t block_sequence() {
    return int64_t(blockIdx.z) * gridDim.y + blockIdx.y;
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
