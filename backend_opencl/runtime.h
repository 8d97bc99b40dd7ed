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
    int64_t compute_units;
    int sub_groups; /* 0 without Intel's of 16; 8 if it has those too; else 16 */
    bool is_gpu;
    bool log;
    uint64_t identity; /* a hash of the device and its driver, for the program cache */
    built_kernel *kernels;
    cl_mem faults; /* see faults.c */
    struct fault_words *fault_words;
    uint64_t calls;
} opencl_device;

#define OPENCL_KERNEL(name)                                                                        \
    lr_status opencl_##name##_plan(const job *, plan *);                                           \
    lr_status opencl_##name##_forward(const job *, const plan *);
#define OPENCL_BACKWARD(name) lr_status opencl_##name##_backward(const job *, const plan *);
KERNEL_OPS(OPENCL_KERNEL)
BACKWARD_OPS(OPENCL_BACKWARD)

/* ---- faults.c ---- */

lr_status open_faults(opencl_device *d);
lr_status opencl_take_fault(device *base, void *queue, bool waited, uint64_t *fault);

/* What a kernel's SLOT_PARAMETERS take. */
#define SLOT_BUFFERS(j)                                                                            \
    (j)->sequences.slots_in->data, (j)->sequences.slots_out->data,                                 \
        ((const opencl_device *)(j)->device)->faults

/* ---- program.c ---- */

/* The files of kernels/, embedded by the build. */
extern const char opencl_layout_h[], opencl_index_fault_h[], opencl_prelude_cl[],
    opencl_functions_cl[], opencl_copy_cl[], opencl_schedule_cl[], opencl_sequences_cl[],
    opencl_segments_cl[], opencl_strips_cl[], opencl_sums_cl[], opencl_quads_cl[],
    opencl_heads_cl[], opencl_chunks_cl[], opencl_legs_cl[], opencl_roster_cl[], opencl_seams_cl[];
extern const char opencl_gated_delta_cl[], opencl_gated_delta_recurrent_cl[],
    opencl_gated_delta_chunked_cl[], opencl_selective_scan_cl[], opencl_selective_scan_forward_cl[],
    opencl_selective_scan_backward_cl[], opencl_wkv4_cl[], opencl_token_shift_cl[], opencl_ssd_cl[],
    opencl_ssd_recurrent_cl[], opencl_ssd_chunked_cl[], opencl_causal_conv_cl[],
    opencl_rms_norm_cl[], opencl_linear_cl[];
extern const char opencl_recurrence_walk_cl[], opencl_long_chunks_cl[],
    opencl_recurrence_gradients_cl[], opencl_recurrence_finish_cl[], opencl_ssd_gate_backward_cl[],
    opencl_causal_conv_forward_cl[], opencl_causal_conv_backward_cl[], opencl_rms_norm_forward_cl[],
    opencl_rms_norm_backward_cl[];

enum { MAX_SOURCES = 6, MAX_OPTIONS = 128 };

/* A program: layout.h, prelude.cl and functions.cl, then these sources, with these -D options. */
typedef struct {
    const char *sources[MAX_SOURCES];
    char options[MAX_OPTIONS];
} recipe;

/* Builds the program on first use, from the disk cache if it is there. The device keeps
 * the kernel. */
lr_status opencl_kernel(opencl_device *d, const recipe *r, const char *name, cl_kernel *result);
void opencl_release_kernels(opencl_device *d);

/* ---- launch.c ---- */

layout make_layout(const lr_tensor *tensor);

/* Whether a tensor is absent, or its last axis is made of aligned quads of one type. */
bool has_quads(const lr_tensor *view, int32_t dtype);

/* A driver may reset a GPU whose launch runs for seconds. At 0.3 TFLOP/s, a small integrated GPU,
 * this many updates of a state's element by products take under one. */
#define LAUNCH_UPDATES ((int64_t)1 << 35)

/* A kernel's parameters are one struct, then buffers, then the index of the launch's
 * first group. */
typedef struct {
    const void *call;
    size_t call_bytes;
    void *const *buffers;
    int buffer_count;
    int64_t most_groups; /* in one launch, which bounds its work; 0: no limit */
} arguments;

lr_status opencl_launch(void *queue, cl_kernel function, const arguments *a, int64_t groups,
                        int64_t group_items);

/* Refuses a kernel whose work-groups the device cannot hold. */
lr_status opencl_fits(const opencl_device *d, int64_t group_items, int64_t local_bytes);

lr_status opencl_copy(device *d, void *queue, const lr_tensor *to, const lr_tensor *from);

/* ---- sequences.c ---- */

/* The regions of a plan that sequences use. An op numbers its own from SEQUENCE_REGIONS. */
enum { BOUNDS, CARRY, SEQUENCE_REGIONS };

/* For an op that walks windows with `state_floats` floats for each sequence; otherwise that
 * is 0. */
void plan_sequences(const job *j, int64_t state_floats, plan *p);
sequences_layout make_sequences(const job *j, int64_t state_floats, const plan *p);

/* With offsets: bounds them, and zeroes the pass's outputs outside the sequences. */
lr_status run_schedule(const job *j, const sequences_layout *s);

/* Where a region of the workspace starts, in floats. */
int64_t region_floats(const job *j, const plan *p, int region);

/* A dense tensor that starts there. */
lr_tensor workspace_tensor(const job *j, int64_t floats, int32_t dtype, int32_t rank,
                           const int64_t *shape);

int64_t count_windows(const job *j, const sequences_layout *s);

/* Moves `s` to a window, and returns how many sequences a launch has to visit there. */
int64_t enter_window(const job *j, sequences_layout *s, int64_t window);

/* Submits what has been launched for one of several windows. */
lr_status leave_window(const job *j, const sequences_layout *s);

/* Launches a kernel that walks sequences, `groups_each` work-groups to each, once for each window
 * of tokens. `s` is the part of a->call that it steps through the windows, from the
 * first or from the last. */
lr_status walk_windows(const job *j, sequences_layout *s, cl_kernel function, const arguments *a,
                       int64_t groups_each, int64_t group_items, bool backwards);

/* ---- heads.c: for ops whose state is a matrix [keys, columns] for each head ---- */

enum { RECORDS = SEQUENCE_REGIONS, HEAD_SEAMS, ROSTER, HEAD_REGIONS };

enum { UNSPLIT, BY_NUMBER, BY_MATRIX };

typedef struct {
    const lr_tensor *q;
    const lr_tensor *k;
    const lr_tensor *v;
    const lr_tensor *out;
    const lr_tensor *state_in;
    const lr_tensor *state_out;
    bool keys_last; /* in its states */
    int32_t algorithm;
    int strips;          /* of a chunked walk */
    int record_matrices; /* a record has this many rows for each token, and one more for each vector
                          */
    int record_vectors;
    const char *source; /* that both forms share */
    const char *recurrent_source;
    const char *chunked_source;
    const char
        *recurrent; /* the names of its kernels; without this one, empty sequences are left out */
    const char *prepare;
    const char *walk;
    bool backwards;
    int transfer; /* how its walk summarises, for legs.cl */
} head_op;

lr_status plan_heads(const job *j, const head_op *op, plan *p);

/* `call` begins with a walk_layout, which this fills in. Its buffers are those after WALK_BUFFERS.
 */
lr_status run_heads(const job *j, const head_op *op, const plan *p, walk_layout *call,
                    arguments own);

/* ---- ops/recurrence.c: the backward pass of gated_delta and ssd ---- */

lr_status opencl_recurrence_plan(const job *j, plan *p);
lr_status opencl_recurrence_backward(const job *j, const plan *p);

/* ---- segments.c: for ops that take a run of tokens at a time, with a channel to each item ---- */

/* The tokens of a run. Intel's GPUs, and CPUs, have too few registers for the longer one. */
int run_tokens(const job *j);

/* Splits time until `slices` work-groups to a segment fill the device, and bounds a
 * group's work. */
segmentation split_time(const job *j, int64_t slices);
segments_layout make_segments(const job *j, const plan *p, segmentation split);

/* The kernel `name` of a program that has strips.cl before these sources. */
lr_status strip_kernel(const job *j, const char *source, const char *more, const char *name,
                       cl_kernel *function);

/* Launches one, with `slices` work-groups to a segment, which update `states` floats a channel. */
lr_status launch_segments(const job *j, const segments_layout *s, cl_kernel function, arguments a,
                          int64_t slices, int64_t states);

/* Joins the seams of a linear recurrence: for each, `width` values and then as many factors. */
lr_status run_chain(const job *j, const segments_layout *s, int64_t seams, int64_t width,
                    bool backward);

/* Gradients that are sums of parts in the workspace, `pitch` apart. An absent one is skipped. The
 * first is [channels] or [channels, rows], from [count][rows][channels]; the second is [batch,
 * time, groups, rows], from [groups][count][rows][tokens]. */
lr_status fold_parameter_parts(const job *j, const lr_tensor *to, int64_t parts, int64_t count,
                               int64_t pitch);
lr_status fold_token_parts(const job *j, const sequences_layout *s, const lr_tensor *to,
                           int64_t parts, int64_t count, int64_t pitch);

/* The first again, from dense parts with room for one more. If the gradient is [channels], its rows
 * are added up too, in a second step. */
lr_status fold_matrix_parts(const job *j, const lr_tensor *to, int64_t rows, int64_t parts,
                            int64_t count);

#endif
