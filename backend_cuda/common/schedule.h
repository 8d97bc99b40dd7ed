/* The schedule: a call's chunks and segments. With offsets, only the device can lay those out.
 *
 * A sequence that is split in time takes three launches. The split reduction summarises every
 * segment but the last, carry propagation turns the summaries into boundary states, and the state
 * pass then takes each segment from its own. */
#ifndef BACKEND_CUDA_COMMON_SCHEDULE_H
#define BACKEND_CUDA_COMMON_SCHEDULE_H

#include "backend_cuda/common/sequences.h"
#include "backend_cuda/common/split_heuristic.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The chunks that one state pass takes in order, which are a whole sequence's unless it is split.
 */
typedef struct {
    span tokens;
    int64_t sequence;
    int64_t first_chunk;
    int32_t summary; /* the index of this segment's summary; the previous segment's is one less */
    int32_t mirror;  /* the same for the backward pass, which counts from the other end */
    bool first;
    bool last;
} scheduled_segment;

/* The summaries of one split sequence. */
typedef struct {
    int32_t first;
    int32_t count;
} split_sequence;

typedef struct {
    int64_t segments;
    int64_t summaries;
    int64_t split_sequences;
    int32_t shape;
    unsigned taken; /* work tiles that have been handed out so far */
} schedule_counts;

typedef struct {
    int64_t chunk_tokens; /* 0 if no chunked kernel follows */
    int64_t shortest;     /* shorter sequences are left to the decode kernel */
    int64_t chunk_bound;
    split_costs costs;
    condition condition; /* if it fails, there are no chunks and no segments */

    /* Without offsets, the host fills in these: */
    schedule_counts known;
    int64_t row_chunks;
    int64_t row_parts;
    int64_t row_segment_chunks;

    /* With offsets, the schedule kernel fills in these: */
    schedule_counts *counts;
    int64_t *first_chunk; /* [sequences] */
    span *chunks;
    scheduled_segment *segments;
    scheduled_segment *reduced; /* the segments that the split reduction takes */
    split_sequence *split_sequences;
} schedule;

/* Tensors [batch, time, rows, columns] that a pass writes. One launch clears up to MAX_CLEARED,
 * which is enough for every op so far. */
enum { MAX_CLEARED = 5 };
typedef struct {
    view tensor[MAX_CLEARED];
    int64_t rows[MAX_CLEARED];
    int64_t columns[MAX_CLEARED];
    int32_t count;
} token_outputs;

/* Bounds the offsets, zeroes the outputs outside every sequence, and fills in the schedule. */
cudaError_t launch_schedule(const sequences *s, const schedule *work, const token_outputs *outputs,
                            cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
