/* What host code, in C, passes to the kernels that serve every op. Launchers only enqueue. */
#ifndef BACKEND_CUDA_RUNTIME_LAUNCH_H
#define BACKEND_CUDA_RUNTIME_LAUNCH_H

#include "backend_cuda/common/split_heuristic.h"
#include "core/arithmetic.h"
#include "core/index_fault.h"
#include "core/segments.h"

#include <cuda_runtime_api.h>
#include <linrec/linrec.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CUDA_TRY(call)                                                                             \
    do {                                                                                           \
        const cudaError_t tried = (call);                                                          \
        if (tried != cudaSuccess)                                                                  \
            return tried;                                                                          \
    } while (0)

/* A tensor of rank 4 or less. */
typedef struct {
    char *data; /* element [0, ..., 0]; null if absent */
    int64_t strides[4];
    int64_t rows; /* shape[0] */
    int32_t dtype;
    int32_t alignment; /* bytes, up to 16, of each run of adjacent elements; 0 if it has no runs */
} view;

/* Offsets or slots, and how a kernel reports one that is out of range (core/index_fault.h). */
typedef struct {
    const void *data; /* null if absent */
    int64_t stride;
    uint64_t *fault;
    int32_t dtype;
    int32_t fault_kind;
} index_view;

typedef struct {
    int64_t count;
    int64_t time;
    index_view offsets;
    index_view slots_in;
    index_view slots_out;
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
    int32_t mirror;  /* the same for a walk backwards, which counts them from the other end */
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
    unsigned taken; /* walks handed out so far */
} schedule_counts;

/* Kernels under a condition do nothing unless an earlier one has left its flag as wanted. */
typedef struct {
    const int32_t *flag; /* null: they always run */
    bool wanted;
} condition;

/* The work of a chunked kernel, which with offsets only the device can lay out.
 *
 * A split sequence takes three launches. One summarises each segment but the last, a chain turns
 * the summaries into states, and then every segment is walked from its own. */
typedef struct {
    int64_t chunk_tokens; /* 0: no chunked kernel follows */
    int64_t shortest;     /* shorter sequences are left out */
    int64_t chunk_bound;
    split_costs costs;
    condition condition; /* if it fails, there are no chunks and no segments */

    /* Without offsets: */
    schedule_counts known;
    int64_t row_chunks;
    int64_t row_parts;
    int64_t row_segment_chunks;

    /* With them: */
    schedule_counts *counts;
    int64_t *first_chunk; /* [sequences] */
    span *chunks;
    scheduled_segment *segments;
    scheduled_segment *reduced;
    split_sequence *split_sequences;
} schedule;

enum {
    MIN_TILE_KEYS = 64,  /* the tensor-core kernels are built for these sizes and the one between */
    MAX_TILE_KEYS = 256, /* a warp holds 16 columns of them in 128 registers */
    /* Long enough to keep the tensor cores busy, short enough for one warp to invert a triangle. */
    TILE_CHUNK = 64,
    /* One block: a longer chunk's triangles would cost more than they save at f32 accuracy. */
    TF32X3_CHUNK = 16,
};

/* The padded keys of the backward walk in sm90a/, and the shared memory that the
 * kernels there need. */
enum { SM90A_KEYS = 128, SM90A_SHARED_BYTES = 227 * 1024 };

/* What a chunked walk leaves for the backward pass, as the blocks of stored.cuh. They are
 * transposed, with 16 columns of a head as their rows. */
typedef struct {
    void *states; /* [chunks, heads, strips, keys / 16]: before each chunk; null if not wanted */
    void *u;      /* [chunks, heads, strips, 4]: what each token writes, for gated_delta */
    int64_t strips;
} checkpoint_arrays;

/* The tensors [batch, time, rows, columns] that a pass writes. */
enum { MAX_CLEARED = 5 };
typedef struct {
    view tensor[MAX_CLEARED];
    int64_t rows[MAX_CLEARED];
    int64_t columns[MAX_CLEARED];
    int32_t count;
} token_outputs;

/* With offsets: bounds them, zeroes the outputs outside every sequence, and fills in
 * the schedule. */
cudaError_t launch_schedule(const sequences *s, const schedule *work, const token_outputs *outputs,
                            cudaStream_t stream);

/* ---- For ops that take a run of tokens at a time, with a channel to each lane ---- */

enum { RUN_CHANNELS = 32, RUN = 16 };

/* A tensor [batch, time, channels], as strips.cuh moves it. Its lines lie along the axis that is
 * adjacent in memory. */
typedef struct {
    char *data; /* null if absent */
    int64_t row_bytes;
    int64_t token_bytes;
    int64_t channel_bytes;
    int64_t line_pitch;
    int64_t element_pitch;
    int64_t run_pitch;
    int64_t pass_pitch; /* between a lane's units */
    int32_t unit; /* the bytes in which whole strips move: 16, or 8 of a 16-bit type; else 0 */
    int32_t dtype;
    int32_t by_time;    /* a line is one channel's run; otherwise one token's channels */
    int32_t size_shift; /* log2 of the bytes of an element */
    int32_t line_shift; /* and of a line */
    int32_t skews;      /* its lines can move as skewed.cuh has them */
} run_view;

/* The seams of a linear recurrence: for each, `width` values and then as many factors. The chain
 * adds to each value its factor times the value before it, from the first seam or from the last. */
cudaError_t launch_carry(const sequences *s, const segmentation *split, float *boundaries,
                         int64_t width, bool backward, cudaStream_t stream);

/* A gradient that is a sum of partial ones:
 *
 *     to[i / time, i % time, group, row] = sum over p of parts[group][p][row][i] */
typedef struct {
    view to;
    const float *parts;
    int64_t count;      /* of parts in a group */
    int64_t part_pitch; /* in floats */
    int64_t length;
    int64_t time;
    int32_t groups;
    int32_t rows;
    const int64_t *first; /* if set, only i in [*first, *end) are summed */
    const int64_t *end;
    condition condition;
} partial_sums;

/* Does nothing if the gradient is absent. */
cudaError_t launch_partial_sums(const partial_sums *f, cudaStream_t stream);

cudaError_t launch_upload(int64_t *to, const int64_t *from, int64_t count, cudaStream_t stream);
cudaError_t launch_copy(const lr_tensor *to, const lr_tensor *from, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
