/* What the host passes to the scans' kernels. This file is both C and OpenCL C. An array in the
 * workspace is given by where it starts, in floats. */
#ifndef BACKEND_OPENCL_SCAN_CALLS_H
#define BACKEND_OPENCL_SCAN_CALLS_H

#include "backend_opencl/common/calls.h"

#define RUN_CHANNELS 32 /* the channels of a work-group; VMamba's groups are multiples of this */

typedef struct {
    segments_layout segments;
    int64_t boundaries;
    int64_t width;
    int64_t backward;
} carry_call;

/* A launch takes a slab of this many elements of each channel's state. Every result is a sum over
 * the slabs, which the launches accumulate in `slab_sums`. */
#define SCAN_SLAB 16
#define SCAN_PARTIAL_ROWS (SCAN_SLAB + 2) /* the slab's gradients of A, then D's and dt_bias's */

/* Layouts that have a state axis begin at the slab. */
typedef struct {
    layout x;
    layout dt;
    layout z;
    layout A;
    layout B;
    layout C;
    layout D;
    layout dt_bias;
    layout state_in;
    layout out;       /* in the backward pass, its gradient */
    layout state_out; /* in the backward pass, its gradient */
    layout d_x;
    layout d_dt;
    layout d_z;
    layout d_state_in;
    segments_layout segments;
    int64_t boundaries;  /* [boundaries][2][states][channels] */
    int64_t slab_sums;   /* [outputs][tokens][channels] */
    int64_t parameters;  /* [ids][SCAN_PARTIAL_ROWS][channels] */
    int64_t projections; /* [slices][2][states][tokens], or negative if not wanted */
    int64_t checkpoints; /* in `saved`: [checkpoints][states][channels], or negative */
    int64_t tokens;
    int32_t channels;
    int32_t group_channels;
    int32_t group_slices;
    int32_t slices;
    int32_t states;
    int32_t first_slab;
    int32_t last_slab;
    int32_t softplus;
    int32_t second_pass;
    int32_t in_place;
} scan_call;

/* The floats of a state. In the backward pass a boundary has as many: two gradients and their two
 * factors. */
#define WKV_STATE_FLOATS 4

typedef struct {
    layout k;
    layout v;
    layout log_decay;
    layout bonus;
    layout state_in;
    layout out;       /* in the backward pass, its gradient */
    layout state_out; /* in the backward pass, its gradient */
    layout d_k;
    layout d_v;
    layout d_state_in;
    segments_layout segments;
    int64_t boundaries;  /* [boundaries][WKV_STATE_FLOATS][channels] */
    int64_t parameters;  /* [ids][2][channels] */
    int64_t checkpoints; /* in `saved`, laid out like the boundaries, or negative */
    int32_t channels;
    int32_t slices;
    int32_t second_pass;
    int32_t in_place;
} wkv_call;

#endif
