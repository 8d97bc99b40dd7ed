/* The cuda backend's services to its ops' host code. */
#ifndef BACKEND_CUDA_RUNTIME_DEVICE_H
#define BACKEND_CUDA_RUNTIME_DEVICE_H

#include "backend_cuda/linear_attention/call.h"
#include "backend_cuda/runtime/launch.h"
#include "core/recurrence.h"

typedef struct {
    device base;
    int multiprocessors;
    int block_shared_bytes; /* the most that a block may have */
    bool sm90a;             /* the kernels of that folder may run */
    uint64_t *fault; /* the word of core/index_fault.h, in host memory that kernels can write */
    struct cublas *cublas; /* NULL until an op needs it */
} cuda_device;

/* From a pass that has set the message itself. */
#define CUDA_ERROR_REPORTED cudaErrorApiFailureBase

enum { STATIC_SHARED_BYTES = 512 }; /* that a walk has besides what its launch asks for */

/* An op's passes run with the job's device current. */
#define CUDA_KERNEL(name)                                                                          \
    lr_status cuda_##name##_plan(const job *, plan *);                                             \
    cudaError_t enqueue_##name##_forward(const job *, const plan *);
#define CUDA_BACKWARD(name) cudaError_t enqueue_##name##_backward(const job *, const plan *);
KERNEL_OPS(CUDA_KERNEL)
BACKWARD_OPS(CUDA_BACKWARD)

/* ---- operands.c ---- */

view make_view(const lr_tensor *tensor);
run_view make_run_view(const lr_tensor *tensor);

/* The fold of a tensor [batch, time, 1, 1], within the sequences. */
partial_sums token_partials(const sequences *s, int64_t tokens, view to, const float *parts,
                            int64_t count, int64_t part_pitch);

/* The fold of a parameter [channels] or [channels, rows] from parts [count][...][channels]. */
partial_sums parameter_partials(const lr_tensor *gradient, const float *parts, int64_t count,
                                int64_t part_pitch);

/* The fold of a parameter [rows, columns] from parts [count][rows][columns]. */
partial_sums matrix_partials(view to, int64_t rows, int64_t columns, const float *parts,
                             int64_t count);

/* The regions of a plan that a schedule uses. An op numbers its own from SCHEDULE_REGIONS. */
enum { BOUNDS, COUNTS, FIRST_CHUNK, CHUNKS, REDUCED, SEGMENTS, SPLIT_SEQUENCES, SCHEDULE_REGIONS };

/* For a plan. */
const char *chunked_name(bool tf32x3, bool sm90a);

/* Lets a schedule whose walks are set split sequences, where that could pay. */
void allow_splits(const job *j, schedule *work, block_cost summary);

/* Whether the recurrent kernel takes all of a packed decode step, whatever its lengths, which saves
 * the launches of a chunked form with nothing to do. */
bool takes_only_steps(const job *j, int32_t algorithm);

/* Reserves room for the job's offsets, and for a schedule whose sizes are set. */
void plan_schedule(const job *j, const schedule *work, plan *p);

/* Completes the schedule as far as the host can, and points it at that room. */
sequences place_schedule(const job *j, const plan *p, schedule *work);

/* Launches nothing unless the job has offsets. */
cudaError_t enqueue_schedule(const job *j, const sequences *s, const schedule *work);

/* The same, for an op that has no chunked form. */
void plan_bounds(const job *j, plan *p);
cudaError_t enqueue_sequences(const job *j, const plan *p, sequences *s);

/* ---- ops/range.c: the passes of gated_delta and ssd, as ops/range.h describes them ---- */

/* All zeros for a pass that is not checked. */
typedef struct {
    void *summaries;
    int32_t *exceeded;
    bool is_fallback;
} range_check;

/* Launches nothing for a fallback, or for a pass that is not checked. */
cudaError_t enqueue_range_check(const job *j, range_check check, const recurrence_call *c);

/* The same going forward, where it also puts the schedule's work under the check's condition. */
cudaError_t guard_forward(const job *j, range_check check, const sequences *s, schedule *work);

/* What range.c plans and enqueues, once or twice. */
void plan_delta_pass(const job *j, plan *p);
void plan_ssd_pass(const job *j, plan *p);
cudaError_t enqueue_delta_forms(const job *j, const plan *p, range_check check);
cudaError_t enqueue_ssd_forms(const job *j, const plan *p, range_check check);

/* ---- ops/recurrence.c: the backward pass of gated_delta and ssd ---- */

/* How a job's chunks are walked backwards, as far as its sizes say. */
schedule delta_schedule(const job *j);
schedule ssd_schedule(const job *j);

/* Its history is saved only if the tensor cores take every sequence. */
int64_t saved_checkpoints_bytes(const job *j, const schedule *work);
checkpoint_arrays saved_checkpoints(const job *j);

bool is_tf32x3_backward(const job *j, const recurrence *r);

/* All but what lies in the workspace. */
recurrence_call describe_recurrence_call(const job *j, const recurrence *r);

void plan_recurrence_backward(const job *j, plan *p);
cudaError_t enqueue_recurrence_backward(const job *j, const plan *p, range_check check);

#endif
