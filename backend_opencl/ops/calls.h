/* What the host passes to the kernels of this folder. This file is both C and OpenCL C. An array in
 * the workspace is given by where it starts, in floats. */
#ifndef BACKEND_OPENCL_OPS_CALLS_H
#define BACKEND_OPENCL_OPS_CALLS_H

#include "backend_opencl/common/calls.h"
#include "backend_opencl/common/tables_call.h"

/* ---- The token shift ---- */

#define SHIFT_TOKENS 16 /* of a work-group, with a sub-group for each */
#define SHIFT_HEADS 4   /* of a work-group, which is enough work to pay for finding it */

typedef struct {
    layout x;
    layout prev_weight;
    layout curr_weight;
    layout state_in;
    layout out;       /* in the backward pass, its gradient */
    layout state_out; /* in the backward pass, its gradient */
    layout d_x;
    layout d_prev_weight;
    layout d_curr_weight;
    layout d_state_in;
    segments_layout segments;
    int32_t heads;
    int32_t head_dim;
} shift_call;

/* ---- The causal convolution ---- */

#define CONV_ITEMS 128
#define CONV_RUN_BY_TIME 2048

typedef struct {
    layout x;
    layout weight;
    layout bias;
    layout out;
    layout state_in;
    layout state_out;
    segments_layout segments;
    int64_t shortest_by_time; /* sequences of at least this length take the by-time kernel */
    int32_t channels;
    int32_t width;
    int64_t silu;
} conv_call;

typedef struct {
    tables_layout tables;
    layout x;
    layout state_in;
    layout state_out;
    layout lookbacks;
    int64_t channels;
    int64_t slabs; /* the work-groups of one sequence */
} history_call;

typedef struct {
    conv_call conv; /* its out and state_out are their gradients */
    layout d_x;
    layout d_state_in;
    int64_t filter_parts; /* [ids, width + 1, channels], or negative if not wanted */
} conv_backward_call;

/* ---- The gated norm ---- */

#define NORM_VEC4S 4 /* that an item holds */
#define NORM_RUN 16  /* the tokens that share a partial gradient of the weight */

typedef struct {
    layout x;
    layout gate;
    layout weight;
    layout out;
    int64_t tokens; /* batch * time */
    int64_t time;
    int32_t groups;
    int32_t width;
    int32_t log2_row_items;
    int32_t slices;
    int32_t gate_first;
    float eps;
} norm_call;

typedef struct {
    norm_call norm; /* its out is the gradient of out */
    layout d_x;
    layout d_gate;
    int64_t weight_parts; /* [runs, groups, width], or negative if not wanted */
} norm_backward_call;

/* For shards that share a norm group. Without a norm_input, it is the step after the all-reduce. */
typedef struct {
    layout norm_input;
    layout squares;
    layout out;
    layout bias;
    int64_t time;
    int32_t inner;
    int32_t model_dim;
    int32_t ranks;
    float eps;
} rescale_call;

/* ---- The GEMM ---- */

#define DOT_ITEMS 128
#define LINEAR_TILE_SIDE 128 /* the tokens and the outputs of a work-group on matrix units */

#define DOT_OUTPUTS 4 /* of a team of items, for a few tokens */
#define DOT_CODES 16  /* the adjacent codes of a quantised row that an item loads at once */
#define WIDEN_CODES 8 /* the same, when it fills a panel */

typedef struct {
    layout x;
    layout weight;
    layout bias;
    layout out;
    int64_t tokens; /* batch * time */
    int64_t time;
    int32_t inputs;
    int32_t outputs;
} linear_call;

/* Without a scale, a block is the whole weight. */
typedef struct {
    layout scale;
    int32_t rows;
    int32_t columns;
} scale_blocks;

typedef struct {
    linear_call linear;
    scale_blocks blocks;
    int32_t team; /* the items that share an output: a power of two, from LANES to DOT_ITEMS */
    int32_t unused;
} codes_call;

typedef struct {
    layout weight;
    scale_blocks blocks;
    layout panel;
    int32_t first_row;
    int32_t inputs;
} widen_call;

#endif
