/* The GEMM of `linear`, by cuBLAS. */
#ifndef BACKEND_CUDA_OPS_LINEAR_CUBLAS_H
#define BACKEND_CUDA_OPS_LINEAR_CUBLAS_H

#include "backend_cuda/ops/linear.h"
#include "backend_cuda/runtime/cublas.h"

#include <linrec/ops.h>

enum { GEMM_SCRATCH_BYTES = 4 << 20 }; /* for GEMMs that use split-K */

/* Returns whether cuBLAS can take a tensor [batch, time, columns] or [rows, columns] as it is. */
bool is_matrix(const lr_tensor *tensor);

typedef struct {
    lr_linear_args args;         /* whose bias is aligned, dense and of out's type */
    const gemm_factors *factors; /* if null, they are 1 and 0 */
    void *scratch;
    cudaStream_t stream;
} gemm;

cublasStatus_t enqueue_gemm(cublas *lt, const gemm *g);

#endif
