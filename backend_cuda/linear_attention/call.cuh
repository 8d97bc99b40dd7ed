// How kernels use an attention_call: choosing their instance, and finding checkpoints.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_CALL_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_CALL_CUH

#include "backend_cuda/common/schedule.cuh"
#include "backend_cuda/linear_attention/call.h"
#include "backend_cuda/primitives/stored.cuh"

// Calls `action` with the padded number of keys as a constant.
template <class Action>
auto with_keys(int keys, Action action) {
    if (keys == MIN_TILE_KEYS)
        return action(std::integral_constant<int, MIN_TILE_KEYS>());
    if (keys == 128)
        return action(std::integral_constant<int, 128>());
    return action(std::integral_constant<int, MAX_TILE_KEYS>());
}

// Calls `action` with a value of the 16-bit activation type, and the padded keys as a constant.
template <class Action>
cudaError_t with_instance(const attention_call &c, Action action) {
    return with_keys(c.keys, [&](auto keys) {
        return with_narrow_type(c.args.q.dtype, [&](auto type) { return action(type, keys); });
    });
}

// Returns the row of a pool that an unsplit segment starts from, from `first_column` on.
template <bool CHAINS = true>
DEVICE StateView pool_before(const attention_call &c, const scheduled_segment &segment, int head,
                             int first_column) {
    const bool follows = CHAINS && segment.row_before >= 0;
    const int64_t row = follows ? segment.row_before
                                : pool_row(c.args.state_in, c.sequences.slots_in, segment.sequence);
    return state_view(follows ? c.args.state_out : c.args.state_in, row, head, c.key_dim,
                      first_column, c.value_dim);
}

// The same for the row that a last segment ends in.
template <bool CHAINS = true>
DEVICE StateView pool_after(const attention_call &c, const scheduled_segment &segment, int head,
                            int first_column) {
    const bool is_decoded = c.work.lists_short && segment.first &&
                            segment.tokens.end - segment.tokens.begin < c.work.shortest;
    const int64_t row = is_decoded ? -1
                        : CHAINS && segment.row_after >= 0
                            ? segment.row_after
                            : pool_row(c.args.state_out, c.sequences.slots_out, segment.sequence);
    return state_view(c.args.state_out, row, head, c.key_dim, first_column, c.value_dim);
}

// Returns the `blocks` blocks of one strip, in an array that has the layout of the checkpoints.
template <class T>
DEVICE Stored<T> *stored_strip(const attention_call &c, void *array, int64_t chunk, int head,
                               int strip, int blocks) {
    return static_cast<Stored<T> *>(array) +
           ((chunk * c.heads + head) * c.checkpoints.strips + strip) * blocks;
}

#endif
