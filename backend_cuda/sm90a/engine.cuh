// Hopper's copy engine, with which one thread moves a panel of an activation [batch, time, heads,
// columns]. It loads zeros for what lies outside the tensor, and stores nothing there.
#ifndef BACKEND_CUDA_SM90A_ENGINE_CUH
#define BACKEND_CUDA_SM90A_ENGINE_CUH

#include "backend_cuda/sm90a/warpgroup.cuh"

#include <cudaTypedefs.h>

// A panel's first element.
struct Corner {
    int column;
    int head;
    int token;
    int row;
};

class TensorMap {
    CUtensorMap bits = {};

  public:
    using Encoder = PFN_cuTensorMapEncodeTiled_v12000;

    static cudaError_t find_encoder(Encoder &encode) {
        return cudaGetDriverEntryPointByVersion(
            "cuTensorMapEncodeTiled", reinterpret_cast<void **>(&encode), 12000, cudaEnableDefault);
    }

    // False if the engine cannot reach the tensor, whose elements have 16 bits.
    bool describe(Encoder encode, const view &tensor, int64_t time, int heads, int columns) {
        constexpr int64_t MOST_STRIDE = int64_t(1) << 40;
        constexpr cuuint32_t BOX[] = {PANEL, 1, PANEL, 1};
        constexpr cuuint32_t STEPS[] = {1, 1, 1, 1};
        const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(heads), cuuint64_t(time),
                                    cuuint64_t(tensor.rows)};
        cuuint64_t strides[3];
        for (int axis = 1; axis < COUNT_OF(sizes); axis++) {
            const int64_t bytes = sizes[axis] > 1 ? 2 * tensor.strides[3 - axis] : PIECE;
            if (bytes <= 0 || bytes >= MOST_STRIDE || sizes[axis] > INT32_MAX)
                return false;
            strides[axis - 1] = bytes;
        }
        return tensor.alignment == PIECE &&
               encode(&bits, CU_TENSOR_MAP_DATA_TYPE_UINT16, COUNT_OF(sizes), tensor.data, sizes,
                      strides, BOX, STEPS, CU_TENSOR_MAP_INTERLEAVE_NONE,
                      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
    }

    // Into `count` panels side by side.
    DEVICE void load(Panel *to, int count, const Corner &at, Signal &arrived) const {
        arrived.expect_bytes(count * int(sizeof(Panel)));
        for (int i = 0; i < count; i++)
            asm volatile(
                "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to + i)),
                "l"(&bits), "r"(at.column + i * PANEL), "r"(at.head), "r"(at.token), "r"(at.row),
                "r"(shared_address(&arrived))
                : "memory");
    }

    DEVICE void store(const Panel *from, int count, const Corner &at) const {
        for (int i = 0; i < count; i++)
            asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group"
                         " [%1, {%2, %3, %4, %5}], [%0];" ::"r"(shared_address(from + i)),
                         "l"(&bits), "r"(at.column + i * PANEL), "r"(at.head), "r"(at.token),
                         "r"(at.row)
                         : "memory");
        asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }
};

// Bytes that lie together, and are aligned to PIECE.
DEVICE void load_bytes(void *to, const void *from, int bytes, Signal &arrived) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(&arrived))
                 : "memory");
}

// Until the panels that this thread has stored may be overwritten.
DEVICE void await_stores() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

#endif
