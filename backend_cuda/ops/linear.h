/* What the host code of `linear` shares with cuBLAS's caller and with its own kernels. */
#ifndef BACKEND_CUDA_OPS_LINEAR_H
#define BACKEND_CUDA_OPS_LINEAR_H

#include "backend_cuda/runtime/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    view codes;
    view scale; /* which may be absent */
    int32_t rows;
    int32_t columns;
    int32_t block_rows;
    int32_t block_columns;
} quantised_weight;

/* The streaming kernel applies one scale to each step of a warp along a row. */
enum { STREAM_STEP = 128 };

typedef struct {
    quantised_weight weight;
    view x;
    view bias;
    view out;
    int32_t tokens;
    int32_t time;
    int32_t multiprocessors;
} stream_call;

/* The rows of x and of the codes must be aligned to 16 bytes, and have a multiple of 16 inputs. */
cudaError_t launch_linear_stream(const stream_call *c, cudaStream_t stream);

/* The alpha and beta of a GEMM, in device memory. */
typedef struct {
    float alpha;
    float beta;
} gemm_factors;

/* Chooses an alpha such that every element of the weight, divided by it, fits f16. */
cudaError_t launch_find_alpha(const quantised_weight *w, gemm_factors *factors,
                              cudaStream_t stream);

/* Fills a panel with the weight's rows from `first` on, divided by alpha if `factors` is set. */
cudaError_t launch_widen(const quantised_weight *w, int64_t first, const gemm_factors *factors,
                         view panel, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
