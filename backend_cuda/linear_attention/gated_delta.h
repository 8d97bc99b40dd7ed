/* What the host passes to the gated delta rule's kernels. There are three forms:
 *
 *   recurrent   any type; for decoding and short sequences
 *   chunked     f16 and bf16 with key_dim to 256, on tensor cores: prepare, then walk,
 *               with summarise and chain between them if a sequence is split
 *   precise     the chunked form for all else, at f32 accuracy */
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_GATED_DELTA_H
#define BACKEND_CUDA_LINEAR_ATTENTION_GATED_DELTA_H

#include "backend_cuda/runtime/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    view q;
    view k;
    view v;
    view log_decay;
    view beta;
    view out;
    view state_in;
    view state_out;
    sequences sequences;
    schedule work;
    checkpoint_arrays checkpoints;
    void *intra_results; /* [chunks, heads]: what `prepare` leaves for the walk */
    /* f32 [summaries, heads, keys, columns], keys adjacent. The first `summary_columns` are N, and
     * then the segment's end state. The rest are M, or for a first segment its start state. */
    view summaries;
    int32_t heads;
    int32_t group; /* heads for each key head */
    int32_t key_dim;
    int32_t value_dim;
    int32_t keys;            /* key_dim, padded to a size that the kernels are built for */
    int32_t summary_columns; /* value_dim, padded */
    int32_t stages[SHAPES];  /* chunks that a walk holds in shared memory */
    float scale;
    bool l2norm;
    bool sm90a; /* it summarises and walks with the kernels of that folder */
} delta_call;

enum {
    DELTA_INTRA_BYTES = 16160,
    DELTA_MAX_STAGES = 3,
    DELTA_SUMMARY_STAGES = 2,
    DELTA_TF32X3_INTRA_BYTES = 2272,
};

/* What one kind of block needs. */
typedef struct {
    int columns; /* of the state */
    int stage_bytes;
    int other_bytes; /* of shared memory, besides the stages */
    float chunk_us;  /* on an H100; only the ratios of such times matter */
} block_needs;

block_needs delta_state_pass_needs(int keys, int shape);
block_needs delta_summary_needs(int keys);

/* Sequences shorter than `call->work.shortest`. */
cudaError_t launch_delta_recurrent(const delta_call *call, cudaStream_t stream);

cudaError_t launch_delta_intra(const delta_call *call, cudaStream_t stream);
cudaError_t launch_delta_reduce(const delta_call *call, cudaStream_t stream);
cudaError_t launch_delta_carry(const delta_call *call, cudaStream_t stream);
cudaError_t launch_delta_state_pass(const delta_call *call, int shared_bytes, cudaStream_t stream);
cudaError_t launch_delta_state_pass_sm90a(const delta_call *call, bool reduces,
                                          cudaStream_t stream);
cudaError_t launch_delta_deep_sm90a(const delta_call *call, bool reduces, cudaStream_t stream);
cudaError_t launch_delta_fused_sm90a(const delta_call *call, cudaStream_t stream);

cudaError_t launch_delta_tf32x3(const delta_call *call, int64_t sequence_bound,
                                cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
