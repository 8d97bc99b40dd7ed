// Reading index tables in a kernel that no schedule precedes.
#ifndef BACKEND_CUDA_COMMON_TABLES_CUH
#define BACKEND_CUDA_COMMON_TABLES_CUH

#include "backend_cuda/common/sequences.cuh"
#include "backend_cuda/common/tables.h"

// `kind` may be 0, for no fault.
DEVICE void report_fault(const device_tables &t, int64_t position, int kind) {
    if (RARELY(kind))
        *t.fault = uint64_t(position) * INDEX_FAULT_KINDS + kind;
}

DEVICE int64_t likely_entry(const index_table &t, int64_t sequence, int64_t if_absent) {
    return t.dtype ? likely_index(t.data, t.dtype, sequence * t.pitch) : if_absent;
}

// Returns the span that the schedule kernel would give a sequence. A whole warp must call it, and
// reads all of the offsets before that sequence.
DEVICE span bounded_span(const device_tables &t, int64_t sequence) {
    const int64_t time = t.of.size.time;
    if (!t.of.offsets.dtype)
        return {sequence, 0, time};
    const int64_t own = table_entry(t.of.offsets, sequence, 0, 0);
    const int64_t next = table_entry(t.of.offsets, sequence + 1, 0, 0);
    int64_t reached = own;
    for (int64_t i = lane_index(); i < sequence; i += WARP)
        reached = max64(reached, table_entry(t.of.offsets, i, 0, 0));
    UNROLLED (round, 5)
        reached = max64(reached, __shfl_xor_sync(ALL_LANES, reached, 1 << round));
    const int64_t begin = clamped(reached, 0, time);
    const int64_t end = clamped(next, begin, time);
    report_fault(t, sequence + (next != end), next != end || own != begin ? BAD_OFFSET : 0);
    return {0, begin, end};
}

#endif
