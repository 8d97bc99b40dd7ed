/* The host's side of sequences.cl: offsets, and the windows that bound a launch's work. */
#ifndef BACKEND_OPENCL_COMMON_SEQUENCES_H
#define BACKEND_OPENCL_COMMON_SEQUENCES_H

#include "backend_opencl/common/calls.h"
#include "backend_opencl/runtime/launch.h"

/* The regions of a plan that sequences use. An op numbers its own from SEQUENCE_REGIONS. */
enum { BOUNDS, WINDOW_STATES, SEQUENCE_REGIONS };

/* The buffers for a kernel's SLOT_PARAMETERS. */
#define SLOT_BUFFERS(j)                                                                            \
    (j)->sequences.slots_in->data, (j)->sequences.slots_out->data, device_of(j)->faults

/* `state_floats` is the size of one sequence's state, or 0 for an op that needs no windows. */
void plan_sequences(const job *j, int64_t state_floats, plan *p);
sequences_layout make_sequences(const job *j, int64_t state_floats, const plan *p);
segments_layout make_segments(const job *j, const plan *p, segmentation split);

/* If the job has offsets, this bounds them and zeroes the pass's outputs outside the sequences. */
lr_status run_schedule(const job *j, const sequences_layout *s);

lr_status opencl_clear_outside(const job *j);

int64_t count_windows(const job *j, const sequences_layout *s);

/* Moves `s` to a window, and returns how many sequences a launch has to visit there. */
int64_t enter_window(const job *j, sequences_layout *s, int64_t window);

/* Submits what has been launched, if there are several windows. */
lr_status leave_window(const job *j, const sequences_layout *s);

/* Launches a kernel once for each window, from the first or from the last, with `groups_each`
 * work-groups for each sequence. `s` must point into a->call, since it is moved through the
 * windows. */
lr_status launch_windows(const job *j, sequences_layout *s, cl_kernel function, const arguments *a,
                         int64_t groups_each, int64_t group_items, bool backwards);

#endif
