/* What host code, in C, passes to the kernels that serve every op. Launchers only enqueue. */
#ifndef BACKEND_CUDA_LAUNCH_H
#define BACKEND_CUDA_LAUNCH_H

#include "backend_cuda/pacing.h"
#include "core/arithmetic.h"

#include <cuda_runtime_api.h>
#include <linrec/linrec.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A tensor of rank 4 or less. */
typedef struct {
    char *data; /* element [0, ..., 0]; null if absent */
    int64_t strides[4];
    int64_t rows; /* shape[0] */
    int32_t dtype;
    int32_t alignment; /* bytes, up to 16, of each run of adjacent elements; 0 if it has no runs */
} view;

typedef struct {
    int64_t count;
    int64_t time;
    view offsets;
    view slots_in;
    view slots_out;
    int64_t *bounds; /* with offsets: [count + 1], their bounded values, written by the schedule */
} sequences;

/* Tokens [begin, end) of one batch row. */
typedef struct {
    int64_t row;
    int64_t begin;
    int64_t end;
} span;

/* Chunks of one sequence that one walk takes in order: all of them, unless it is split. */
typedef struct {
    span tokens;
    int64_t sequence;
    int64_t first_chunk;
    int32_t summary; /* the index of its summary, or the one after that of the segment before it */
    int16_t first;
    int16_t last;
} segment;

/* The summaries of one split sequence. */
typedef struct {
    int32_t first;
    int32_t count;
} chain;

typedef struct {
    int64_t segments;
    int64_t summaries;
    int64_t chains;
    int32_t shape;
    unsigned taken; /* walks handed out so far */
} schedule_counts;

/* The work of a chunked kernel, which with offsets only the device can lay out.
 *
 * A split sequence takes three launches. One summarises each segment but the last, a chain turns
 * the summaries into states, and then every segment is walked from its own. */
typedef struct {
    int64_t chunk_tokens; /* 0: no chunked kernel follows */
    int64_t shortest;     /* shorter sequences are left out */
    int64_t chunk_bound;
    pacing pacing;

    /* Without offsets: */
    schedule_counts known;
    int64_t row_chunks;
    int64_t row_parts;
    int64_t row_segment_chunks;

    /* With them: */
    schedule_counts *counts;
    int64_t *first_chunk; /* [sequences] */
    span *chunks;
    segment *segments;
    segment *summarised;
    chain *chains;
} schedule;

/* With offsets: bounds them, zeroes `out` [batch, time, rows, columns] outside every sequence, and
 * fills in the schedule. */
cudaError_t launch_schedule(const sequences *s, const schedule *work, const view *out, int64_t rows,
                            int64_t columns, cudaStream_t stream);

cudaError_t launch_copy(const lr_tensor *to, const lr_tensor *from, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
