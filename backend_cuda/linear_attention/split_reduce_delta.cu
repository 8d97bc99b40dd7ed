// The delta rule's split reduction: finds what a segment does to any state, so that a sequence can
// be split in time exactly.
//
// A segment maps S to M S + N, and the pair is its summary. A state pass from S = 0 gives N. The
// same pass gives M on further columns, which start as the identity and see v = 0. A sequence's
// first segment knows its start state, so it yields its end state and needs no M. In M's place it
// keeps a copy of the start state, because the last segment's state pass may overwrite the pool
// before the first segment's has read it.
//
// A block takes COLUMNS columns of [N | M] of one head, in strips of 16, and every thread also
// loads. It reads k, its columns of v and the coefficients once. It has two pipeline stages, or one
// where no more fit.
#include "backend_cuda/linear_attention/state_delta.cuh"

namespace {

// Two warps share a scheduler, so that one converts while the other multiplies.
constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int COLUMNS = WARPS * BLOCK;

template <int KEYS>
using Stage = StateStage<KEYS, COLUMNS>;

template <class T, int KEYS>
__global__ void __launch_bounds__(THREADS, 1)
    reduce_kernel(const __grid_constant__ attention_call c) {
    extern __shared__ __align__(128) char memory[];
    auto *stages = reinterpret_cast<Stage<KEYS> *>(memory);
    if (blockIdx.z >= counts_of(c.sequences, c.work).summaries)
        return;
    const scheduled_segment segment = segment_at(c.sequences, c.work, true, blockIdx.z);
    const WorkTile work_tile =
        WorkTile::of<CHUNK>(segment, int(blockIdx.y), int(blockIdx.x) * COLUMNS);
    if (work_tile.first_column >= summary_width(c, segment))
        return;
    Loader<T, KEYS, COLUMNS, THREADS, false> loader(c, work_tile, int(threadIdx.x));
    if (c.stages > 1)
        loader.start(0, stages[0]);

    const int strip = warp_index();
    StateWarp<T, KEYS, 1> warp;
    if (segment.first) {
        load_state(warp.state,
                   in_pool(c, work_tile, c.args.state_in, c.sequences.slots_in, segment.sequence),
                   0, strip * BLOCK);
        move_whole<true>(warp.state, in_summary(c, work_tile, segment.summary, true), 0,
                         strip * BLOCK);
    } else {
        set_identity(warp.state[0], work_tile.first_column + strip * BLOCK - c.summary_columns);
    }

    const auto keep = [](int, int, const auto &) {};
    for (int chunk = 0; chunk < work_tile.chunks; chunk++) {
        wait_copies<0>();
        __syncthreads();
        loader.start(chunk + c.stages - 1, stages[(chunk + 1) & (c.stages - 1)]);
        if (c.stages == 1) {
            wait_copies<0>();
            __syncthreads();
        }
        const Stage<KEYS> &stage = stages[chunk & (c.stages - 1)];
        Accumulator recalled[1][CHUNK_BLOCKS] = {};
        warp.recall(stage, recalled, keep);
        warp.advance(stage, strip, recalled, keep);
    }
    move_whole<true>(warp.state, summary_end(c, work_tile, segment), 0, strip * BLOCK);
}

} // namespace

block_needs delta_reduce_needs(int keys) {
    return with_keys(keys, [](auto padded) {
        return block_needs{COLUMNS, sizeof(Stage<padded>), 0, 0.6F + 0.011F * padded};
    });
}

// A sequence is split only if there are fewer heads than multiprocessors, so every axis of the grid
// is short.
cudaError_t launch_delta_reduce(const attention_call *call, cudaStream_t stream) {
    const schedule &work = call->work;
    const int64_t summaries =
        call->sequences.bounds ? work.costs.most_summaries : work.known.summaries;
    const dim3 grid(work.costs.reduction.slices, call->heads, unsigned(summaries));
    return with_instance(*call, [&](auto type, auto keys) {
        return launch(reduce_kernel<decltype(type), keys>, grid, THREADS,
                      call->stages * int(sizeof(Stage<keys>)), stream, *call);
    });
}
