/* The host code that both scans share. An item owns one channel, and takes a run of tokens at a
 * time. */
#ifndef BACKEND_OPENCL_SCAN_SCAN_H
#define BACKEND_OPENCL_SCAN_SCAN_H

#include "backend_opencl/common/sequences.h"
#include "backend_opencl/scan/calls.h"

/* Returns the tokens of a run. Intel's GPUs and CPUs have too few registers for the longer one. */
int run_tokens(const job *j);

/* Splits time until the device is full, with `slices` work-groups for each segment. It also bounds
 * one work-group's work. */
segmentation split_time(const job *j, int64_t slices);

/* Finds a kernel of a program that is built on run_tiles.cl. */
lr_status scan_kernel(const job *j, const char *const *sources, const char *name,
                      cl_kernel *function);

/* Launches such a kernel, whose work-groups update `states` floats for each channel. */
lr_status launch_segments(const job *j, const segments_layout *s, cl_kernel function, arguments a,
                          int64_t slices, int64_t states);

/* Each boundary has `width` values, and then as many factors. */
lr_status propagate_carries(const job *j, const segments_layout *s, int64_t boundaries,
                            int64_t width, bool backward);

#endif
