// ssd's split reduction: finds what each segment of a split sequence adds to the state, and how
// much it decays the state. intra_ssd.cuh has the equations.
//
// A block takes some columns of one head through the segment, from an empty state. There are no
// outputs to compute, so four warps are pure producers, and the other four never wait behind their
// own copies. It reads B, the gates and its columns of x once.
#include "backend_cuda/linear_attention/state_ssd.cuh"

namespace {

template <class T, int KEYS, int COLUMNS>
struct Shape : StateShape<T, KEYS, COLUMNS> {
    static constexpr bool OUTPUTS = false;

    struct Stage {
        Tile<CHUNK, KEYS> B;
        Tile<CHUNK, COLUMNS> x;
        Gates gates;
    };
};

template <class S>
__global__ void __launch_bounds__(THREADS, 1)
    reduce_kernel(const __grid_constant__ attention_call c, int stages) {
    extern __shared__ __align__(128) char memory[];
    auto *stage = reinterpret_cast<typename S::Stage *>(memory);
    const unsigned slices = c.summary_columns / S::COLUMNS;
    const unsigned index = blockIdx.x / slices / c.heads;
    if (index >= counts_of(c.sequences, c.work).summaries)
        return;
    const scheduled_segment segment = segment_at(c.sequences, c.work, true, index);
    const WorkTile work_tile = WorkTile::of<CHUNK>(segment, int(blockIdx.x / slices % c.heads),
                                                   int(blockIdx.x % slices) * S::COLUMNS);

    const auto rests = [](int, int) {};
    if (warp_index() < CHUNK_BLOCKS) {
        Loader<S> loader(c, work_tile);
        return run_stages(
            work_tile.chunks, stages, [&](int chunk, int at) { loader.start(chunk, stage[at]); },
            rests);
    }
    StateWarp<S> warp(warp_index() - CHUNK_BLOCKS);
    float decay = 1;
    run_stages(work_tile.chunks, stages, rests,
               [&](int, int at) { decay *= warp.update(stage[at]); });
    store_state(warp.state, in_summary(c, work_tile, segment.summary, false),
                warp.first_block * BLOCK, warp.first_strip * BLOCK);
    if (work_tile.first_column == 0 && threadIdx.x == ROLE_THREADS)
        c.summary_decays[segment.summary * c.heads + work_tile.head] = decay;
}

} // namespace

// The kernel uses as much shared memory as the state pass does.
cudaError_t launch_ssd_reduce(const attention_call *c, cudaStream_t stream) {
    const int64_t blocks =
        c->work.costs.most_summaries * c->heads * (c->summary_columns / c->columns);
    return with_shape<Shape>(*c, [&](auto shape) {
        using S = decltype(shape);
        constexpr int BYTES = sizeof(typename S::Stage);
        const int stages = int(min64(c->shared_bytes / BYTES, MOST_STAGES));
        return launch(reduce_kernel<S>, unsigned(blocks), THREADS, stages * BYTES, stream, *c,
                      stages);
    });
}
