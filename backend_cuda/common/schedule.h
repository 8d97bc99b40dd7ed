/* The schedule: a call's chunks and segments. With offsets, only the device can lay those out.
 *
 * A sequence that is split in time takes three launches. The split reduction summarises every
 * segment but the last, carry propagation turns the summaries into boundary states, and the state
 * pass then takes each segment from its own.
 *
 * A sequence with snapshots is instead a chain: it is cut at each snapshot into segments that one
 * block takes one after another. Each ends in its snapshot's row, from which its follower starts.
 * If few tokens remain after the last snapshot, they are left to the decode kernel. */
#ifndef BACKEND_CUDA_COMMON_SCHEDULE_H
#define BACKEND_CUDA_COMMON_SCHEDULE_H

#include "backend_cuda/common/sequences.h"
#include "backend_cuda/common/split_heuristic.h"
#include "backend_cuda/common/tables.h"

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
    /* In a chain: */
    unsigned follower;  /* the index of the next segment, or 0 */
    int64_t row_before; /* the snapshot that it starts from, or -1 */
    int64_t row_after;  /* the snapshot that it ends in, or -1 */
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
    int32_t filled; /* groups_fill_device holds for these lengths and the schedule's `groups` */
} schedule_counts;

/* The decode steps that cost about as much as one chunk. */
enum { BREAK_EVEN = 12 };

typedef struct {
    int64_t chunk_tokens;   /* a power of two, or 0 if no chunked kernel follows */
    int64_t shortest;       /* shorter sequences are left to the decode kernel */
    bool leaves_remainders; /* so are those of core/families/invariance.h */
    /* The shorter sequences have chunks too, but only for their checkpoints. The decode kernel then
     * writes their outputs again, and their states. */
    bool lists_short;
    /* The call wants each row's own summary. Every segment is then reduced from the identity, and
     * row_parts counts an empty one after them. Backwards, it wants only the first state's
     * gradient. The first segment is then reduced too, and no state pass follows. */
    bool summarises;
    int64_t chunk_bound;
    /* Followers are listed from an index that is never handed out to a block. */
    unsigned first_follower;
    unsigned most_followers; /* 0 if there are no chains */
    split_costs costs;
    int64_t groups;      /* of heads, if `filled` chooses between kernels; otherwise 0 */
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

/* What cuts sequences short of their offsets. */
typedef struct {
    index_table ends;        /* of a round, or absent */
    device_tables snapshots; /* it has none unless there are chains */
} schedule_cuts;

/* Bounds the offsets, zeroes the outputs outside every sequence, and fills in the schedule. */
cudaError_t launch_schedule(const sequences *s, const schedule *work, const schedule_cuts *cuts,
                            const token_outputs *outputs, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
