/* The few functions of CUDA's driver that its runtime does not offer. They are looked up by name,
 * so that the library loads where there is no driver. */
#ifndef BACKEND_CUDA_RUNTIME_DRIVER_H
#define BACKEND_CUDA_RUNTIME_DRIVER_H

#include <cuda.h>
#include <linrec/linrec.h>

#ifdef __cplusplus
extern "C" {
#endif

#define DRIVER_FUNCTIONS(X)                                                                        \
    X(cuCtxGetCurrent)                                                                             \
    X(cuCtxGetDevice)                                                                              \
    X(cuCtxPopCurrent) X(cuCtxPushCurrent) X(cuDevicePrimaryCtxRetain) X(cuTensorMapEncodeTiled)

#define DRIVER_MEMBER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
typedef struct {
    DRIVER_FUNCTIONS(DRIVER_MEMBER)
} driver_functions;

/* This is filled in once load_cuda_driver has succeeded, which is before any device opens. */
extern driver_functions cuda_driver;

lr_status load_cuda_driver(void);

#ifdef __cplusplus
}
#endif
#endif
