/* What the host code of both scans passes to their kernels. A lane owns one channel, and takes a
 * run of tokens at a time. */
#ifndef BACKEND_CUDA_SCAN_SCAN_H
#define BACKEND_CUDA_SCAN_SCAN_H

#include "backend_cuda/common/sequences.h"
#include "core/families/segments.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { RUN_CHANNELS = 32, RUN = 16 };

/* A tensor [batch, time, channels], as run_tiles.cuh moves it. Its lines lie along the axis that is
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
    int32_t unit; /* the bytes in which whole tiles move: 16, 8 for a 16-bit type, or else 0 */
    int32_t dtype;
    int32_t by_time;    /* a line is one channel's run, and otherwise one token's channels */
    int32_t size_shift; /* log2 of the bytes of an element */
    int32_t line_shift; /* log2 of the bytes of a line */
    int32_t skews;      /* its lines can move as the skewed runs of skewed.cuh */
} run_view;

run_view make_run_view(const lr_tensor *tensor);

/* Propagates carries. Each boundary has `width` values, and then as many factors. The kernel adds
 * to each value its factor times the value before it, going from the first boundary or, with
 * `backward`, from the last. */
cudaError_t launch_carry(const sequences *s, const segmentation *split, float *boundaries,
                         int64_t width, bool backward, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
