// Summarise: what each segment of a split sequence adds to the state, and how much it decays it
// (see ssd_chunked.cuh).
//
// A block walks some columns of one head from an empty state. With no outputs to make, four warps
// only load, so that the other four never wait behind their own copies. It reads B, the gates and
// its columns of x once.
#include "backend_cuda/ops/ssd_state.cuh"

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
    summarise_kernel(const __grid_constant__ ssd_call c, int stages) {
    extern __shared__ __align__(128) char memory[];
    auto *stage = reinterpret_cast<typename S::Stage *>(memory);
    const unsigned slices = c.summary_columns / S::COLUMNS;
    const unsigned index = blockIdx.x / slices / c.heads;
    if (index >= counts_of(c.sequences, c.work).summaries)
        return;
    const segment piece = segment_at(c.sequences, c.work, true, index);
    const Leg leg = Leg::of<CHUNK>(piece, int(blockIdx.x / slices % c.heads),
                                   int(blockIdx.x % slices) * S::COLUMNS);

    const auto rests = [](int, int) {};
    if (warp_index() < CHUNK_BLOCKS) {
        Loader<S> loader(c, leg);
        return run_stages(
            leg.chunks, stages, [&](int chunk, int at) { loader.start(chunk, stage[at]); }, rests);
    }
    StateWarp<S> warp(warp_index() - CHUNK_BLOCKS);
    float decay = 1;
    run_stages(leg.chunks, stages, rests, [&](int, int at) { decay *= warp.update(stage[at]); });
    store_state(warp.state, in_summary(c, piece.summary, leg.head, leg.first_column, false),
                warp.first_block * BLOCK, warp.first_strip * BLOCK);
    if (leg.first_column == 0 && threadIdx.x == ROLE_THREADS)
        c.summary_decays[piece.summary * c.heads + leg.head] = decay;
}

} // namespace

// It takes the room that the walk has.
cudaError_t launch_ssd_summarise(const ssd_call *c, cudaStream_t stream) {
    const int64_t blocks =
        c->work.pacing.most_summaries * c->heads * (c->summary_columns / c->columns);
    return with_shape<Shape>(*c, [&](auto shape) {
        using S = decltype(shape);
        constexpr int BYTES = sizeof(typename S::Stage);
        const int stages = int(least(ssd_walk_shared_bytes(c) / BYTES, MOST_STAGES));
        return launch(summarise_kernel<S>, unsigned(blocks), THREADS, stages * BYTES, stream, *c,
                      stages);
    });
}
