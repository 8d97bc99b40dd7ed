/* The host's side of tables.cl and intervals.cl. */
#ifndef BACKEND_OPENCL_COMMON_TABLES_H
#define BACKEND_OPENCL_COMMON_TABLES_H

#include "backend_opencl/common/tables_call.h"
#include "backend_opencl/runtime/launch.h"

/* The buffers for a kernel's TABLE_PARAMETERS. */
#define TABLE_BUFFERS(j)                                                                           \
    (j)->sequences.offsets->data, (j)->sequences.slots_in->data, (j)->sequences.slots_out->data,   \
        (j)->sequences.snapshot_slots->data, (j)->sequences.snapshot_tokens->data,                 \
        (j)->sequences.history_start->data, (j)->sequences.history_extra->data,                    \
        device_of(j)->faults

tables_layout make_tables_layout(const job *j);

lr_status opencl_cut_sequences(const job *j, const lr_tensor *intervals, bool drafts_first);

#endif
