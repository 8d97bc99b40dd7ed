/* The host's part of a schedule: its room in the workspace, and its launch. */
#ifndef BACKEND_CUDA_COMMON_SCHEDULE_PLAN_H
#define BACKEND_CUDA_COMMON_SCHEDULE_PLAN_H

#include "backend_cuda/common/schedule.h"
#include "backend_cuda/runtime/device.h"

/* The regions of a plan that a schedule uses. An op numbers its own from SCHEDULE_REGIONS. */
enum { BOUNDS, COUNTS, FIRST_CHUNK, CHUNKS, REDUCED, SEGMENTS, SPLIT_SEQUENCES, SCHEDULE_REGIONS };

/* Lets a schedule split sequences where that could pay. Its state passes must have their costs. */
void allow_splits(const job *j, schedule *work, block_cost reduction);

/* Returns the fastest split of equal rows. */
split_choice choose_split(const split_costs *p, int64_t rows, int64_t chunks);

/* Makes room in a schedule for chains, which cut sequences at the job's snapshots. */
void allow_chains(const job *j, schedule *work);

/* Reserves room for the job's offsets, and for a schedule whose sizes are set. */
void plan_schedule(const job *j, const schedule *work, plan *p);

/* Lays out the rows of a batch, whose lengths the host can see. Call it after plan_schedule. */
void split_rows(const job *j, schedule *work);

/* Lays out the rows of a batch for their summaries alone, in as many segments as fill the device.
 */
void split_for_summaries(const job *j, schedule *work);

/* Does the same for the gradients of the rows' first states, in the place of split_rows. Returns
 * false, and changes nothing, if the rows are packed or fill the device as they are. */
bool split_for_first_states(const job *j, schedule *work);

/* Points a schedule at its regions, and returns the job's sequences. */
sequences place_schedule(const job *j, const int64_t *region, schedule *work);

/* Returns the indices that govern a pool, as describe_indices does. */
device_tables make_tables(const job *j, int pool);

/* Launches the schedule kernel if the job has offsets. */
cudaError_t enqueue_schedule(const job *j, const sequences *s, const schedule *work);

/* These do the same for an op that has no chunked form. */
void plan_bounds(const job *j, plan *p);
cudaError_t enqueue_sequences(const job *j, const plan *p, sequences *s);

/* Returns the tokens of a batch row that the chunked kernels see. */
int64_t chunked_time(const job *j, const schedule *work);

#endif
