// Turns a kernel's index tensors into the tables that core's rules read.
#include "backend_opencl/common/faults.cl"
#include "backend_opencl/common/tables_call.h"

#define TABLE_PARAMETERS                                                                           \
    const global char *offsets, const global char *slots_in, const global char *slots_out,         \
        const global char *snapshot_slots, const global char *snapshot_tokens,                     \
        const global char *history_start, const global char *history_extra, global uint *faults

INLINE index_table table_in(const global char *buffer, layout l) {
    const index_table table = {buffer + l.offset * (l.dtype == I32 ? 4 : 8), l.strides[0],
                               l.strides[1], l.dtype};
    return table;
}

#define READ_TABLES(l)                                                                             \
    {table_in(offsets, (l).offsets),                                                               \
     table_in(slots_in, (l).slots_in),                                                             \
     table_in(slots_out, (l).slots_out),                                                           \
     table_in(snapshot_slots, (l).snapshot_slots),                                                 \
     table_in(snapshot_tokens, (l).snapshot_tokens),                                               \
     table_in(history_start, (l).history_start),                                                   \
     table_in(history_extra, (l).history_extra),                                                   \
     (l).size}
