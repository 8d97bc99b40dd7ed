// Adds up partial gradients in a fixed order, so that no kernel needs float atomics and every run
// gives the same bits.
//
// A block owns adjacent elements of one row. When there are many parts, each of its warps takes
// every WAYS-th part of the same 32 elements. If that gives too few blocks, as with a narrow norm's
// weight, a first launch shares the parts out as well, and leaves its sums in the first of them.
// Most sums are too small to fill the device, so a launch takes all of an op's side by side.
#include "backend_cuda/common/partial_sums.h"
#include "backend_cuda/primitives/element.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int MANY_WAYS = THREADS / WARP;
constexpr int MANY_PARTS = 32;
// These set the order of the sums, so they do not depend on the device.
constexpr int ENOUGH_BLOCKS = 512;
constexpr int SHARE_PARTS = 128; // the fewest that are worth a block of the first launch

int64_t count_blocks(const partial_sums &f, int ways) {
    return ceil_div(f.length, THREADS / ways) * f.groups * f.rows;
}

// The sums of one launch, each of which has a range of its blocks.
struct SumList {
    struct Entry {
        partial_sums sums;
        int64_t end; // of its blocks
        int ways;
        int shares;
    } entries[MOST_PARTIAL_SUMS];
    int count = 0;

    void add(const partial_sums &f, int ways, int shares) {
        entries[count] = {f, blocks() + count_blocks(f, ways) * shares, ways, shares};
        count++;
    }

    int64_t blocks() const {
        return count ? entries[count - 1].end : 0;
    }
};

template <int WAYS>
DEVICE void add_parts(const partial_sums &f, int64_t block, int shares) {
    constexpr int WIDTH = THREADS / WAYS;
    __shared__ float sums[WAYS][WIDTH];
    const int way = int(threadIdx.x / WIDTH);
    const int column = int(threadIdx.x % WIDTH);
    const int64_t share = block % shares;
    const int64_t row = block / shares % f.rows;
    const int64_t rest = block / shares / f.rows;
    const int64_t group = rest % f.groups;
    const int64_t i = rest / f.groups * WIDTH + column;
    pdl_wait();
    if (!holds(f.condition))
        return;
    const bool wanted = f.first ? i >= *f.first && i < *f.end : i < f.length;

    float *parts = f.parts + group * f.group_pitch + row * f.length + i;
    float sum = 0;
#pragma unroll 8
    for (int64_t part = share + way * shares; wanted && part < f.count; part += WAYS * shares)
        sum += parts[part * f.part_pitch];
    if constexpr (WAYS > 1) {
        sums[way][column] = sum;
        __syncthreads();
        UNROLLED (other, WAYS - 1)
            sum += sums[other + 1][column];
    }
    if (!wanted || way)
        return;
    if (shares > 1)
        parts[share * f.part_pitch] = sum;
    else
        store_float(element_at(f.to, i / f.time, i % f.time, group, row), f.to.dtype, sum);
}

__global__ void __launch_bounds__(THREADS)
    partial_sums_kernel(const __grid_constant__ SumList list) {
    pdl_trigger();
    int64_t first = 0;
#pragma unroll 1
    for (int n = 0; n < list.count; first = list.entries[n++].end) {
        const SumList::Entry &own = list.entries[n];
        if (block_index() < own.end)
            return own.ways > 1 ? add_parts<MANY_WAYS>(own.sums, block_index() - first, own.shares)
                                : add_parts<1>(own.sums, block_index() - first, 1);
    }
}

cudaError_t launch_list(const SumList &list, cudaStream_t stream) {
    return list.count ? launch_dependent(partial_sums_kernel, grid_of(list.blocks()), THREADS, 0,
                                         stream, list)
                      : cudaSuccess;
}

} // namespace

cudaError_t launch_partial_sums(const partial_sums *list, int count, cudaStream_t stream) {
    SumList first;
    SumList last;
    for (int n = 0; n < count; n++) {
        partial_sums f = list[n];
        if (!f.to.dtype || !f.length)
            continue;
        const int64_t shares =
            min64(ENOUGH_BLOCKS / count_blocks(f, MANY_WAYS), f.count / SHARE_PARTS);
        if (shares > 1) {
            first.add(f, MANY_WAYS, int(shares));
            f.count = shares;
        }
        last.add(f, f.count >= MANY_PARTS ? MANY_WAYS : 1, 1);
    }
    CUDA_TRY(launch_list(first, stream));
    return launch_list(last, stream);
}
