/* What the host passes to every kernel of linear attention. The names are those of
 * core/families/recurrence.h, and docs/algorithms.md describes the stages.
 *
 * The forward pass has four forms:
 *
 *   decode    a token at a time, in any type, for decoding and short sequences
 *   small     the delta rule on a few short prompts in bf16, in one launch
 *   chunked   f16 and bf16 with up to 256 keys, on tensor cores
 *   3xTF32    the chunked form for everything else, at f32 accuracy
 *
 * The backward pass has the last two, and runs these kernels in order:
 *
 *   forward pass   for checkpoints that were not saved, and for ssd's output before its gate
 *   epilogue       with ssd's z, its gradient and that of D
 *   intra-chunk    each chunk's gates and triangles
 *   state pass     dS back through the chunks, and dv; it stores dS and w for the next kernel
 *   gradients      all chunks at once: dq, dk and the terms of the gates' gradients
 *   finish         adds up what different blocks have found
 *
 * On Hopper, one kernel may take the place of the state pass and the gradient kernel.
 *
 * A keyed call has the same stages in both passes, in the kernels that keyed.cuh describes. */
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_CALL_H
#define BACKEND_CUDA_LINEAR_ATTENTION_CALL_H

#include "backend_cuda/common/schedule.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    /* The chunked kernels are built for 64, 128 and 256 keys. With the most, a warp holds 16
       columns of the state in 128 registers. */
    MIN_TILE_KEYS = 64,
    MAX_TILE_KEYS = 256,
    SM90A_BACKWARD_KEYS = 128,    /* Hopper's backward state pass is built for this size alone */
    FUSED_BACKWARD_COLUMNS = 128, /* and for these columns when it is fused with the gradients */
    /* A chunk is long enough to keep the tensor cores busy, and short enough for one warp to invert
       its triangle. */
    TILE_CHUNK = 64,
    /* At f32 accuracy, a longer chunk's triangles would cost more than they save. */
    TF32X3_CHUNK = 16,
};

typedef struct {
    view q;
    view k;
    view v;
    /* Among the backward pass's arguments, this is ssd's output before its gate, which the epilogue
     * kernel replaces by its gradient. */
    view out;
    view state_in;
    view state_out;
    view log_decay;
    view beta;
    view A;
    view dt_bias;
    view D;
    view z;
    view a;
    view b;
    view bonus;
} attention_views;

/* What the forward state pass stores for the backward pass, as the blocks of stored.cuh. They are
 * transposed, and each strip has 16 columns of a head as its rows. */
typedef struct {
    void *states; /* [chunks, heads, strips, keys / 16]: S before each chunk, or null */
    void *u;      /* [chunks, heads, strips, 4]: each token's update, for the delta rule */
    int64_t strips;
} checkpoint_arrays;

/* The partial gradients that the keyed gradient kernel leaves. Those that are not wanted are null.
 */
typedef struct {
    float *by_token; /* [heads, slabs, tokens]: of beta, or of a decay without a key axis */
    float *
        by_head[2]; /* [checkpoints, slabs, heads]: of A_log, and of a dt_bias without a key axis */
    float *by_key[2]; /* [checkpoints, heads, key_dim]: of a dt_bias with one, and of bonus */
} keyed_sums;

typedef struct {
    attention_views args;
    sequences sequences;
    schedule work;

    int32_t heads;
    int32_t group; /* the heads that share one head of q and k */
    int32_t key_dim;
    int32_t value_dim;
    int32_t keys; /* key_dim, padded to a size that the kernels are built for */
    float scale;
    float dt_min;
    float dt_max;
    float decay_floor;
    float beta_max;
    bool raw_decay;
    bool delta_rule;
    bool keyed;
    bool unit_beta;
    bool l2norm;
    bool softplus;
    bool backward;

    /* The plan's choices: */
    bool sm90a_state_pass;
    bool remainders; /* the decode kernel takes those of core/families/invariance.h instead */
    /* The decode kernel follows the state pass, but need not wait for it. */
    bool decodes_beside;
    int32_t summary_columns;      /* value_dim, padded to whole blocks */
    int32_t shape_stages[SHAPES]; /* the pipeline stages of the delta rule's state pass on sm_80 */
    int32_t stages;               /* those of its split reduction, and of the other state passes */
    int32_t columns;              /* of a block of ssd's state pass */
    /* Of the forward state pass. Backwards and in the small form, the most that a block may have.
     */
    int32_t shared_bytes;
    int64_t sequence_bound; /* the most sequences that can have chunks */

    /* Arrays in the workspace, or in `saved`: */
    checkpoint_arrays checkpoints;
    void *
        intra_results; /* [chunks, heads], with four times the chunks in the 3xTF32 backward pass */
    void *grams;       /* [chunks, groups]: ssd's C B^T, in the forward pass */
    /* f32 [summaries, heads, keys, columns], with keys adjacent. The first `summary_columns` hold
     * N, which carry propagation replaces by the segment's end state. The rest hold the delta
     * rule's M, or for a sequence's first segment its start state. */
    view summaries;
    float *summary_decays; /* [summaries, heads]: ssd's M, which is a scalar */
    view transition;       /* where a whole row's M goes, if the call is for summaries */

    /* The rest is for the backward pass alone. */
    attention_views grads;
    void *d_states;    /* dS after each chunk, like checkpoints.states; null if only dv is wanted */
    void *w;           /* like checkpoints.u; null for ssd, or without d_states */
    void *gates;       /* [chunks, heads] */
    void *low_terms;   /* [chunks, heads], for the delta rule in 16 bits */
    float *gate_terms; /* [chunks, heads, slabs] */
    float *head_sums;  /* [2, chunks, heads]: partial gradients of A and dt_bias */
    float *skip_sums;  /* [chunks, heads, value_dim]: partial gradients of D */
    /* Where the gradient kernel writes dq and dk: to the caller's tensors, or with `in_parts` to
     * f32 [shares * batch, ...]. */
    view key_parts[2];
    keyed_sums sums;
    int64_t batch;
    int32_t slabs;  /* the blocks of the gradient kernel that divide a chunk's keys */
    int32_t shares; /* the blocks that divide a group's heads */
    bool tf32x3;    /* the activations are then f32 or f16 */
    bool in_parts;
    bool sums_skips; /* the gradient kernel finds D's gradient, and the epilogue does not run */
} attention_call;

typedef cudaError_t attention_launcher(const attention_call *c, cudaStream_t stream);

/* ---- The forward kernels ---- */

/* The bytes of the intra-chunk results for one chunk, which the kernels assert. */
enum {
    DELTA_INTRA_BYTES = 16160,
    SSD_INTRA_BYTES = 768,
    SSD_GRAM_BYTES = 10240,
    TF32X3_INTRA_BYTES = 2336,
    SSD_TF32X3_INTRA_BYTES = 1152,
};

enum {
    MAX_STAGES = 3,
    SSD_WIDE = 64, /* columns, which with MAX_TILE_KEYS take 128 registers of each state warp */
    SSD_NARROW = 32,
};

/* What one kind of block needs. */
typedef struct {
    int columns; /* of the state */
    int stage_bytes;
    int other_bytes; /* of shared memory, besides the stages */
    float chunk_us;  /* on an H100; only the ratios of such times matter */
} block_needs;

block_needs delta_state_pass_needs(int keys, int shape);
block_needs delta_reduce_needs(int keys);
int ssd_state_pass_shared_bytes(int keys, int columns, int stages, bool gated);

typedef struct {
    device_tables tables;
    view pool;
} snapshot_call;

/* Takes the sequences that are shorter than `work.shortest`. With snapshots, which may be null, it
 * also takes what remains of longer ones after their last snapshot, if that is as short. */
cudaError_t launch_decode(const attention_call *c, const snapshot_call *snapshots,
                          cudaStream_t stream);

cudaError_t launch_keyed_decode(const attention_call *c, const snapshot_call *snapshots,
                                cudaStream_t stream);

/* Does the same as launch_decode, without snapshots, for the calls that suit it. */
bool suits_batch_decode(const attention_call *c);
attention_launcher launch_batch_decode;

/* Needs no schedule, and takes sequences of every length. A block has SMALL_COLUMNS of a head. */
enum { SMALL_COLUMNS = 64, MOST_SMALL_SEQUENCES = 31 };
attention_launcher launch_small_delta;

attention_launcher launch_delta_intra;
attention_launcher launch_delta_reduce;
attention_launcher launch_delta_carry;
attention_launcher launch_delta_state_pass;
attention_launcher launch_delta_reduce_sm90a;
attention_launcher launch_delta_state_pass_sm90a;
attention_launcher launch_delta_fused_sm90a;
attention_launcher launch_delta_reduce_256_sm90a;
attention_launcher launch_delta_state_pass_256_sm90a;

attention_launcher launch_ssd_intra;
attention_launcher launch_ssd_reduce;
attention_launcher launch_ssd_carry;
attention_launcher launch_ssd_state_pass;
attention_launcher launch_ssd_fused_sm90a;

attention_launcher launch_tf32x3_intra;
attention_launcher launch_tf32x3_state_pass;

/* ---- The backward kernels ---- */

enum {
    BACKWARD_GATES_BYTES = 1024,
    BACKWARD_INTRA_BYTES = 11296,
    BACKWARD_LOW_TERMS_BYTES = 5120,
    BACKWARD_TERMS_BYTES = 768,
    BACKWARD_STATE_PASS_COLUMNS = 64,
    /* A block of the gradient kernel takes a slab of the keys, whose five sums fill its registers,
       and a slice of the columns in each step. */
    BACKWARD_SLAB = 128,
    BACKWARD_SLICE = 32,
    /* At f32 accuracy, shared memory limits both. */
    BACKWARD_TF32X3_SLAB = 32,
    BACKWARD_TF32X3_SLICE = 16,
};

attention_launcher launch_pass_empty;
attention_launcher launch_backward_epilogue;
attention_launcher launch_backward_intra;
attention_launcher launch_backward_reduce;
attention_launcher launch_backward_state_pass;
attention_launcher launch_backward_reduce_sm90a;
attention_launcher launch_backward_state_pass_sm90a;
attention_launcher launch_backward_fused_sm90a;
attention_launcher launch_backward_tf32x3_intra;
attention_launcher launch_backward_tf32x3_state_pass;
attention_launcher launch_backward_gradients;
attention_launcher launch_backward_gradients_sm90a;
attention_launcher launch_finish_gates;
attention_launcher launch_finish_keys;

/* ---- The keyed form, in both passes ---- */

enum { KEYED_SLAB = 32, SM90A_KEYED_KEYS = 128 };

typedef struct {
    int64_t intra_bytes; /* for each chunk of each head */
    int64_t
        strip_bytes; /* of checkpoints, for 16 columns of a head over CHECKPOINT_CHUNKS chunks */
    block_needs state_pass;
} keyed_needs;

keyed_needs measure_keyed(const attention_call *c);

attention_launcher launch_keyed_intra;
attention_launcher launch_keyed_state_pass; /* in a backward call, in both directions */
attention_launcher launch_keyed_state_pass_sm90a;
attention_launcher launch_keyed_gradients;

#ifdef __cplusplus
}
#endif
#endif
