/* What host code, which is C, shares with the launchers in .cu files. A launcher only enqueues. */
#ifndef BACKEND_CUDA_RUNTIME_LAUNCH_H
#define BACKEND_CUDA_RUNTIME_LAUNCH_H

#include "backend_cuda/runtime/view.h"

#include <cuda_runtime_api.h>

#define CUDA_TRY(call)                                                                             \
    do {                                                                                           \
        const cudaError_t tried = (call);                                                          \
        if (tried != cudaSuccess)                                                                  \
            return tried;                                                                          \
    } while (0)

/* A conditional kernel does nothing unless an earlier kernel has left the flag as wanted. */
typedef struct {
    const int32_t *flag; /* if null, the kernel always runs */
    bool wanted;
} condition;

/* The shared memory that the kernels for sm_90a need. */
enum { SM90A_SHARED_BYTES = 227 * 1024 };

#endif
