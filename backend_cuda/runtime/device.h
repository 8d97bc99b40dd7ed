/* An open CUDA device, and the entries of core's `backend` that manage devices, streams and memory.
 */
#ifndef BACKEND_CUDA_RUNTIME_DEVICE_H
#define BACKEND_CUDA_RUNTIME_DEVICE_H

#include "backend_cuda/runtime/driver.h"
#include "backend_cuda/runtime/launch.h"
#include "core/backend.h"

typedef struct {
    device base;
    CUcontext context;
    int multiprocessors;
    int block_shared_bytes; /* the most that a block may have */
    bool sm90a;             /* the kernels for sm_90a may run */
    uint64_t *fault; /* the word of core/index_fault.h, in host memory that kernels can write */
    struct cublas *cublas; /* NULL until an op needs it */
} cuda_device;

static inline const cuda_device *device_of(const job *j) {
    return (const cuda_device *)j->device;
}

/* A pass returns this if it has set the error message itself. */
#define CUDA_ERROR_REPORTED cudaErrorApiFailureBase

/* What entering a device has changed. Entering makes a context of the device current, unless one
 * is already, and lets this thread allocate while a graph is being captured. */
typedef struct {
    bool pushed;
    enum cudaStreamCaptureMode mode;
} device_guard;

lr_status cuda_enter(const device *d, device_guard *guard);

/* Restores the thread's context. Returns the status of `error`, or else that of the restoring. */
lr_status cuda_leave(device_guard *guard, cudaError_t error, const char *doing);

lr_status cuda_count(int *devices);
void cuda_summarize(int index, device_summary *summary);
lr_status cuda_open(int index, const lr_context_options *options, device **opened);
void cuda_close(device *d);
lr_status cuda_allocate(device *d, int64_t bytes, void **data);
void cuda_release(device *d, void *data);
lr_status cuda_transfer(device *d, void *queue, const lr_tensor *to, const lr_tensor *from);
lr_status cuda_take_fault(device *d, void *queue, bool waited, uint64_t *fault);
lr_status cuda_synchronize(device *d, void *queue);
bool cuda_capturing(device *d, void *queue);

#endif
