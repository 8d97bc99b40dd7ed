/* What the host passes to the Mamba-2 scan's kernels. There are three forms:
 *
 *   recurrent   any type; for decoding and short sequences
 *   chunked     f16 and bf16 with state_dim to 256, on tensor cores: prepare, then walk. If a
 *               sequence is split, summarise and chain come between them
 *   precise     the chunked form for all else, at f32 accuracy
 *
 * To share gated_delta's primitives, kernels see a state as [keys, columns], which are state_dim
 * and head_dim. */
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_SSD_H
#define BACKEND_CUDA_LINEAR_ATTENTION_SSD_H

#include "backend_cuda/runtime/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    view x;
    view dt;
    view A;
    view B;
    view C;
    view D;
    view z;
    view dt_bias;
    view out;
    view state_in;
    view state_out;
    sequences sequences;
    schedule work;
    checkpoint_arrays checkpoints;
    void *grams;         /* [chunks, groups]: C B^T */
    void *intra_results; /* [chunks, heads]: what else `prepare` leaves for the walk */
    /* f32 [summaries, heads, keys, 2 summary_columns], keys adjacent. The first half is a segment's
     * own part of its end state, and then all of that. The second is a first segment's start. */
    view summaries;
    float *summary_decays; /* [summaries, heads] */
    int32_t heads;
    int32_t group; /* heads in each */
    int32_t head_dim;
    int32_t state_dim;
    int32_t keys;            /* state_dim, padded to a size that the kernels are built for */
    int32_t columns;         /* of a walk's block */
    int32_t summary_columns; /* head_dim, padded to those */
    int32_t stages;          /* chunks that a walk holds in shared memory */
    float dt_min;
    float dt_max;
    bool softplus;
} ssd_call;

enum {
    SSD_GRAM_BYTES = 10240,
    SSD_INTRA_BYTES = 768,
    SSD_TF32X3_INTRA_BYTES = 1152,
    SSD_MAX_STAGES = 3,
    SSD_WIDE = 64, /* columns; with MAX_TILE_KEYS, 128 registers of each state warp */
    SSD_NARROW = 32,
};

/* For the call's keys, columns, stages and z. */
int ssd_state_pass_shared_bytes(const ssd_call *c);

/* Sequences shorter than `c->work.shortest`. */
cudaError_t launch_ssd_recurrent(const ssd_call *c, cudaStream_t stream);

cudaError_t launch_ssd_intra(const ssd_call *c, cudaStream_t stream);
cudaError_t launch_ssd_reduce(const ssd_call *c, cudaStream_t stream);
cudaError_t launch_ssd_carry(const ssd_call *c, cudaStream_t stream);
cudaError_t launch_ssd_state_pass(const ssd_call *c, cudaStream_t stream);

cudaError_t launch_ssd_tf32x3(const ssd_call *c, int64_t sequence_bound, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
