/* Where the sequences of a call lie, and which slots they use. */
#ifndef BACKEND_CUDA_COMMON_SEQUENCES_H
#define BACKEND_CUDA_COMMON_SEQUENCES_H

#include "backend_cuda/runtime/launch.h"
#include "core/index_fault.h"

/* Offsets or slots, and where a kernel reports one that is out of range. */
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
    /* With offsets, their [count + 1] values as the schedule kernel has bounded them. */
    int64_t *bounds;
    int64_t *ends; /* [count]: the bounds from the second on, except in a round */
} sequences;

#endif
