/* How the host passes core/families/index_tables.h to a kernel. This file is both C and OpenCL C.
 */
#ifndef BACKEND_OPENCL_COMMON_TABLES_CALL_H
#define BACKEND_OPENCL_COMMON_TABLES_CALL_H

#include "backend_opencl/runtime/layout.h"
#include "core/families/index_tables.h"

typedef struct {
    layout offsets;
    layout slots_in;
    layout slots_out;
    layout snapshot_slots;
    layout snapshot_tokens;
    layout history_start;
    layout history_extra;
    index_sizes size;
} tables_layout;

typedef struct {
    tables_layout tables;
    int64_t intervals; /* in the workspace, in longs */
    int64_t rounds;
    int64_t drafts_first;
} cut_call;

#endif
