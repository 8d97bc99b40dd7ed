/* What the host passes to kernels. This file is C, and also opens every OpenCL program. */
#ifndef BACKEND_OPENCL_KERNELS_LAYOUT_H
#define BACKEND_OPENCL_KERNELS_LAYOUT_H

#ifdef __OPENCL_VERSION__
#define int64_t long
#define int32_t int
#else
#include <stdint.h>
#endif

#define LANES 16        /* work-items in a team, which is a sub-group on Intel's devices */
#define PLAIN_ITEMS 256 /* in a work-group that has no teams */

/* Where a tensor of rank 4 or less lies in its buffer, in elements. */
typedef struct {
    int64_t offset;
    int64_t strides[4];
    int64_t rows;  /* shape[0] */
    int64_t dtype; /* 0: absent */
} layout;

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
    int64_t bounds; /* in the workspace, in longs: the bounded offsets */
    int64_t carry;  /* in the workspace, in floats: two states, for one window and the next */
    int64_t state_floats;
    int64_t window_tokens;
    int64_t windows;
    int64_t window; /* of this launch */
    int64_t first;  /* the sequence of its first work-group */
} sequences_layout;

typedef struct {
    sequences_layout sequences;
    layout out;
    int64_t rows;
    int64_t columns;
} schedule_call;

typedef struct {
    layout q;
    layout k;
    layout v;
    layout log_decay;
    layout beta;
    layout out;
    layout state_in;
    layout state_out;
    sequences_layout sequences;
    int64_t records; /* in the workspace, in floats */
    int64_t first_chunk;
    int64_t shortest; /* of the chunked sequences */
    int32_t heads;
    int32_t group; /* heads for each key head */
    int32_t key_dim;
    int32_t value_dim;
    float scale;
    int32_t l2norm;
} delta_call;

/* Two matrices and three vectors, in rows of LANES. */
#define DELTA_RECORD_FLOATS(chunk) ((2 * (chunk) + 3) * LANES)

#endif
