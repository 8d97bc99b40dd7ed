/* The opencl backend's services to its ops' host code. */
#ifndef BACKEND_OPENCL_RUNTIME_H
#define BACKEND_OPENCL_RUNTIME_H

#include "backend_opencl/kernels/layout.h"
#include "backend_opencl/loader.h"
#include "core/backend.h"

typedef struct built_kernel built_kernel;

typedef struct {
    device base;
    cl_device_id id;
    cl_context context;
    int64_t max_buffer_bytes;
    int64_t local_bytes;
    int64_t max_group_items;
    bool sub_groups; /* Intel's, of 16 */
    bool log;
    uint64_t identity; /* a hash of the device and its driver, for the program cache */
    built_kernel *kernels;
} opencl_device;

#define OPENCL_KERNEL(name)                                                                        \
    lr_status opencl_##name##_plan(const job *, plan *);                                           \
    lr_status opencl_##name##_run(const job *, const plan *);
OPS(OPENCL_KERNEL)

/* ---- program.c ---- */

/* The files of kernels/, embedded by the build. */
extern const char opencl_layout_h[], opencl_prelude_cl[], opencl_copy_cl[], opencl_sequences_cl[],
    opencl_schedule_cl[], opencl_gated_delta_cl[], opencl_gated_delta_recurrent_cl[],
    opencl_gated_delta_chunked_cl[];

enum { MAX_SOURCES = 3, MAX_OPTIONS = 128 };

/* A program: layout.h and prelude.cl, then these sources, with these -D options. */
typedef struct {
    const char *sources[MAX_SOURCES];
    char options[MAX_OPTIONS];
} recipe;

/* Builds the program on first use, from the disk cache if it is there. The device keeps the kernel.
 */
lr_status opencl_kernel(opencl_device *d, const recipe *r, const char *name, cl_kernel *result);
void opencl_release_kernels(opencl_device *d);

/* ---- launch.c ---- */

layout make_layout(const lr_tensor *tensor);

/* A kernel's parameters are one struct, then buffers, then the index of the launch's first group.
 */
typedef struct {
    const void *call;
    size_t call_bytes;
    void *const *buffers;
    int buffer_count;
} arguments;

lr_status opencl_launch(void *queue, cl_kernel function, const arguments *a, int64_t groups,
                        int64_t group_items);

/* Refuses a kernel whose work-groups the device cannot hold. */
lr_status opencl_fits(const opencl_device *d, int64_t group_items, int64_t local_bytes);

lr_status opencl_copy(device *d, void *queue, const lr_tensor *to, const lr_tensor *from);

/* ---- sequences.c ---- */

/* The regions of a plan that sequences use. An op numbers its own from SEQUENCE_REGIONS. */
enum { BOUNDS, CARRY, SEQUENCE_REGIONS };

/* For an op whose state has `state_floats` floats for each sequence. */
void plan_sequences(const job *j, int64_t state_floats, plan *p);
sequences_layout make_sequences(const job *j, int64_t state_floats, const plan *p);

/* With offsets: bounds them, and zeroes `out` [batch, time, rows, columns] outside the sequences.
 */
lr_status run_schedule(const job *j, const sequences_layout *s, const lr_tensor *out);

/* Launches a kernel that walks sequences, `groups_each` work-groups to each, once for each window
 * of tokens. `s` is the part of a->call that it steps through the windows. */
lr_status walk_windows(const job *j, sequences_layout *s, cl_kernel function, const arguments *a,
                       int64_t groups_each, int64_t group_items);

#endif
