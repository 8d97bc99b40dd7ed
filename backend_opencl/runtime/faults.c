/* The buffer in which kernels record a bad index (core/index_fault.h).
 *
 * The buffer wraps host memory. A device that shares that memory writes straight to it, so every
 * call can look at no cost. Any other device keeps its own copy. That copy is read at every wait,
 * and also in the background now and then, for programs that never wait through the library. */
#include "backend_opencl/runtime/device.h"

#include <string.h>

enum {
    PAGE_BYTES = 4096,       /* Intel's devices share only aligned pages */
    CALLS_PER_READING = 256, /* so that the readings cost far less than the smallest calls do */
};

struct fault_words {
    _Alignas(PAGE_BYTES) volatile uint64_t shared;
    _Alignas(PAGE_BYTES) volatile uint64_t read;
};

/* Kernels and readings may still be queued when the context is destroyed. */
static void CL_CALLBACK free_words(cl_mem buffer, void *words) {
    (void)buffer;
    free_aligned(words);
}

static lr_status clear_word(const opencl_device *d, void *queue) {
    static const uint64_t none = 0;
    return opencl_checked(
        cl.EnqueueWriteBuffer(queue, d->faults, CL_FALSE, 0, sizeof none, &none, 0, NULL, NULL),
        "write a buffer");
}

/* The word starts as 0 on the host. It is also written, since Oclgrind knows only of such writes.
 */
lr_status open_faults(opencl_device *d) {
    struct fault_words *words = allocate_aligned(PAGE_BYTES, sizeof *words);
    if (!words)
        return FAIL(LR_ERROR_MEMORY, "no memory for a device");
    memset(words, 0, sizeof *words);
    cl_int error;
    d->faults = cl.CreateBuffer(d->context, CL_MEM_READ_WRITE | CL_MEM_USE_HOST_PTR, PAGE_BYTES,
                                words, &error);
    if (d->faults)
        error = cl.SetMemObjectDestructorCallback(d->faults, free_words, words);
    if (error == CL_SUCCESS)
        d->fault_words = words;
    else
        free_aligned(words);
    TRY(opencl_checked(error, "allocate a buffer"));
    return clear_word(d, d->base.queue);
}

lr_status opencl_take_fault(device *base, void *queue, bool waited, uint64_t *fault) {
    opencl_device *d = (opencl_device *)base;
    struct fault_words *words = d->fault_words;
    if (waited || ++d->calls % CALLS_PER_READING == 0)
        TRY(opencl_checked(cl.EnqueueReadBuffer(queue, d->faults, waited, 0, sizeof words->read,
                                                (void *)&words->read, 0, NULL, NULL),
                           "read a buffer"));
    *fault = words->shared ? words->shared : words->read;
    if (!*fault)
        return LR_OK;
    words->shared = words->read = 0;
    return clear_word(d, queue);
}
