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
#include "core/schema.h"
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
    any_args args; /* every view accepted, and options of 0 resolved */
    sizes size;
    int32_t act; /* the activation type */
    sequence_fields sequences;
    device *device;
    void *queue;
    lr_tensor workspace; /* set for `run`; aligned to WORKSPACE_ALIGNMENT */
} job;

enum { WORKSPACE_ALIGNMENT = 256, MAX_REGIONS = 16 };

/* What a kernel needs for a job. Its size must not shrink as batch, time or sequences grow. */
typedef struct {
    const char *name;            /* of the kernel, for LINREC_LOG */
    uint32_t staged;             /* a bit for each field that the kernel wants dense */
    int64_t workspace_bytes;     /* so far */
    int64_t region[MAX_REGIONS]; /* offsets in the workspace, under the backend's own indices */
} plan;

/* Adds count * bytes to the workspace, and returns their offset. */
int64_t plan_reserve(plan *p, int64_t count, int64_t bytes);

/* Stages each activation and `out` whose last axis is not adjacent in memory. */
void plan_dense_rows(const job *j, plan *p);

typedef struct {
    lr_status (*plan)(const job *, plan *);      /* may refuse; reads no data; launches nothing */
    lr_status (*run)(const job *, const plan *); /* fails only if the device does */
} kernel;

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
    const kernel *(*forward)(const device *);

    lr_status (*allocate)(device *, int64_t bytes, void **data);
    void (*release)(device *, void *data);
    /* The one strided copy, within the device's memory. It converts types. */
    lr_status (*copy)(device *, void *queue, const lr_tensor *to, const lr_tensor *from);

    /* The rest are NULL where memory is the host's. */

    /* Copies dense bytes to or from the host, and waits. */
    lr_status (*transfer)(device *, void *queue, const lr_tensor *to, const lr_tensor *from);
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

/* A region of a host or CUDA workspace. */
static inline void *job_region(const job *j, const plan *p, int index) {
    return (char *)view_start(&j->workspace) + p->region[index];
}

/* The most chunks that the job's sequences of at least `shortest` tokens can make. */
int64_t job_chunk_bound(const job *j, int64_t chunk_tokens, int64_t shortest);

/* The most of its sequences that can have at least `shortest` tokens. */
int64_t job_sequence_bound(const job *j, int64_t shortest);

/* A sequence takes the chunked form from this many tokens, given the backend's break-even. */
int64_t shortest_chunked(int32_t algorithm, int64_t break_even);

#ifdef __cplusplus
}
#endif
#endif
