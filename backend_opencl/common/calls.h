/* What the host passes to the kernels of this folder. This file is both C and OpenCL C. An array in
 * the workspace is given by where it starts, in floats unless it says otherwise. */
#ifndef BACKEND_OPENCL_COMMON_CALLS_H
#define BACKEND_OPENCL_COMMON_CALLS_H

#include "backend_opencl/runtime/layout.h"

typedef struct {
    int64_t elements;
    int64_t rank;
    int64_t shape[6];
    int64_t to_strides[6];
    int64_t from_strides[6];
    layout to;
    layout from;
} copy_call;

typedef struct {
    int64_t count;
    int64_t time;
    layout offsets;
    layout slots_in;
    layout slots_out;
    int64_t bounds;        /* the bounded offsets, in longs */
    int64_t ends;          /* each sequence's end, which is the next offset except in a round */
    int64_t window_states; /* two states, for one window and for the next */
    int64_t state_floats;
    int64_t window_tokens;
    int64_t windows;
    int64_t window; /* the window of this launch */
    int64_t first;  /* the sequence of this launch's first work-group */
} sequences_layout;

typedef struct {
    sequences_layout sequences;
    layout ends; /* of a round, in the workspace; or absent */
    layout out;
    int64_t rows;
    int64_t columns;
} schedule_call;

/* core/families/segments.h explains these. */
typedef struct {
    sequences_layout sequences;
    int64_t length;
    int64_t whole;
    int64_t row_parts;
    int64_t ids;
} segments_layout;

/* to[i / time, i % time, group, row] = sum over p of parts[group][p][row][i] */
typedef struct {
    layout to;
    int64_t parts;
    int64_t count;
    int64_t pitch;
    int64_t length;
    int64_t time;
    int64_t groups;
    int64_t rows;
    /* Unless this is negative, the workspace has the bounds on i here and at `end`, in longs. */
    int64_t first;
    int64_t end;
} partial_sums_call;

#endif
