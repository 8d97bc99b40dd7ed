// Writes indices from the host by passing them as kernel arguments. Unlike a copy from pageable
// memory, a launch never waits for the stream, and the host may change its values as soon as the
// launch returns.
#include "backend_cuda/common/copy.h"
#include "backend_cuda/primitives/element.cuh"

#include <cstring>

namespace {

constexpr int MOST = 480; // fits the 4 KiB that a kernel's arguments may have

struct Values {
    int64_t of[MOST];
};

__global__ void upload_kernel(int64_t *to, const __grid_constant__ Values values) {
    to[threadIdx.x] = values.of[threadIdx.x];
}

} // namespace

cudaError_t launch_upload(int64_t *to, const int64_t *from, int64_t count, cudaStream_t stream) {
    for (int64_t first = 0; first < count; first += MOST) {
        const int part = int(min64(count - first, MOST));
        Values values = {};
        memcpy(values.of, from + first, part * sizeof *from);
        CUDA_TRY(launch(upload_kernel, 1, part, 0, stream, to + first, values));
    }
    return cudaSuccess;
}
