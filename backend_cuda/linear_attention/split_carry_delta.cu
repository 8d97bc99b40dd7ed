// Carry propagation for the delta rule, at f32 accuracy.
//
// The split reduction has left the end state of the first segment, and M and N for each middle
// segment. This kernel replaces each N by that segment's end state, S <- M S + N, which is where
// the state pass looks for it. For a whole row's summary, it takes the first segment's [N | M]
// through the others in the same way, and stores only the result.
//
// A block owns 16 value columns of one head, and each warp computes 16 keys of the new state. Every
// block reads each M of its head from L2 straight into registers, well before it is needed.
#include "backend_cuda/linear_attention/intra_delta.cuh"
#include "backend_cuda/primitives/tf32x3.cuh"

namespace {

// The order of the keys within a block is free. Here place n holds key 2 (n % 8) + n / 8, so that a
// lane's elements are neighbours in memory both along a block's rows and down them.
DEVICE int first_key() {
    return lane_index() % 4 * 4;
}

DEVICE Accumulator load_state_block(const float *corner, int pitch) {
    const auto *upper = reinterpret_cast<const float4 *>(corner + row_of(0) * pitch + first_key());
    const float4 a = upper[0];
    const float4 b = upper[8 * pitch / 4];
    return {{a.x, a.z, b.x, b.z, a.y, a.w, b.y, b.w}};
}

DEVICE void store_state_block(float *corner, int pitch, const Accumulator &s) {
    auto *upper = reinterpret_cast<float4 *>(corner + row_of(0) * pitch + first_key());
    upper[0] = {s.x[0], s.x[4], s.x[1], s.x[5]};
    upper[8 * pitch / 4] = {s.x[2], s.x[6], s.x[3], s.x[7]};
}

// Loads a block of M with the new keys as rows. In memory the old keys are its rows.
DEVICE Accumulator load_transfer_block(const float *corner, int pitch) {
    Accumulator m;
    UNROLLED (old, 4) {
        const float2 pair =
            *reinterpret_cast<const float2 *>(corner + (first_key() + old) * pitch + 2 * row_of(0));
        m.x[old / 2 + old % 2 * 4] = pair.x;
        m.x[old / 2 + old % 2 * 4 + 2] = pair.y;
    }
    return m;
}

template <int KEYS>
DEVICE Accumulator join(const attention_call &c, split_sequence links, int head, int column) {
    constexpr int KEY_BLOCKS = KEYS / BLOCK;
    constexpr int BATCH =
        // The blocks of M in a batch. Two batches fit the registers.
        KEYS == 256 ? 2 : KEY_BLOCKS;
    __shared__ LaneOrderedSum shared[2][KEY_BLOCKS]; // S^T, before this link and before the next
    const int warp = warp_index();

    // Returns this warp's keys of a link's summary, from one column on. Links past the last are
    // clamped to it.
    const auto columns_from = [&](int link, int first_column) {
        return element_at<float>(c.summaries, links.first + min(link, links.count - 1), head,
                                 warp * BLOCK) +
               first_column * KEYS;
    };
    // Loads complete in the order of their issue, so they are issued in batches, one batch ahead.
    const auto load_batch = [&](Accumulator(&m)[BATCH], int link, int first) {
        UNROLLED (d, BATCH)
            m[d] = load_transfer_block(columns_from(link, c.summary_columns + (first + d) * BLOCK),
                                       KEYS);
    };

    Accumulator state = load_state_block(columns_from(0, column), KEYS);
    Accumulator next_n = load_state_block(columns_from(1, column), KEYS);
    Accumulator next_m[BATCH];
    load_batch(next_m, 1, 0);
    for (int link = 1; link < links.count; link++) {
        shared[link % 2][warp].store(state);
        state = column < c.summary_columns ? next_n : Accumulator{};
#pragma unroll 1
        for (int first = 0; first < KEY_BLOCKS; first += BATCH) {
            Accumulator m[BATCH];
            UNROLLED (d, BATCH)
                m[d] = next_m[d];
            const int next = first + BATCH;
            load_batch(next_m, link + next / KEY_BLOCKS, next % KEY_BLOCKS);
            next_n = load_state_block(columns_from(link + 1, column), KEYS);
            __syncthreads();
            UNROLLED (d, BATCH)
                add(state, product(split(shared[link % 2][first + d].load()), split(m[d])));
        }
        if (!c.work.summarises)
            store_state_block(columns_from(link, column), KEYS, state);
    }
    return state;
}

DEVICE void store_summary(const attention_call &c, int row, int head, int column,
                          const Accumulator &block) {
    const bool is_n = column < c.summary_columns;
    const StateView to =
        is_n
            ? state_view(c.args.state_out, row, head, c.key_dim, column, c.value_dim)
            : state_view(c.transition, row, head, c.key_dim, column - c.summary_columns, c.key_dim);
    UNROLLED (e, 8) {
        const int key = int(threadIdx.x / WARP) * BLOCK + first_key() + e % 2 * 2 + e / 4;
        if (to.holds(key, row_of(e)))
            store_float(to.at(key, row_of(e)), to.dtype, block.x[e]);
    }
}

template <int KEYS>
__global__ void __launch_bounds__(KEYS / BLOCK * WARP)
    carry_kernel(const __grid_constant__ attention_call c) {
    pdl_trigger();
    if (blockIdx.z >= counts_of(c.sequences, c.work).split_sequences)
        return;
    const split_sequence links = split_sequence_at(c.sequences, c.work, int(blockIdx.z));
    if (links.count == 1 && !c.work.summarises)
        return;
    const int head = int(blockIdx.y);
    const int column = int(blockIdx.x) * BLOCK;
    const Accumulator last = join<KEYS>(c, links, head, column);
    if (c.work.summarises)
        store_summary(c, int(blockIdx.z), head, column, last);
}

} // namespace

cudaError_t launch_delta_carry(const attention_call *call, cudaStream_t stream) {
    const schedule &work = call->work;
    const int64_t split_sequences = call->sequences.bounds
                                        ? min64(work.costs.most_summaries, call->sequences.count)
                                        : work.known.split_sequences;
    const int columns = call->summary_columns + (work.summarises ? call->keys : 0);
    const dim3 grid(columns / BLOCK, call->heads, unsigned(split_sequences));
    return with_keys(call->keys, [&](auto keys) {
        return launch(carry_kernel<keys>, grid, keys / BLOCK * WARP, 0, stream, *call);
    });
}
