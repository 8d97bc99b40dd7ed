// Carry propagation for ssd: turns the summaries of a split sequence into its boundary states.
//
//     S <- decay S + summary
//
// A thread takes one element through all of a sequence's summaries. It also keeps a copy of the
// incoming state beside the first summary, because the last segment may overwrite the pool before
// the first segment reads it.
#include "backend_cuda/linear_attention/intra_ssd.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int IN_FLIGHT = 8; // summaries

__global__ void __launch_bounds__(THREADS) carry_kernel(const __grid_constant__ attention_call c) {
    if (blockIdx.z >= counts_of(c.sequences, c.work).split_sequences)
        return;
    const split_sequence links = split_sequence_at(c.sequences, c.work, int(blockIdx.z));
    const int64_t sequence = segment_at(c.sequences, c.work, true, links.first).sequence;
    const int head = int(blockIdx.y);
    const int key = int(blockIdx.x * THREADS + threadIdx.x) % c.keys;
    const int column = int(blockIdx.x * THREADS + threadIdx.x) / c.keys;
    const WorkTile whole_head = {{}, 0, 0, head, 0};
    const auto element = [&](int summary, bool start) -> float & {
        return *reinterpret_cast<float *>(
            in_summary(c, whole_head, links.first + summary, start).at(key, column));
    };

    // The backward split reduction has already started from the outgoing state's gradient.
    const int64_t row = c.backward ? -1 : pool_row(c.args.state_in, c.sequences.slots_in, sequence);
    const StateView pool = state_view(c.args.state_in, row, head, c.key_dim, 0, c.value_dim);
    float state =
        request_if(pool.holds(key, column), pool.at(key, column), pool.dtype).value(pool.dtype);
    element(0, true) = state;
    float whole_decay = 1;
    for (int first = 0; first < links.count; first += IN_FLIGHT) {
        float own[IN_FLIGHT];
        float decay[IN_FLIGHT];
        UNROLLED (i, IN_FLIGHT) {
            const int summary = min(first + i, links.count - 1);
            own[i] = element(summary, false);
            decay[i] = c.summary_decays[(links.first + summary) * c.heads + head];
        }
        UNROLLED (i, IN_FLIGHT)
            if (first + i < links.count) {
                state = fmaf(decay[i], state, own[i]);
                element(first + i, false) = state;
                whole_decay *= decay[i];
            }
    }
    if (!c.work.summarises)
        return;
    const StateView to = state_view(c.args.state_out, sequence, head, c.key_dim, 0, c.value_dim);
    if (to.holds(key, column))
        store_float(to.at(key, column), to.dtype, state);
    if (key == 0 && column == 0)
        *element_at<float>(c.transition, sequence, head, 0) = whole_decay;
}

} // namespace

// A sequence is split only if there are fewer heads than multiprocessors, so every axis of the grid
// is short.
cudaError_t launch_ssd_carry(const attention_call *c, cudaStream_t stream) {
    const dim3 grid(c->keys * c->summary_columns / THREADS, c->heads,
                    unsigned(min64(c->work.costs.most_summaries, c->sequences.count)));
    return launch(carry_kernel, grid, THREADS, 0, stream, *c);
}
