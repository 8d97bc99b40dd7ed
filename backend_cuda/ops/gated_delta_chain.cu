// Chain: joins the segments of a split sequence, exactly and in f32.
//
// Summarise has left the first segment's end state, and M and N for each middle one. This
// replaces each N by that segment's end state, S <- M S + N, where the walk picks it up.
//
// A block owns COLUMNS value columns of one head. Its threads are PARTS groups, each of which sums
// over a share of the old keys; a thread makes one new key. Every block reads each M of its head,
// from the L2 cache.
#include "backend_cuda/ops/gated_delta_chunked.cuh"

namespace {

constexpr int COLUMNS = 8;
constexpr int THREADS = 512;
constexpr int AHEAD = 32; // rows of M that a thread has in registers

template <int KEYS>
__global__ void __launch_bounds__(THREADS) chain_kernel(const __grid_constant__ delta_call c) {
    constexpr int PARTS = THREADS / KEYS;
    constexpr int SHARE = KEYS / PARTS;
    constexpr int BATCH = SHARE < AHEAD ? SHARE : AHEAD;
    constexpr int OWNED = COLUMNS / PARTS; // elements of the state that a thread finishes
    __shared__ __align__(16) float state[COLUMNS][KEYS];
    __shared__ float partial[PARTS][COLUMNS][KEYS];
    const int key = int(threadIdx.x) % KEYS;
    const int part = int(threadIdx.x) / KEYS;

    const int slices = c.summary_columns / COLUMNS;
    const int items = int(counts_of(c.sequences, c.work).chains) * c.heads * slices;
    for (int item = int(blockIdx.x); item < items; item += int(gridDim.x)) {
        const chain links = chain_at(c.sequences, c.work, item / slices / c.heads);
        auto *summary = reinterpret_cast<float *>(
            element_at(c.summaries, links.first, item / slices % c.heads, key));
        const int own = (item % slices * COLUMNS + part * OWNED) * KEYS;
        const int transfer = (c.summary_columns + part * SHARE) * KEYS;

        // Each link's loads are issued during the one before.
        float ours[OWNED];
        float next_n[OWNED];
        float m[BATCH];
        const auto request_next = [&](bool exists) {
            const float *next = summary + c.summaries.strides[0];
            UNROLLED (i, OWNED)
                next_n[i] = exists ? next[own + i * KEYS] : 0;
            UNROLLED (i, BATCH)
                m[i] = exists ? next[transfer + i * KEYS] : 0;
        };
        UNROLLED (i, OWNED)
            ours[i] = summary[own + i * KEYS];
        request_next(links.count > 1);
        for (int link = 1; link < links.count; link++) {
            summary += c.summaries.strides[0];
            UNROLLED (i, OWNED) {
                state[part * OWNED + i][key] = ours[i];
                ours[i] = next_n[i];
            }
            __syncthreads();

            float sum[COLUMNS] = {};
#pragma unroll 1
            for (int done = 0; done < SHARE; done += BATCH) {
                UNROLLED (i, BATCH) {
                    UNROLLED (column, COLUMNS)
                        sum[column] =
                            fmaf(state[column][part * SHARE + done + i], m[i], sum[column]);
                    if (done + BATCH < SHARE)
                        m[i] = summary[transfer + (done + BATCH + i) * KEYS];
                }
            }
            request_next(link + 1 < links.count);
            UNROLLED (column, COLUMNS)
                partial[part][column][key] = sum[column];
            __syncthreads();

            UNROLLED (i, OWNED) {
                UNROLLED (other, PARTS)
                    ours[i] += partial[other][part * OWNED + i][key];
                summary[own + i * KEYS] = ours[i];
            }
        }
    }
}

} // namespace

cudaError_t launch_delta_chain(const delta_call *call, cudaStream_t stream) {
    return with_keys(call->keys, [&](auto keys) {
        return launch(chain_kernel<keys>, unsigned(call->work.pacing.multiprocessors), THREADS, 0,
                      stream, *call);
    });
}
