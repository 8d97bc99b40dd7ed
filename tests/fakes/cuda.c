/* The part of CUDA 13's runtime and driver that the library and nvcc's launch stubs call. */
#include "fakes.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <string.h>

/* NOLINTBEGIN(bugprone-reserved-identifier, misc-unused-parameters) */

enum { DEVICES = 2, MAX_KERNELS = 1024, USUAL_SHARED_BYTES = 48 * 1024 };

static const struct {
    int multiprocessors;
    int shared_bytes;
} devices[DEVICES] = {{132, 227 * 1024}, {28, 99 * 1024}};

static int capability_of(int device) {
    return device ? 80 : fake.capability;
}

struct CUstream_st {
    int device;
};

static int streaming_device; /* that of the newest stream */
static cudaError_t last_error;
static cudaLaunchConfig_t pushed;
static size_t allowed_shared_bytes; /* for the next launch */

static cudaError_t outcome(bool failure, cudaError_t error) {
    return failure ? last_error = error : cudaSuccess;
}

#define USUALLY_WORKS                                                                              \
    if (FAILS)                                                                                     \
    return outcome(true, cudaErrorUnknown)

/* On a thread without a context, the runtime starts that of device 0. */
static void need_context(void) {
    fake.started |= !fake.contexts;
}

static void use(cudaStream_t stream) {
    need_context();
    obeys(stream->device == fake.current_device, "a stream's device must be current");
}

cudaError_t cudaGetLastError(void) {
    const cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    return "a made-up error";
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = fake.cuda_version ? fake.cuda_version : CUDART_VERSION;
    return cudaSuccess;
}

/* ---- Devices ---- */

cudaError_t cudaGetDeviceCount(int *count) {
    USUALLY_WORKS;
    *count = DEVICES;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    USUALLY_WORKS;
    *device = fake.current_device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    USUALLY_WORKS;
    *properties = (struct cudaDeviceProp){
        .name = "Fake", .major = capability_of(device) / 10, .minor = capability_of(device) % 10};
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    USUALLY_WORKS;
    *value = which == cudaDevAttrMultiProcessorCount      ? devices[device].multiprocessors
             : which == cudaDevAttrComputeCapabilityMajor ? capability_of(device) / 10
             : which == cudaDevAttrComputeCapabilityMinor ? capability_of(device) % 10
                                                          : devices[device].shared_bytes;
    return cudaSuccess;
}

/* ---- Contexts, of which the host has none ---- */

struct CUctx_st {
    int device;
};

static struct CUctx_st primary[DEVICES] = {{0}, {1}};

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    if (FAILS)
        return CUDA_ERROR_OUT_OF_MEMORY;
    fake.started |= 1U << device;
    *context = &primary[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = fake.contexts ? &primary[fake.current_device] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    obeys(fake.contexts > 0, "only a current context is asked for its device");
    *device = fake.current_device;
    return fake.contexts ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    if (FAILS)
        return CUDA_ERROR_UNKNOWN;
    obeys(!fake.contexts++, "one context is enough");
    fake.current_device = context->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    cuCtxGetCurrent(context);
    obeys(fake.contexts-- > 0, "only a context that was pushed is popped");
    fake.current_device = 0;
    return CUDA_SUCCESS;
}

/* ---- Memory, which has addresses but no bytes ---- */

cudaError_t cudaMalloc(void **data, size_t bytes) {
    need_context();
    static uintptr_t next = (uintptr_t)1 << 48;
    if (FAILS)
        return outcome(true, cudaErrorMemoryAllocation);
    *data = (void *)next; /* NOLINT(performance-no-int-to-ptr) */
    next += (bytes + 255) / 256 * 256;
    obeys(fake.current_device == streaming_device, "memory belongs on the context's device");
    fake.alive++;
    return cudaSuccess;
}

cudaError_t cudaFree(void *data) {
    need_context();
    fake.alive--;
    return outcome(FAILS, cudaErrorUnknown);
}

cudaError_t cudaHostAlloc(void **data, size_t bytes, unsigned flags) {
    need_context();
    if (FAILS)
        return outcome(true, cudaErrorMemoryAllocation);
    *data = new_object(bytes);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *data) {
    need_context();
    delete_object(data);
    return outcome(FAILS, cudaErrorUnknown);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    USUALLY_WORKS;
    use(stream);
    if (kind == cudaMemcpyDeviceToHost)
        memset(to, 0, bytes);
    return cudaSuccess;
}

/* ---- Streams ---- */

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    need_context();
    USUALLY_WORKS;
    *stream = new_object(sizeof **stream);
    (*stream)->device = streaming_device = fake.current_device;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    delete_object(stream);
    return outcome(FAILS, cudaErrorUnknown);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    need_context();
    *status = cudaStreamCaptureStatusInvalidated; /* unspecified after a failure */
    USUALLY_WORKS;
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    need_context();
    return outcome(FAILS, cudaErrorLaunchFailure);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    return cudaSuccess;
}

/* ---- Launches ---- */

typedef struct {
    const void *stub;
    const char *name;
    bool launched;
} instance;

static instance kernels[MAX_KERNELS];
static int kernel_count;

int forget_launches(void (*note_unlaunched)(const char *name)) {
    for (instance *k = kernels; k < kernels + kernel_count; k++) {
        if (!k->launched && note_unlaunched)
            note_unlaunched(k->name);
        k->launched = false;
    }
    return kernel_count;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    need_context();
    USUALLY_WORKS;
    *attributes = (struct cudaFuncAttributes){.maxDynamicSharedSizeBytes = USUAL_SHARED_BYTES};
    return cudaSuccess;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *data, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    obeys((uintptr_t)map % 64 == 0 && (uintptr_t)data % 16 == 0, "a tensor map is aligned");
    for (uint32_t axis = 0; axis < rank; axis++)
        obeys(sizes[axis] - 1 <= UINT32_MAX &&
                  (!axis || (strides[axis - 1] % 16 == 0 && !(strides[axis - 1] >> 40))),
              "a tensor map has sizes from 1 to 2^32, and strides of whole 16 bytes under 2^40");
    return CUDA_SUCCESS;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, enum cudaFuncAttribute which, int value) {
    USUALLY_WORKS;
    allowed_shared_bytes = (size_t)value;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *kernel, void **arguments) {
    const size_t allowed = allowed_shared_bytes ? allowed_shared_bytes : USUAL_SHARED_BYTES;
    const dim3 grid = c->gridDim;
    allowed_shared_bytes = 0;
    USUALLY_WORKS;
    use(c->stream);
    fake.launches++;
    for (instance *k = kernels; k < kernels + kernel_count; k++)
        k->launched |= k->stub == kernel;
    obeys(grid.x - 1 < INT32_MAX && grid.y - 1 < 65535 && grid.z - 1 < 65535,
          "a grid has from 1 to 2^31 - 1 by 65535 by 65535 blocks");
    obeys(c->blockDim.x * c->blockDim.y * c->blockDim.z - 1 < 1024,
          "a block has up to 1024 threads");
    obeys(c->dynamicSmemBytes <= (size_t)devices[fake.current_device].shared_bytes,
          "shared memory must fit the device");
    trace((uintptr_t)kernel + (uint64_t)grid.x * grid.y * grid.z);
    return outcome(c->dynamicSmemBytes > allowed, cudaErrorInvalidValue);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    pushed = (cudaLaunchConfig_t){grid, block, shared, stream, NULL, 0};
    return 0;
}

/* What was pushed stays here, for the launch. */
cudaError_t __cudaPopCallConfiguration(void) {
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *stub) {
    *kernel = stub;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *kernel) {
    return cudaLaunchKernelExC(&pushed, kernel, NULL);
}

void *__cudaRegisterFatBinary(void *binary) {
    return binary;
}

void __cudaRegisterFatBinaryEnd(void) {}

void __cudaRegisterFunction(void *binary, const void *stub, const char *name) {
    if (obeys(kernel_count < MAX_KERNELS, "the fake has room for every kernel"))
        kernels[kernel_count++] = (instance){stub, name, false};
}

void __cudaUnregisterFatBinary(void) {}

/* NOLINTEND(bugprone-reserved-identifier, misc-unused-parameters) */
