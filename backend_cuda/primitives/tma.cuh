// Hopper's tensor memory accelerator (TMA), with which one thread moves a panel of an activation
// [batch, time, heads, columns]. It loads zeros for whatever lies outside the tensor, and stores
// nothing there.
#ifndef BACKEND_CUDA_PRIMITIVES_TMA_CUH
#define BACKEND_CUDA_PRIMITIVES_TMA_CUH

#include "backend_cuda/primitives/wgmma.cuh"
#include "backend_cuda/runtime/driver.h"

// The coordinates of a panel's first element.
struct Corner {
    int column;
    int head;
    int token;
    int row;
};

class TensorMap {
    CUtensorMap bits = {};

  public:
    // Encodes the map of a 16-bit tensor. Returns false if TMA cannot address it, as with rows that
    // are not aligned to 16 bytes.
    bool describe(const view &tensor, int64_t time, int heads, int columns) {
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
               cuda_driver.cuTensorMapEncodeTiled(
                   &bits, CU_TENSOR_MAP_DATA_TYPE_UINT16, COUNT_OF(sizes), tensor.data, sizes,
                   strides, BOX, STEPS, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
    }

    DEVICE void prefetch() const {
        asm volatile("prefetch.tensormap [%0];" ::"l"(&bits));
    }

    // Starts loading `count` panels that lie side by side.
    DEVICE void load(Panel *to, int count, const Corner &at, Mbarrier &arrived) const {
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

// Starts a bulk copy of contiguous bytes, which must be aligned to PIECE.
DEVICE void tma_load_bytes(void *to, const void *from, int bytes, Mbarrier &arrived) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(&arrived))
                 : "memory");
}

// Has L2 fetch contiguous bytes, which must be aligned to PIECE.
DEVICE void tma_prefetch_bytes(const void *from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Waits until the panels that this thread has stored may be overwritten.
DEVICE void wait_tma_stores() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

#endif
