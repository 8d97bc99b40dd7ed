/* A row is the elements of a caller's tensor along one axis. Ops that stream straight through
 * memory use it. */
#ifndef BACKEND_CPU_PRIMITIVES_ROWS_H
#define BACKEND_CPU_PRIMITIVES_ROWS_H

#include "backend_cpu/primitives/simd/simd.h"
#include "core/view.h"

typedef struct {
    /* A null row loads as zeros, and ignores stores. */
    void *data;
    int32_t dtype;
    int64_t step;
} row;

/* `dense` is a constant. If it is not 0, it promises that the row has that type, a step of 1, and a
 * whole vector at i. */
INLINE vec row_load(row r, int32_t dense, int64_t i, int64_t width) {
    if (dense)
        return vec_load_as(r.data, dense, i);
    return r.data ? vec_gather(r.data, r.dtype, i * r.step, r.step, width - i) : (vec){0};
}

INLINE void row_store(row r, int32_t dense, int64_t i, int64_t width, vec v) {
    if (dense)
        vec_store_as(r.data, dense, i, v);
    else if (r.data)
        vec_scatter(r.data, r.dtype, i * r.step, r.step, width - i, v);
}

INLINE row row_below(row r, int32_t dense, int64_t elements) {
    r.data = dense || r.data ? (char *)r.data + elements * float_bytes(r.dtype) : NULL;
    return r;
}

/* Prefetches element i into the second-level cache. It does nothing for an absent row, or outside a
 * dense loop. */
INLINE void row_prefetch(row r, int32_t dense, int64_t i) {
    if (dense && r.data)
        __builtin_prefetch((const char *)r.data + i * float_bytes(r.dtype), 0, 2);
}

/* Prefetches element i into the first-level cache. */
INLINE void row_prefetch_soon(row r, int32_t dense, int64_t i) {
    if (dense)
        __builtin_prefetch((const char *)r.data + i * float_bytes(dense), 0, 3);
}

INLINE bool is_dense(row r, int32_t dtype) {
    return r.data && r.dtype == dtype && r.step == 1;
}

static inline row float_row(float *values) {
    return (row){values, LR_F32, 1};
}

/* Calls function(dense, ..., first, end) to cover [0, width). If `is_dense`, the whole vectors are
 * covered with `dense` as the constant `dtype`. The rest are covered with `dense` as 0. */
#define OVER_ROW(function, dtype, is_dense, width, ...)                                            \
    do {                                                                                           \
        const int64_t whole_ = (is_dense) ? (width) / LANES * LANES : 0;                           \
        if ((dtype) == LR_F32)                                                                     \
            function(LR_F32, __VA_ARGS__, 0, whole_);                                              \
        else if ((dtype) == LR_F16)                                                                \
            function(LR_F16, __VA_ARGS__, 0, whole_);                                              \
        else                                                                                       \
            function(LR_BF16, __VA_ARGS__, 0, whole_);                                             \
        function(0, __VA_ARGS__, whole_, width);                                                   \
    } while (0)

static inline void copy_row(row to, row from, int64_t width) {
    for (int64_t i = 0; i < width && to.data; i += LANES)
        row_store(to, 0, i, width, row_load(from, 0, i, width));
}

#endif
