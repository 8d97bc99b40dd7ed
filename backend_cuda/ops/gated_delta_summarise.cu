// Summarise: what a segment does to any state, so that a sequence can be split in time exactly.
//
// A segment maps S to M S + N. Its walk from S = 0 gives N, and the same walk on further columns,
// which start as the identity and see v = 0, gives M. A sequence's first segment has its real
// start, so it gives its end state and needs no M. In that place it keeps a copy of the start, as
// the walk of the last segment may overwrite the pool before that of the first has read it.
//
// A block takes COLUMNS columns of [N | M] of one head, in strips of 16, and every thread loads. It
// reads k, its columns of v and the coefficients once.
#include "backend_cuda/ops/gated_delta_steps.cuh"

namespace {

constexpr int WARPS = 8; // two to a scheduler, so that one converts while the other multiplies
constexpr int THREADS = WARPS * WARP;
constexpr int STAGES = DELTA_SUMMARY_STAGES;

// Two strips share each fragment of K where the registers allow, which halves the shared loads.
__host__ __device__ constexpr int strips_for(int keys) {
    return keys == 128 ? 2 : 1;
}

template <int KEYS>
using Stage = StateStage<KEYS, WARPS * strips_for(KEYS) * BLOCK>;

template <class T, int KEYS>
__global__ void __launch_bounds__(THREADS, 1)
    summarise_kernel(const __grid_constant__ delta_call c) {
    constexpr int STRIPS = strips_for(KEYS);
    constexpr int COLUMNS = WARPS * STRIPS * BLOCK;
    extern __shared__ __align__(128) char memory[];
    auto *stages = reinterpret_cast<Stage<KEYS> *>(memory);
    if (blockIdx.z >= counts_of(c.sequences, c.work).summaries)
        return;
    const segment piece = segment_at(c.sequences, c.work, true, blockIdx.z);
    const Leg leg = Leg::of<CHUNK>(piece, int(blockIdx.y), int(blockIdx.x) * COLUMNS);
    if (leg.first_column >= summary_width(c, piece))
        return;
    Loader<T, KEYS, COLUMNS, THREADS, false> loader(c, leg, int(threadIdx.x));
    loader.start(0, stages[0]);

    const int strip = warp_index() * STRIPS;
    StateWarp<T, KEYS, STRIPS> warp;
    if (piece.first) {
        load_state(warp.state, in_pool(c, leg, c.state_in, c.sequences.slots_in, piece.sequence), 0,
                   strip * BLOCK);
        move_whole<true>(warp.state, in_summary(c, leg, piece.summary, true), 0, strip * BLOCK);
    } else {
        UNROLLED (m, STRIPS)
            set_identity(warp.state[m], leg.first_column + (strip + m) * BLOCK - c.summary_columns);
    }

    const auto keep = [](int, int, const auto &) {};
    for (int chunk = 0; chunk < leg.chunks; chunk++) {
        await_copies<0>();
        __syncthreads();
        loader.start(chunk + 1, stages[(chunk + 1) % STAGES]);
        Accumulator recalled[STRIPS][CHUNK_BLOCKS] = {};
        warp.recall(stages[chunk % STAGES], recalled, keep);
        warp.advance(stages[chunk % STAGES], strip, recalled, keep);
    }
    move_whole<true>(warp.state, summary_end(c, leg, piece), 0, strip * BLOCK);
}

} // namespace

block_needs delta_summary_needs(int keys) {
    return with_keys(keys, [](auto padded) {
        return block_needs{WARPS * strips_for(padded) * BLOCK, sizeof(Stage<padded>), 0,
                           0.6F + 0.011F * padded * strips_for(padded)};
    });
}

// Sequences are split only if their heads are fewer than the multiprocessors, so the grid fits.
cudaError_t launch_delta_summarise(const delta_call *call, cudaStream_t stream) {
    const schedule &work = call->work;
    const int64_t summaries =
        call->sequences.bounds ? work.pacing.most_summaries : work.known.summaries;
    const dim3 grid(work.pacing.summary.slices, call->heads, unsigned(summaries));
    return with_instance(*call, [&](auto type, auto keys) {
        return launch(summarise_kernel<decltype(type), keys>, grid, THREADS,
                      STAGES * sizeof(Stage<keys>), stream, *call);
    });
}
