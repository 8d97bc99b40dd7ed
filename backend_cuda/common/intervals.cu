// Cuts sequences into the intervals of core/rounds.h. A thread takes one sequence.
#include "backend_cuda/common/tables.cuh"
#include "core/families/intervals.h"

namespace {

constexpr int THREADS = 128;

__global__ void __launch_bounds__(THREADS)
    cut_kernel(const __grid_constant__ device_tables t, interval *intervals, int64_t rounds,
               bool drafts_first) {
    const int64_t sequence = block_index() * THREADS + threadIdx.x;
    if (sequence <= t.of.size.sequences)
        report_fault(t, sequence, cut_sequence(&t.of, sequence, intervals, rounds, drafts_first));
}

} // namespace

cudaError_t launch_cut_sequences(const device_tables *t, void *intervals, int64_t rounds,
                                 bool drafts_first, cudaStream_t stream) {
    return launch(cut_kernel, grid_of(t->of.size.sequences / THREADS + 1), THREADS, 0, stream, *t,
                  static_cast<interval *>(intervals), rounds, drafts_first);
}
