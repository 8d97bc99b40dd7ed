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

/* ---- Ops whose state is a matrix [keys, columns] for each head ---- */

/* Under gated_delta's names. For ssd, q is C, k is B and v is x. */
typedef struct {
    layout q;
    layout k;
    layout v;
    layout out;
    layout state_in;
    layout state_out;
    sequences_layout sequences;
    int64_t records; /* in the workspace, in floats */
    int64_t first_chunk;
    int64_t shortest; /* of the chunked sequences */
    int32_t heads;
    int32_t group; /* heads for each of q and k */
    int32_t key_dim;
    int32_t value_dim;
    /* For legs.cl, roster.cl and seams.cl: */
    int64_t roster; /* in the workspace, in longs */
    int64_t few;    /* its places for the small launch; 0 if there is no roster */
    int64_t seams;  /* in the workspace, in floats: [seams, heads, columns, key_dim] */
    int32_t chunk;  /* its tokens */
    int32_t parts;  /* the most of a sequence in one window */
    int32_t part_chunks;
    int32_t transfer_at; /* the column where M starts */
    int32_t transfer;    /* M's columns; 0 if it is a number, which takes one */
    int32_t slices;      /* work-groups across the columns in this launch */
    int32_t second_pass;
    int32_t in_place;
} walk_layout;

typedef struct {
    walk_layout walk;
    layout log_decay;
    layout beta;
    float scale;
    int32_t l2norm;
} delta_call;

typedef struct {
    walk_layout walk;
    layout dt;
    layout A;
    layout D;
    layout z;
    layout dt_bias;
    float dt_min;
    float dt_max;
    int64_t softplus;
} ssd_call;

/* ---- Their backward pass. Arrays in the workspace are given by where they start, in floats. ----
 */

#define LONG_CHUNK 64 /* tokens between the states that the walks keep; also a slab of keys */
#define SHARE_HEADS 8 /* that one work-group takes in turn */

/* Where the walks leave states, [long chunks, heads, key_dim, value_dim], and e or w, [batch, time,
 * heads, value_dim]. In elements of their own type. */
typedef struct {
    layout states;
    layout tokens;
} trail;

/* Backwards, the walk's v is dO, its out is dv, and its states are gradients. */
typedef struct {
    walk_layout walk;
    layout log_decay;
    layout beta;
    layout A;
    layout dt_bias;
    layout D;
    trail kept;
    int64_t gates; /* [tokens, heads, 2]: log_decay and beta */
    int64_t norms; /* [tokens, key heads, 2]: the factors on q and k */
    float scale;
    float dt_min;
    float dt_max;
    int32_t delta_rule;
    int32_t l2norm;
    int32_t softplus;
    int32_t backwards;
    int32_t unused;
} recurrence_call;

/* For the kernels that take long chunks. */
typedef struct {
    sequences_layout sequences;
    layout q;
    layout k;
    layout d_out;
    trail forwards; /* for ssd, its tokens are v */
    trail backwards;
    int64_t gates;
    int64_t norms;
    int64_t pairs;     /* [long chunks, key heads, shares, LONG_CHUNK, LONG_CHUNK] */
    int64_t terms;     /* [long chunks, heads, 2 + 3 slabs, LONG_CHUNK] */
    int64_t key_parts; /* [2, tokens, key heads, shares, key_dim] */
    int64_t tokens;
    int32_t heads;
    int32_t group;
    int32_t key_dim;
    int32_t value_dim;
    int32_t shares;
    int32_t slabs;
    int32_t delta_rule;
    int32_t first_side; /* of q and k, those that are wanted */
    int32_t sides;
    int32_t unused;
} chunk_call;

typedef struct {
    chunk_call chunks;
    layout dt;
    layout A;
    layout dt_bias;
    layout d_log_decay;
    layout d_beta;
    int64_t head_sums; /* [long chunks, 2, heads]: the gradients of A and dt_bias */
    float dt_min;
    float dt_max;
    int64_t softplus;
} finish_gates_call;

typedef struct {
    chunk_call chunks;
    layout to;
    int32_t is_k;
    int32_t l2norm;
} finish_keys_call;

typedef struct {
    chunk_call chunks;
    layout z;
    layout y; /* the output before the gate, and then its gradient */
    layout d_z;
    int64_t skip_sums; /* [long chunks, value_dim, heads]; negative: not wanted */
    int64_t ids;
} ssd_gate_call;

/* ---- Segments, which core/segments.h explains ---- */

#define STRIP_ITEMS 32 /* the channels of a work-group; VMamba's groups are multiples of this */

typedef struct {
    sequences_layout sequences;
    int64_t length;
    int64_t whole;
    int64_t row_parts;
    int64_t ids;
} segments_layout;

typedef struct {
    segments_layout segments;
    int64_t seams;
    int64_t width;
    int64_t backward;
} chain_call;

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
    int64_t first; /* if not negative: where the workspace has the bounds on i */
    int64_t end;
} fold_call;

/* A launch takes a slab of this many elements of each channel's state. Every result is a sum over
 * the slabs, which the launches hand on in `carried`. */
#define SCAN_SLAB 16
#define SCAN_PARTIAL_ROWS (SCAN_SLAB + 2) /* the slab's gradients of A, then D's and dt_bias's */

/* Layouts with a state axis begin at the slab. Arrays are given by where they start, in floats. */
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
    layout out; /* these two are their gradients in backward */
    layout state_out;
    layout d_x;
    layout d_dt;
    layout d_z;
    layout d_state_in;
    segments_layout segments;
    int64_t seams;       /* [seams][2][states][channels] */
    int64_t carried;     /* [outputs][tokens][channels] */
    int64_t parameters;  /* [ids][SCAN_PARTIAL_ROWS][channels] */
    int64_t projections; /* [slices][2][states][tokens]; negative: not wanted */
    int64_t checkpoints; /* in `saved`: [checkpoints][states][channels]; negative: not kept */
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

#define WKV_STATE_FLOATS 4 /* a state, or the two gradients and two factors of a seam */

typedef struct {
    layout k;
    layout v;
    layout log_decay;
    layout bonus;
    layout state_in;
    layout out; /* these two are their gradients in backward */
    layout state_out;
    layout d_k;
    layout d_v;
    layout d_state_in;
    segments_layout segments;
    int64_t seams;       /* [seams][WKV_STATE_FLOATS][channels] */
    int64_t parameters;  /* [ids][2][channels] */
    int64_t checkpoints; /* in `saved`, like the seams; negative: not kept */
    int32_t channels;
    int32_t slices;
    int32_t second_pass;
    int32_t in_place;
} wkv_call;

#define SHIFT_TOKENS 16 /* of a work-group, a team to each */
#define SHIFT_HEADS 4   /* enough work to pay for finding it */

typedef struct {
    layout x;
    layout prev_weight;
    layout curr_weight;
    layout state_in;
    layout out; /* these two are their gradients in backward */
    layout state_out;
    layout d_x;
    layout d_prev_weight;
    layout d_curr_weight;
    layout d_state_in;
    segments_layout segments;
    int32_t heads;
    int32_t head_dim;
} shift_call;

#define CONV_ITEMS 128

typedef struct {
    layout x;
    layout weight;
    layout bias;
    layout out;
    layout state_in;
    layout state_out;
    segments_layout segments;
    int64_t shortest_by_time; /* of the sequences that have their items along time */
    int32_t channels;
    int32_t silu;
} conv_call;

#define CONV_RUN_BY_TIME 2048

typedef struct {
    conv_call conv; /* its out and state_out are their gradients */
    layout d_x;
    layout d_state_in;
    int64_t filter_parts; /* [ids, taps + 1, channels]; negative: not wanted */
} conv_backward_call;

/* ---- The gated norm ---- */

#define NORM_QUADS 4 /* that an item holds */

typedef struct {
    layout x;
    layout gate;
    layout weight;
    layout out;
    int64_t tokens; /* batch * time */
    int64_t time;
    int32_t groups;
    int32_t width;
    int32_t log2_crew; /* of the items that share a row */
    int32_t pieces;
    int32_t gate_first;
    float eps;
} norm_call;

#define NORM_RUN 16 /* tokens that share a partial gradient of the weight */

typedef struct {
    norm_call norm; /* its out is that one's gradient */
    layout d_x;
    layout d_gate;
    int64_t weight_parts; /* [runs, groups, width]; negative: not wanted */
} norm_backward_call;

/* ---- The matrix product ---- */

#define DOT_ITEMS 128
#define DOT_OUTPUTS 4 /* of a work-group */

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

#endif
