// The strided copy, which also converts types. A thread moves one element at a time, in the order
// of the logical axes. An absent source is zeros.
#include "backend_cuda/common/copy.h"
#include "backend_cuda/primitives/element.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int MAX_BLOCKS = 1 << 16;

DEVICE void copy_element(const lr_tensor &to, int64_t to_at, const lr_tensor &from,
                         int64_t from_at) {
    char *target = static_cast<char *>(to.data) + to.offset;
    const char *source = static_cast<const char *>(from.data) + from.offset;
    if (to.dtype == LR_BYTE || is_quantised(to.dtype)) {
        target[to_at] = source[from_at];
    } else if (to.dtype == LR_I32 || to.dtype == LR_I64) {
        const int64_t index = from.dtype == LR_I32
                                  ? reinterpret_cast<const int32_t *>(source)[from_at]
                                  : reinterpret_cast<const int64_t *>(source)[from_at];
        if (to.dtype == LR_I64)
            reinterpret_cast<int64_t *>(target)[to_at] = index;
        else // saturating, so that a bad slot stays bad
            reinterpret_cast<int32_t *>(target)[to_at] =
                int32_t(max64(min64(index, INT32_MAX), INT32_MIN));
    } else if (to.dtype == from.dtype && to.dtype != LR_F32) {
        reinterpret_cast<uint16_t *>(target)[to_at] =
            reinterpret_cast<const uint16_t *>(source)[from_at];
    } else {
        store_float(target + to_at * float_bytes(to.dtype), to.dtype,
                    load_float(source + from_at * float_bytes(from.dtype), from.dtype));
    }
}

__global__ void copy_kernel(const __grid_constant__ lr_tensor to,
                            const __grid_constant__ lr_tensor from, int64_t elements) {
    const int64_t stride = int64_t(gridDim.x) * THREADS;
    for (int64_t i = int64_t(blockIdx.x) * THREADS + threadIdx.x; i < elements; i += stride) {
        int64_t to_at = 0;
        int64_t from_at = 0;
        int64_t rest = i;
        for (int axis = to.rank - 1; axis >= 0; axis--) {
            to_at += rest % to.shape[axis] * to.strides[axis];
            from_at += rest % to.shape[axis] * from.strides[axis];
            rest /= to.shape[axis];
        }
        copy_element(to, to_at, from, from_at);
    }
}

} // namespace

cudaError_t launch_copy(const lr_tensor *to, const lr_tensor *from, cudaStream_t stream) {
    const int64_t elements = lr_tensor_elements(to);
    const auto blocks = unsigned(min64(ceil_div(elements, THREADS), MAX_BLOCKS));
    return launch(copy_kernel, blocks, THREADS, 0, stream, *to, *from, elements);
}
