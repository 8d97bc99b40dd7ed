/* What a backend gives core, and what core hands a backend.
 *
 * Calls run one way: public function, validate, plan, stage, run. */
#ifndef CORE_BACKEND_H
#define CORE_BACKEND_H

#ifdef __cplusplus
extern "C" {
#endif

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/index_fault.h"
#include "core/schema.h"
#include "core/segments.h"
#include "core/view.h"

/* An open device. Each backend embeds this at the start of its own struct. */
typedef struct {
    int index;
    void *queue;
    int threads;
    int vector_bits;
    char description[256];
} device;

/* The fields that say where sequences lie and which rows they use. Any may be absent. */
typedef struct {
    const lr_tensor *offsets;
    const lr_tensor *slots_in;
    const lr_tensor *slots_out;
} sequence_fields;

/* One validated call. It points into itself, so it is never copied. */
typedef struct {
    const lr_op *op;
    bool backward;
    any_args args;  /* every view accepted, options of 0 resolved, and backward's outputs absent */
    any_args grads; /* all absent in a forward call */
    sizes size;
    int32_t act; /* the activation type */
    uint32_t
        shared; /* a bit for each field that came without its shared axis, as its gradient does */
    sequence_fields sequences;
    device *device;
    void *queue;
    lr_tensor workspace; /* set for `run`; aligned to WORKSPACE_ALIGNMENT */
    /* The plan's saved_bytes. Forward fills them if they are present. Backward always has them, and
     * with `recomputes` has to fill them first. */
    lr_tensor saved;
    bool recomputes;
} job;

enum { WORKSPACE_ALIGNMENT = 256, SAVED_ALIGNMENT = 16, MAX_REGIONS = 24 };

/* What a kernel needs for a job. Its size must not shrink as batch, time or sequences grow. */
typedef struct {
    const char *name; /* of the kernel, for LINREC_LOG */
    /* The type in which the kernel wants a dense copy of each field, and of each gradient; or 0. */
    int8_t staged[2][MAX_FIELDS];
    bool skips_empty;            /* backward leaves the states of empty sequences to core */
    int64_t workspace_bytes;     /* so far */
    int64_t saved_bytes;         /* the same for both passes; what they hold depends on no stride */
    int64_t region[MAX_REGIONS]; /* offsets in the workspace, under the backend's own indices */
} plan;

/* Adds count * bytes to the workspace, and returns their offset. */
int64_t plan_reserve(plan *p, int64_t count, int64_t bytes);

/* Stages each activation, `out` and gradient of those, unless its last axis is adjacent in memory
 * and it is of this type or, if the pass writes it, f32. An absent grads.out becomes zeros, and one
 * that would be rounded to f16 becomes f32, as it may be outside that range. */
void plan_dense_rows(const job *j, int32_t dtype, plan *p);

/* `plan` serves both passes. It may refuse, reads no data and launches nothing. The passes fail
 * only if the device does. Backward gets at least one sequence. */
typedef struct {
    lr_status (*plan)(const job *, plan *);
    lr_status (*forward)(const job *, const plan *);
    lr_status (*backward)(const job *, const plan *);
} kernel;

/* The entries of a table, for a backend whose KERNEL_NAME(op, step) names its functions. */
#define FORWARD_ENTRY(op)                                                                          \
    [OP_##op].plan = KERNEL_NAME(op, plan), [OP_##op].forward = KERNEL_NAME(op, forward),
#define BACKWARD_ENTRY(op) [OP_##op].backward = KERNEL_NAME(op, backward),
#define KERNEL_TABLE {KERNEL_OPS(FORWARD_ENTRY) BACKWARD_OPS(BACKWARD_ENTRY)}

typedef struct {
    bool usable;
    bool preferred; /* `auto` may pick it */
    char text[512]; /* what it is, or why it is not usable */
} device_summary;

typedef struct {
    const char *name;
    int32_t memory;

    /* Fails, with the reason and what to install, if there is no device. */
    lr_status (*count)(int *devices);
    void (*summarize)(int index, device_summary *);
    /* `index` is negative where an adopted queue is to decide the device. */
    lr_status (*open)(int index, const lr_context_options *, device **);
    void (*close)(device *);

    /* The kernel table, indexed by op_id. */
    const kernel *(*kernels)(const device *);

    lr_status (*allocate)(device *, int64_t bytes, void **data);
    void (*release)(device *, void *data);
    /* The one strided copy, within the device's memory. It converts types, and writes zeros if
     * `from` is absent and `to` is of a float type. */
    lr_status (*copy)(device *, void *queue, const lr_tensor *to, const lr_tensor *from);

    /* The rest are NULL where memory is the host's. */

    /* Copies dense bytes to or from the host, and waits. */
    lr_status (*transfer)(device *, void *queue, const lr_tensor *to, const lr_tensor *from);
    /* Enqueues a copy of dense i64 from the host, which is free to change them at once. */
    lr_status (*upload)(device *, void *queue, const lr_tensor *to, const lr_tensor *from);
    /* Reads and clears the word of core/index_fault.h. It may wait only if the caller just has. */
    lr_status (*take_fault)(device *, void *queue, bool waited, uint64_t *fault);
    lr_status (*synchronize)(device *, void *queue);
    /* Refuse what the device can tell is not its own. */
    lr_status (*accept_queue)(device *, void *queue);
    lr_status (*accept_view)(device *, const char *name, const lr_tensor *);
    /* Set where work can be recorded in a graph and replayed later. */
    bool (*capturing)(device *, void *queue);
} backend;

static inline const lr_tensor *job_tensor(const job *j, int index) {
    return (const lr_tensor *)((const char *)&j->args + j->op->fields[index].offset);
}

static inline const lr_tensor *job_gradient(const job *j, int index) {
    return (const lr_tensor *)((const char *)&j->grads + j->op->fields[index].offset);
}

/* For an op without state too, whose batch rows are its sequences. */
static inline int64_t job_sequences(const job *j) {
    return j->size.of[j->sequences.offsets ? SEQUENCES : BATCH];
}

/* Lists the tensors [batch, time, ...] that the pass writes, and returns how many there are. */
enum { MAX_TOKEN_OUTPUTS = 5 };
int job_token_outputs(const job *j, const lr_tensor *outputs[MAX_TOKEN_OUTPUTS]);

/* A region of a host or CUDA workspace. */
static inline void *job_region(const job *j, const plan *p, int index) {
    return (char *)view_start(&j->workspace) + p->region[index];
}

/* The most chunks that the job's sequences of at least `shortest` tokens can make. */
int64_t job_chunk_bound(const job *j, int64_t chunk_tokens, int64_t shortest);

/* The most of its sequences that can have at least `shortest` tokens. */
int64_t job_sequence_bound(const job *j, int64_t shortest);

segmentation job_segments(const job *j, split_rule rule);

/* Cuts every sequence into pieces of `length` tokens, for an op that needs no seams. */
segmentation job_runs(const job *j, int64_t length);

/* No more tokens than sequences. If they are packed, one of them may still have them all. */
static inline bool is_decode_step(const job *j) {
    return j->size.of[BATCH] * j->size.of[TIME] <= j->size.of[SEQUENCES];
}

/* A sequence takes the chunked form from this many tokens, given the backend's break-even. */
int64_t shortest_chunked(int32_t algorithm, int64_t break_even);

#ifdef __cplusplus
}
#endif
#endif
