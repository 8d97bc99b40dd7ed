/* Gradients that kernels leave in parts, to be added up in a fixed order. */
#ifndef BACKEND_CUDA_COMMON_PARTIAL_SUMS_H
#define BACKEND_CUDA_COMMON_PARTIAL_SUMS_H

#include "backend_cuda/common/sequences.h"

#ifdef __cplusplus
extern "C" {
#endif

/* to[i / time, i % time, group, row] = sum over p of parts[group][p][row][i] */
typedef struct {
    view to;
    float *parts;
    int64_t count;      /* of parts in a group */
    int64_t part_pitch; /* in floats */
    int64_t group_pitch;
    int64_t length;
    int64_t time;
    int32_t groups;
    int32_t rows;
    const int64_t *first; /* if set, only i in [*first, *end) are summed */
    const int64_t *end;
    condition condition;
} partial_sums;

/* Describes the sum into a tensor [batch, time, 1, 1], for the tokens within the sequences. */
partial_sums token_partials(const sequences *s, int64_t tokens, view to, float *parts,
                            int64_t count, int64_t part_pitch);

/* Describes the sum into a parameter [channels] or [channels, rows], from parts
 * [count][rows][channels]. */
partial_sums parameter_partials(const lr_tensor *gradient, float *parts, int64_t count,
                                int64_t part_pitch);

/* Describes the sum into a parameter [rows, columns], from parts [count][rows][columns]. */
partial_sums matrix_partials(view to, int64_t rows, int64_t columns, float *parts, int64_t count);

/* Launches up to MOST_PARTIAL_SUMS together, so none may read what another writes. It skips those
 * whose gradient is absent, and may overwrite the parts. */
enum { MOST_PARTIAL_SUMS = 5 };
cudaError_t launch_partial_sums(const partial_sums *list, int count, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
