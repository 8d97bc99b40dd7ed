/* The cuda backend's services to its ops' host code. */
#ifndef BACKEND_CUDA_RUNTIME_H
#define BACKEND_CUDA_RUNTIME_H

#include "backend_cuda/launch.h"
#include "core/backend.h"

typedef struct {
    device base;
    int multiprocessors;
    int block_shared_bytes; /* the most that a block may have */
} cuda_device;

/* An op's `enqueue` runs with the job's device current. */
#define CUDA_KERNEL(name)                                                                          \
    lr_status cuda_##name##_plan(const job *, plan *);                                             \
    cudaError_t cuda_##name##_enqueue(const job *, const plan *);
OPS(CUDA_KERNEL)

#define CUDA_TRY(call)                                                                             \
    do {                                                                                           \
        const cudaError_t tried = (call);                                                          \
        if (tried != cudaSuccess)                                                                  \
            return tried;                                                                          \
    } while (0)

/* ---- operands.c ---- */

view make_view(const lr_tensor *tensor);

/* The regions of a plan that a schedule uses. An op numbers its own from SCHEDULE_REGIONS. */
enum { BOUNDS, COUNTS, FIRST_CHUNK, CHUNKS, SUMMARISED, SEGMENTS, CHAINS, SCHEDULE_REGIONS };

/* Reserves room for the job's offsets, and for a schedule whose sizes are set. */
void plan_schedule(const job *j, const schedule *work, plan *p);

/* Completes the schedule as far as the host can, and points it at that room. */
sequences place_schedule(const job *j, const plan *p, schedule *work);

#endif
