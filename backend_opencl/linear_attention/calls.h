/* What the host passes to the kernels of linear attention, under the names of
 * core/families/recurrence.h. This file is both C and OpenCL C. An array in the workspace is given
 * by where it starts, in floats unless it says otherwise. */
#ifndef BACKEND_OPENCL_LINEAR_ATTENTION_CALLS_H
#define BACKEND_OPENCL_LINEAR_ATTENTION_CALLS_H

#include "backend_opencl/common/calls.h"

/* The operands and the work of one state pass, or of the decode kernel. In the pass that takes dS
 * backwards, v is dO, out is dv, and the states are gradients. */
typedef struct {
    layout q;
    layout k;
    layout v;
    layout out;
    layout state_in;
    layout state_out;
    sequences_layout sequences;
    int64_t intra_results;
    int64_t first_chunk;
    int64_t shortest; /* shorter sequences are left to the decode kernel */
    int32_t heads;
    int32_t group; /* the heads that share one head of q and k */
    int32_t key_dim;
    int32_t value_dim;

    int64_t work_list;  /* in longs */
    int64_t few;        /* the work list's entries for the small launch, or 0 if there is no list */
    int64_t boundaries; /* [boundaries, heads, columns, key_dim] */
    int32_t chunk;      /* the tokens of a chunk */
    int32_t parts;      /* the most segments of a sequence in one window */
    int32_t part_chunks;
    int32_t transfer_at; /* the column of a boundary at which M starts */
    int32_t transfer;    /* M's columns, or 0 if it is a scalar, which takes one */
    int32_t slices;      /* the work-groups across the columns in this launch */
    int32_t second_pass;
    int32_t in_place;
    int32_t range; /* of each sequence that this launch takes: one of the following */
    int32_t unused;
} pass_layout;

/* core/families/invariance.h explains the last two. */
#define WHOLE_SEQUENCE 0
#define BEFORE_REMAINDER 1
#define REMAINDER 2

/* What turns an op's own inputs into its gates. */
typedef struct {
    float dt_min;
    float dt_max;
    float decay_floor;
    float beta_max;
    int32_t step; /* what gives the additive update's beta: one of the following */
    int32_t raw_decay;
} gate_options;

#define STEP_AS_GIVEN 0
#define STEP_BY_SOFTPLUS 1
#define STEP_OF_ONE 2

#define LONG_CHUNK 64 /* the tokens between checkpoints, and also the keys of a slab */
#define SHARE_HEADS 8 /* that one work-group of the gradient kernels takes in turn */

/* ---- The kernels on matrix units ---- */

/* The tokens of a chunk. Beside a state of 128 keys, Intel's registers hold only one tile of them.
 */
#define TILE_CHUNK(body) ((body) == TILE_PTX ? 32 : 16)

/* A triangle is a panel of one tile, or of three: (0, 0), (1, 0) and (1, 1). */
#define TRIANGLE_ELEMENTS(chunk) ((chunk) * ((chunk) + 16) / 2)

/* The intra-chunk results for one head, as tiles_chunks.cl lays them out. */
#define TILE_RESULT_FLOATS(chunk, delta_rule)                                                      \
    (((delta_rule) ? 3 : 1) * TRIANGLE_ELEMENTS(chunk) / 2 + 6 * (chunk) + 32)

/* What a state pass is built for. */
#define WITH_OUTPUTS 0
#define WITH_CHECKPOINTS 1
#define BACKWARDS 2

/* ---- The calls ---- */

/* What a state pass stores for the gradient kernels, in elements of its own type. */
typedef struct {
    layout states; /* S or dS: [long chunks, heads, key_dim, value_dim] */
    layout tokens; /* e or w: [batch, time, heads, value_dim] */
} checkpoints;

/* Where the state after each of a sequence's first tokens goes. */
typedef struct {
    layout slots;
    layout pool;
} draft_pool;

/* The call of the decode kernel, and of every intra-chunk pass and state pass. */
typedef struct {
    pass_layout pass;
    layout log_decay;
    layout beta;
    layout A;
    layout dt_bias;
    layout D;
    layout z;
    gate_options options;
    float scale;
    int32_t delta_rule;
    int32_t l2norm;
    int32_t draft_count;
    /* Intel's GPUs hold the whole call in registers, so what no kernel needs together overlaps. */
    union {
        draft_pool drafts; /* for the decode kernel */
        checkpoints kept;  /* for the backward pass */
    } stores;

    /* The rest is for the backward pass alone. */
    int64_t gates;     /* [tokens, heads, 2]: log_decay and beta */
    int64_t norms;     /* [tokens, key heads, 2]: the factors on q and k */
    int32_t backwards; /* this pass takes dS from the last chunk to the first */
    int32_t keeps_gates;
} attention_call;

/* What every kernel that takes long chunks is given. */
typedef struct {
    sequences_layout sequences;
    layout q;
    layout k;
    layout d_out;
    checkpoints forwards; /* for ssd, its tokens are v */
    checkpoints backwards;
    int64_t gates;
    int64_t norms;
    int64_t triangles; /* M and N: [long chunks, key heads, shares, LONG_CHUNK, LONG_CHUNK] */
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
    int32_t first_side; /* of dq and dk, the first that is wanted */
    int32_t sides;      /* and how many are */
    int32_t unused;
} chunk_call;

typedef struct {
    chunk_call chunks;
    layout log_decay;
    layout beta;
    layout A;
    layout dt_bias;
    layout d_log_decay;
    layout d_beta;
    int64_t head_sums; /* [long chunks, 2, heads]: partial gradients of A and dt_bias */
    gate_options options;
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
    int64_t skip_sums; /* [long chunks, value_dim, heads], or negative if not wanted */
    int64_t ids;
} epilogue_call;

#endif
