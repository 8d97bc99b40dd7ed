/* What the host passes to the kernels of the keyed form, under the names of core/families/keyed.h.
 * This file is both C and OpenCL C.
 *
 *   keyed_intra       all chunks at once: the gates, the operands and the triangles
 *   keyed_pass        the chunks in order, in either direction
 *   keyed_gradients   all chunks at once, from the checkpoints of both directions
 *   keyed_decode      a token at a time
 *
 * The second and third are written on primitives/tile.cl, and so run on matrix units or in FMAs.
 * The kind of update is read at run time, so that all kinds share their programs, except in the
 * state pass on matrix units.
 *
 * What one kernel leaves for another is in tiles of 16 x 16, each dense and by rows. They are bf16
 * for matrix units, and otherwise f32. */
#ifndef BACKEND_OPENCL_LINEAR_ATTENTION_KEYED_CALL_H
#define BACKEND_OPENCL_LINEAR_ATTENTION_KEYED_CALL_H

#include "backend_opencl/linear_attention/calls.h"
#include "core/families/keyed.h"

#define KEYED_INTRA_ITEMS 64
#define KEYED_SLAB 64 /* the keys of one work-group of the gradient kernel */

/* The sub-groups of the state pass that share a column's keys. Beside the other tiles, Intel's
 * registers hold 64 keys on matrix units, and 16 in FMAs. */
#define KEYED_KEY_GROUPS(body, keys)                                                               \
    ((body) == TILE_PTX ? 1 : (body) == TILE_FMA ? (keys) / 16 : (keys) / 64)

/* A record has the intra-chunk results for one chunk of one head:
 *
 *   floats   lambda for each padded key, and then RECORD_FLOATS more, at the places below
 *   tiles    each operand that the update has, for each 16 keys
 *            four triangles by reader and by writer, with T in the place of <a, b>
 *            in the backward pass, the four for that direction
 *
 * In bf16 a second record follows, with the low terms of an ill-conditioned chunk. */
#define Q_FACTORS 0
#define K_FACTORS 16
#define IS_ILL_CONDITIONED 32
#define RECORD_FLOATS 64

/* A strip has what both directions store for 16 columns of one head, between two checkpoints:
 *
 *   tiles    for each chunk: F, dO, E and V, in the slots of the operands whose gradients they give
 *            S before those chunks for each 16 keys, and then dS after them */

typedef struct {
    pass_layout pass; /* its `chunk` is the tokens that one id stands for */
    layout a;
    layout b;
    layout log_decay;
    layout beta;
    layout A;
    layout dt_bias;
    layout bonus;
    gate_options options;
    float scale;
    int32_t l2norm;
    int32_t recalls;  /* the update has a and b */
    int32_t writes_v; /* it has the term k v^T, and so is not KDA's */
    int32_t keys;     /* key_dim, padded */
    int32_t trains;
    int32_t backwards; /* the direction of this state pass */
    int32_t draft_count;
    /* If q, k, a and b are bf16, and they and the decay consist of aligned vec4s: the decay's type.
     */
    int32_t vec4_decay;
    int32_t unused;
    int64_t record_floats;
    int64_t record_pitch;
    int64_t strips; /* negative if none are stored */
    int64_t strip_floats;
    draft_pool drafts;
} keyed_call;

typedef struct {
    keyed_call keyed;
    layout d_a;
    layout d_b;
    layout d_log_decay; /* absent unless it has a key axis */
    int64_t tokens;
    /* Each of these is negative if it is not wanted. */
    int64_t key_parts; /* [2, tokens, heads, key_dim]: dq and dk */
    int64_t by_token;  /* [heads, slabs, tokens]: of beta, or of a decay without a key axis */
    int64_t by_key[3]; /* [chunks + 1, key_dim, heads]: of A_log, dt_bias and bonus */
} keyed_gradients_call;

#endif
