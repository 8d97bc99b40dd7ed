// Carry propagation for the delta rule, with both operands in two bf16 terms.
//
// The split reduction has left the end state of the first segment, and M and N for each middle
// segment. This kernel replaces each N by that segment's end state, S <- M S + N, which is where
// the state pass looks for it. For a whole row's summary, it takes the first segment's [N | M]
// through the others in the same way, and stores only the result. The gradient of a row's first
// state is found in that way too, from N alone.
//
// A block owns some strips of one head, and each warp computes 16 keys of the new state. Every
// block reads each M of its head from L2 straight into registers, well before it is needed.
#include "backend_cuda/linear_attention/intra_delta.cuh"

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

template <int KEYS, int STRIPS>
DEVICE void join(const attention_call &c, split_sequence links, int head, int column,
                 Accumulator (&state)[STRIPS]) {
    constexpr int KEY_BLOCKS = KEYS / BLOCK;
    // The blocks of M in a batch. Two batches fit the registers.
    constexpr int BATCH = KEYS == 256 ? 2 : KEY_BLOCKS;
    // S^T, before this link and before the next.
    __shared__ struct {
        LaneOrdered<LEFT> high;
        LaneOrdered<LEFT> low;
    } shared[2][STRIPS][KEY_BLOCKS];
    const int warp = warp_index();

    // Returns this warp's keys of a link's summary, from one column on.
    const auto columns_from = [&](int link, int first_column) {
        return element_at<float>(c.summaries, links.first + link, head, warp * BLOCK) +
               first_column * KEYS;
    };
    Accumulator next_n[STRIPS] = {};
    Accumulator next_m[BATCH] = {};
    // Loads complete in the order of their issue, so they are issued in batches, one batch ahead.
    const auto load_batch = [&](int link, int first) {
        if (link == links.count)
            return;
        UNROLLED (d, BATCH)
            next_m[d] = load_transfer_block(
                columns_from(link, c.summary_columns + (first + d) * BLOCK), KEYS);
        if (first == 0 && column < c.summary_columns)
            UNROLLED (s, STRIPS)
                next_n[s] = load_state_block(columns_from(link, column + s * BLOCK), KEYS);
    };

    UNROLLED (s, STRIPS)
        state[s] = load_state_block(columns_from(0, column + s * BLOCK), KEYS);
    load_batch(1, 0);
    for (int link = 1; link < links.count; link++) {
        auto &before = shared[link % 2];
        UNROLLED (s, STRIPS) {
            const TwoTerms terms = pack_two_terms<bf16>(state[s]);
            before[s][warp].high.store(terms.high);
            before[s][warp].low.store(terms.low);
            state[s] = next_n[s];
        }
#pragma unroll 1
        for (int first = 0; first < KEY_BLOCKS; first += BATCH) {
            TwoTerms m[BATCH];
            UNROLLED (d, BATCH)
                m[d] = pack_two_terms<bf16>(next_m[d]);
            load_batch(link + (first + BATCH) / KEY_BLOCKS, (first + BATCH) % KEY_BLOCKS);
            __syncthreads();
            UNROLLED (d, BATCH)
                UNROLLED (s, STRIPS) {
                    const auto &block = before[s][first + d];
                    Accumulator sum = {}; // so that the products do not wait for one another
                    multiply<bf16>(sum, TwoTerms{block.high.load(), block.low.load()}, m[d]);
                    add(state[s], sum);
                }
        }
        if (!c.work.summarises)
            UNROLLED (s, STRIPS)
                store_state_block(columns_from(link, column + s * BLOCK), KEYS, state[s]);
    }
}

DEVICE void store_summary(const attention_call &c, int row, int head, int column,
                          const Accumulator &block) {
    const bool is_n = column < c.summary_columns;
    const StateView to = is_n ? state_view(c.backward ? c.grads.state_in : c.args.state_out, row,
                                           head, c.key_dim, column, c.value_dim)
                              : state_view(c.transition, row, head, c.key_dim,
                                           column - c.summary_columns, c.key_dim);
    UNROLLED (e, 8) {
        const int key = int(threadIdx.x / WARP) * BLOCK + first_key() + e % 2 * 2 + e / 4;
        if (to.holds(key, row_of(e)))
            store_float(to.at(key, row_of(e)), to.dtype, block.x[e]);
    }
}

template <int KEYS, int STRIPS>
__global__ void __launch_bounds__(KEYS / BLOCK * WARP)
    carry_kernel(const __grid_constant__ attention_call c) {
    pdl_trigger();
    if (blockIdx.z >= counts_of(c.sequences, c.work).split_sequences)
        return;
    split_sequence links = split_sequence_at(c.sequences, c.work, int(blockIdx.z));
    if (c.backward && c.work.summarises) // as backward_summary numbers them
        links = {links.first + int(blockIdx.z), links.count + 1};
    if (links.count == 1 && !c.work.summarises)
        return;
    const int head = int(blockIdx.y);
    const int column = int(blockIdx.x) * STRIPS * BLOCK;
    Accumulator last[STRIPS];
    join<KEYS>(c, links, head, column, last);
    if (c.work.summarises)
        UNROLLED (s, STRIPS)
            store_summary(c, int(blockIdx.z), head, column + s * BLOCK, last[s]);
}

} // namespace

cudaError_t launch_delta_carry(const attention_call *call, cudaStream_t stream) {
    const schedule &work = call->work;
    const int64_t split_sequences = call->sequences.bounds
                                        ? min64(work.costs.most_summaries, call->sequences.count)
                                        : work.known.split_sequences;
    const int strips = (call->summary_columns + (call->transition.data ? call->keys : 0)) / BLOCK;
    // Two strips share their loads of M, which pays once the blocks take more than one wave.
    const bool is_wide = strips * call->heads * split_sequences > work.costs.multiprocessors;
    return with_keys(call->keys, [&](auto keys) {
        constexpr int WIDE_STRIPS = keys < MAX_TILE_KEYS ? 2 : 1;
        const dim3 grid(strips / (is_wide ? WIDE_STRIPS : 1), call->heads,
                        unsigned(split_sequences));
        return launch(is_wide ? carry_kernel<keys, WIDE_STRIPS> : carry_kernel<keys, 1>, grid,
                      keys / BLOCK * WARP, 0, stream, *call);
    });
}
