/* The backend's copies. */
#ifndef BACKEND_CUDA_COMMON_COPY_H
#define BACKEND_CUDA_COMMON_COPY_H

#include "backend_cuda/runtime/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

cudaError_t launch_copy(const lr_tensor *to, const lr_tensor *from, cudaStream_t stream);
cudaError_t launch_upload(int64_t *to, const int64_t *from, int64_t count, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
