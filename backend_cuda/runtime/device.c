/* CUDA's devices, streams and memory.
 *
 * Every function leaves the thread's context as it found it, even if there was none. cudaSetDevice
 * cannot do that, because going back to device 0 would start a context there. */
#include "backend_cuda/runtime/device.h"

#include "backend_cuda/runtime/architectures.h"
#include "backend_cuda/runtime/cublas.h"
#include "core/settings.h"

#include <stdlib.h>

enum {
    OLDEST_MAJOR = 8,
    /* sm_86 and sm_89 have this much, and every kernel but Hopper's fits it. */
    SMALLEST_SHARED_KIB = 99,
};

typedef struct {
    cuda_device cuda;
    bool owns_stream;
} owned_device;

static lr_status checked(cudaError_t error, const char *doing) {
    if (error == cudaSuccess)
        return LR_OK;
    cudaGetLastError(); /* or the next launch would be blamed for it */
    if (error == CUDA_ERROR_REPORTED)
        return LR_ERROR_DEVICE;
    return FAIL(error == cudaErrorMemoryAllocation ? LR_ERROR_MEMORY : LR_ERROR_DEVICE,
                "CUDA failed to %s: %s", doing, cudaGetErrorString(error));
}

/* The runtime's errors have the numbers of the driver's. */
static lr_status driver_checked(CUresult result, const char *doing) {
    return checked((cudaError_t)result, doing);
}

/* Asking for the device of no context is an error, which compute-sanitizer would report. */
static bool is_current(const device *d) {
    CUcontext context;
    CUdevice current;
    return cuda_driver.cuCtxGetCurrent(&context) == CUDA_SUCCESS && context &&
           cuda_driver.cuCtxGetDevice(&current) == CUDA_SUCCESS && current == d->index;
}

lr_status cuda_enter(const device *d, device_guard *guard) {
    guard->pushed = !is_current(d);
    if (guard->pushed)
        TRY(driver_checked(cuda_driver.cuCtxPushCurrent(((const cuda_device *)d)->context),
                           "select the device"));
    guard->mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&guard->mode);
    return LR_OK;
}

lr_status cuda_leave(device_guard *guard, cudaError_t error, const char *doing) {
    cudaThreadExchangeStreamCaptureMode(&guard->mode);
    CUcontext own;
    const CUresult leaving = guard->pushed ? cuda_driver.cuCtxPopCurrent(&own) : CUDA_SUCCESS;
    TRY(checked(error, doing));
    return driver_checked(leaving, "put the thread's context back");
}

lr_status cuda_count(int *devices) {
    const cudaError_t error = cudaGetDeviceCount(devices);
    if (error == cudaSuccess && *devices > 0)
        return load_cuda_driver();
    cudaGetLastError();
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (!driver)
        return FAIL(LR_ERROR_UNAVAILABLE,
                    "no NVIDIA driver is installed; install one for CUDA %d or later",
                    CUDART_VERSION / 1000);
    if (error == cudaErrorInsufficientDriver)
        return FAIL(LR_ERROR_UNAVAILABLE,
                    "the NVIDIA driver is for CUDA %d.%d; install one for CUDA %d or later",
                    driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    return FAIL(LR_ERROR_UNAVAILABLE, "the NVIDIA driver offers no GPU (%s)",
                cudaGetErrorString(error));
}

void cuda_summarize(int index, device_summary *summary) {
    struct cudaDeviceProp properties;
    if (checked(cudaGetDeviceProperties(&properties, index), "describe the device") != LR_OK) {
        append_text(summary->text, sizeof summary->text, "%s", lr_last_error());
        return;
    }
    const int capability = 10 * properties.major + properties.minor;
    const char *built = built_architectures();
    const code_kind code = code_for(built, capability);
    int driver = 0;
    cudaDriverGetVersion(&driver);
    char *text = summary->text;
    const size_t room = sizeof summary->text;
    append_text(text, room, "%s, sm_%d", properties.name, capability);
    if (properties.major < OLDEST_MAJOR)
        append_text(text, room, ", but linrec needs sm_80 or later");
    else if (code == NO_CODE)
        append_text(text, room,
                    ", but this build has code only for %s; add %d to LINREC_CUDA_ARCHITECTURES",
                    built, capability);
    else if (code == ONLY_PTX && driver < CUDART_VERSION)
        append_text(text, room,
                    ", but this build has only PTX for it, which needs a driver for CUDA %d.%d; "
                    "install one, or add %d to LINREC_CUDA_ARCHITECTURES",
                    CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, capability);
    else
        summary->usable = summary->preferred = true;
}

/* Code for sm_90a runs only on compute capability 9.0. */
static lr_status choose_isa(cuda_device *d) {
    enum { SM80, SM90A, AUTO };
    static const char *const names[] = {
        [SM80] = "sm_80", [SM90A] = "sm_90a", [AUTO] = "auto", NULL};
    int wanted = AUTO;
    int major = 0;
    int minor = 0;
    TRY(setting_choice("LINREC_CUDA_ISA", names, &wanted));
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, d->base.index);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, d->base.index);
    TRY(checked(cudaGetLastError(), "read the device's compute capability"));
    d->sm90a =
        wanted != SM80 && major == 9 && minor == 0 && d->block_shared_bytes >= SM90A_SHARED_BYTES;
    return LR_OK;
}

static lr_status read_limits(cuda_device *d) {
    const int index = d->base.index;
    device_summary summary = {0};
    cuda_summarize(index, &summary);
    if (!summary.usable)
        return FAIL(LR_ERROR_UNAVAILABLE, "%s", summary.text);
    append_text(d->base.description, sizeof d->base.description, "%s", summary.text);

    cudaDeviceGetAttribute(&d->multiprocessors, cudaDevAttrMultiProcessorCount, index);
    cudaDeviceGetAttribute(&d->block_shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
    TRY(checked(cudaGetLastError(), "read the device's limits"));
    int cap_kib = 1024;
    TRY(setting_count("LINREC_CUDA_SHARED_KIB", cap_kib, &cap_kib));
    if (cap_kib < SMALLEST_SHARED_KIB)
        return FAIL(LR_ERROR_INVALID, "LINREC_CUDA_SHARED_KIB is %d, but must be at least %d",
                    cap_kib, SMALLEST_SHARED_KIB);
    d->block_shared_bytes = (int)min64(d->block_shared_bytes, (int64_t)cap_kib * 1024);
    return LR_OK;
}

static cudaError_t create_resources(const lr_context_options *options, owned_device *d) {
    void *fault;
    CUDA_TRY(cudaHostAlloc(&fault, sizeof *d->cuda.fault, cudaHostAllocMapped));
    d->cuda.fault = fault;
    *d->cuda.fault = 0;
    if (options->flags & LR_USE_QUEUE)
        return cudaSuccess;
    /* The stream is a blocking one, so that it keeps order with a caller's plain cudaMemcpy. */
    CUDA_TRY(cudaStreamCreate((cudaStream_t *)&d->cuda.base.queue));
    d->owns_stream = true;
    return cudaSuccess;
}

/* The primary context is never released, because the caller's memory may outlive this device. */
static lr_status find_context(cuda_device *d) {
    return driver_checked(is_current(&d->base)
                              ? cuda_driver.cuCtxGetCurrent(&d->context)
                              : cuda_driver.cuDevicePrimaryCtxRetain(&d->context, d->base.index),
                          "start the device");
}

static lr_status configure(int index, const lr_context_options *options, owned_device *d) {
    device *base = &d->cuda.base;
    base->index = index;
    if (index < 0)
        TRY(checked(cudaGetDevice(&base->index), "read the current device"));
    TRY(read_limits(&d->cuda));
    TRY(choose_isa(&d->cuda));
    TRY(find_context(&d->cuda));
    base->queue = options->queue;
    device_guard guard;
    TRY(cuda_enter(base, &guard));
    return cuda_leave(&guard, create_resources(options, d), "create a stream or pin host memory");
}

/* CUDA's objects know their device, so they are freed even if it cannot be made current. */
void cuda_close(device *d) {
    device_guard guard;
    const owned_device *owned = (owned_device *)d;
    const bool entered = cuda_enter(d, &guard) == LR_OK;
    cublas_close(owned->cuda.cublas);
    if (owned->owns_stream)
        checked(cudaStreamDestroy(d->queue), "destroy a stream");
    checked(cudaFreeHost(owned->cuda.fault), "free host memory");
    if (entered)
        cuda_leave(&guard, cudaSuccess, NULL);
    free(d);
}

lr_status cuda_open(int index, const lr_context_options *options, device **opened) {
    owned_device *d = calloc(1, sizeof *d);
    if (!d)
        return FAIL(LR_ERROR_MEMORY, "no memory for a device");
    const lr_status status = configure(index, options, d);
    if (status == LR_OK)
        *opened = &d->cuda.base;
    else if (d->cuda.fault)
        cuda_close(&d->cuda.base);
    else
        free(d);
    return status;
}

lr_status cuda_allocate(device *d, int64_t bytes, void **data) {
    device_guard guard;
    TRY(cuda_enter(d, &guard));
    return cuda_leave(&guard, cudaMalloc(data, (size_t)bytes), "allocate device memory");
}

void cuda_release(device *d, void *data) {
    device_guard guard;
    const bool entered = cuda_enter(d, &guard) == LR_OK;
    checked(cudaFree(data), "free device memory");
    if (entered)
        cuda_leave(&guard, cudaSuccess, NULL);
}

/* The default stream answers this query with an error while a blocking stream is being captured. */
bool cuda_capturing(device *d, void *queue) {
    enum cudaStreamCaptureStatus status;
    device_guard guard;
    if (cuda_enter(d, &guard) != LR_OK)
        return false;
    const cudaError_t error = cudaStreamIsCapturing(queue, &status);
    cuda_leave(&guard, error, "inspect a stream");
    return error == cudaSuccess ? status != cudaStreamCaptureStatusNone
                                : error == cudaErrorStreamCaptureImplicit;
}

lr_status cuda_synchronize(device *d, void *queue) {
    if (cuda_capturing(d, queue))
        return FAIL(LR_ERROR_INVALID, "cannot wait for a stream while it is being captured");
    device_guard guard;
    TRY(cuda_enter(d, &guard));
    return cuda_leave(&guard, cudaStreamSynchronize(queue), "finish the stream's work");
}

lr_status cuda_transfer(device *d, void *queue, const lr_tensor *to, const lr_tensor *from) {
    if (cuda_capturing(d, queue))
        return FAIL(LR_ERROR_INVALID, "a copy with the host waits, so it cannot be captured");
    const enum cudaMemcpyKind kind =
        to->memory == LR_MEMORY_HOST ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice;
    device_guard guard;
    TRY(cuda_enter(d, &guard));
    const cudaError_t error =
        cudaMemcpyAsync(view_start(to), view_start(from), (size_t)view_bytes(to), kind, queue);
    TRY(cuda_leave(&guard, error, "copy with the host"));
    return cuda_synchronize(d, queue);
}

lr_status cuda_take_fault(device *d, void *queue, bool waited, uint64_t *fault) {
    (void)queue;
    (void)waited;
    volatile uint64_t *stored = ((cuda_device *)d)->fault;
    *fault = *stored;
    if (*fault)
        *stored = 0;
    return LR_OK;
}
