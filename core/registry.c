/* The only place where core names a backend. */
#include "core/devices.h"

extern const backend cuda_backend, opencl_backend, cpu_backend, reference_backend;

#ifndef LINREC_WITH_CUDA
static lr_status without_cuda(int *devices) {
    *devices = 0;
    return FAIL(LR_ERROR_UNAVAILABLE, "this build has no CUDA; " CUDA_ADVICE);
}

const backend cuda_backend = {.name = "cuda", .memory = LR_MEMORY_CUDA, .count = without_cuda};
#endif

#ifndef LINREC_WITH_OPENCL
static lr_status without_opencl(int *devices) {
    *devices = 0;
    return FAIL(LR_ERROR_UNAVAILABLE, "this build has no OpenCL; install its headers (Debian: "
                                      "opencl-c-headers) and build again");
}

const backend opencl_backend = {
    .name = "opencl", .memory = LR_MEMORY_OPENCL, .count = without_opencl};
#endif

const backend *const backends[] = {&cuda_backend, &opencl_backend, &cpu_backend, &reference_backend,
                                   NULL};
