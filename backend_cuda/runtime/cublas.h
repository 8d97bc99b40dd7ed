/* cuBLAS, through its Lt interface, which keeps no stream or workspace of its own. It is opened
 * when a device first needs it, so that everything else runs without it. */
#ifndef BACKEND_CUDA_RUNTIME_CUBLAS_H
#define BACKEND_CUDA_RUNTIME_CUBLAS_H

#include <cublasLt.h>
#include <linrec/linrec.h>

#define CUBLAS_FUNCTIONS(X)                                                                        \
    X(Create)                                                                                      \
    X(Destroy)                                                                                     \
    X(GetStatusString)                                                                             \
    X(Matmul)                                                                                      \
    X(MatmulAlgoGetHeuristic)                                                                      \
    X(MatmulDescInit_internal)                                                                     \
    X(MatmulDescSetAttribute)                                                                      \
    X(MatmulPreferenceInit_internal) X(MatmulPreferenceSetAttribute) X(MatrixLayoutInit_internal)

#define CUBLAS_MEMBER(name) __typeof__(cublasLt##name) *name;
typedef struct cublas {
    CUBLAS_FUNCTIONS(CUBLAS_MEMBER)
    cublasLtHandle_t handle; /* NULL until the first GEMM */
} cublas;

/* Loads cuBLAS into `*library`, unless that is set already. */
lr_status cublas_open(cublas **library);

/* `library` may be NULL. */
void cublas_close(cublas *library);

#endif
