// Where a sequence lies, and which row of a pool it uses.
#ifndef BACKEND_CUDA_COMMON_SEQUENCES_CUH
#define BACKEND_CUDA_COMMON_SEQUENCES_CUH

#include "backend_cuda/common/sequences.h"
#include "backend_cuda/primitives/element.cuh"

DEVICE span sequence_span(const sequences &s, int64_t sequence) {
    if (s.bounds)
        return {0, s.bounds[sequence], s.ends[sequence]};
    return {sequence, 0, s.time};
}

// Returns part `index` of a span that is cut every `length` tokens.
DEVICE span cut(const span &tokens, int64_t index, int64_t length) {
    const int64_t begin = tokens.begin + index * length;
    return {tokens.row, begin, min64(begin + length, tokens.end)};
}

DEVICE int64_t load_index(const index_view &v, int64_t at) {
    if (v.dtype == LR_I32)
        return static_cast<const int32_t *>(v.data)[at * v.stride];
    return static_cast<const int64_t *>(v.data)[at * v.stride];
}

DEVICE void report_index(const index_view &v, int64_t at) {
    *v.fault = uint64_t(at) * INDEX_FAULT_KINDS + v.fault_kind;
}

// Returns the row of the pool that a sequence uses, or -1 if it has none.
DEVICE int64_t pool_row(const view &pool, const index_view &slots, int64_t sequence) {
    const int64_t row = slots.data ? load_index(slots, sequence) : sequence;
    if (RARELY(row >= pool.rows && pool.dtype && slots.data))
        report_index(slots, sequence);
    return row >= 0 && row < pool.rows ? row : -1;
}

// Guesses an index before pdl_wait, when it may still change, so the result is good only for a
// prefetch. The load bypasses L1, so that the real load cannot find a stale value there.
DEVICE int64_t likely_index(const void *data, int32_t dtype, int64_t at) {
    return dtype == LR_I32 ? static_cast<const volatile int32_t *>(data)[at]
                           : static_cast<const volatile int64_t *>(data)[at];
}

DEVICE int64_t likely_pool_row(const view &pool, const index_view &slots, int64_t sequence) {
    const int64_t row =
        slots.data ? likely_index(slots.data, slots.dtype, sequence * slots.stride) : sequence;
    return row >= 0 && row < pool.rows ? row : -1;
}

// Some columns of one head's state, [keys, columns], wherever it is stored.
struct StateView {
    char *data; // if null, the state loads as zeros and is not stored
    int64_t key_stride;
    int64_t column_stride;
    int keys;
    int columns;
    int32_t dtype;
    int32_t alignment;

    DEVICE char *at(int key, int column) const {
        return data + (key * key_stride + column * column_stride) * float_bytes(dtype);
    }

    DEVICE bool holds(int key, int column) const {
        return data && key < keys && column < columns;
    }
};

// Returns the columns from `first_column` on, in a pool of [rows, heads, keys, columns].
DEVICE StateView state_view(const view &pool, int64_t row, int head, int keys, int first_column,
                            int columns) {
    char *data = row < 0 ? nullptr : element_at(pool, row, head, 0, first_column);
    return {data,       pool.strides[2], pool.strides[3], keys, columns - first_column,
            pool.dtype, pool.alignment};
}

#endif
