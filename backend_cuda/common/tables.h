/* The index tables of core, for the kernels that store snapshots or histories. */
#ifndef BACKEND_CUDA_COMMON_TABLES_H
#define BACKEND_CUDA_COMMON_TABLES_H

#include "backend_cuda/runtime/launch.h"
#include "core/families/index_tables.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    index_tables of;
    uint64_t *fault; /* the word of core/index_fault.h */
} device_tables;

/* Runs cut_sequence of core/families/intervals.h for every sequence, and for the one after them. */
cudaError_t launch_cut_sequences(const device_tables *t, void *intervals, int64_t rounds,
                                 bool drafts_first, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
