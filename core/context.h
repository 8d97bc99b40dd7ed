/* The steps of a call, as core's files offer them to one another. */
#ifndef CORE_CONTEXT_H
#define CORE_CONTEXT_H

#include "core/backend.h"

/* Workspaces at least double, so this many reach MAX_BYTES. */
enum { MAX_WORKSPACES = 64 };

struct lr_context {
    const backend *backend;
    device *device;
    char selector[32];
    bool log;
    bool check_indices;
    struct lr_cache *caches; /* a list */
    /* The last is in use. Earlier ones stay where a captured graph may point at them. */
    lr_tensor workspaces[MAX_WORKSPACES];
    int workspace_count;
};

/* registry.c: the backends in the order that `auto` tries them, then NULL. */
extern const backend *const backends[];

/* fork.c: counts a backend's devices, which starts its driver. The child of a later fork has only
 * inherited that, and must not touch it. */
lr_status start_backend(const backend *b, int *devices);
bool is_inherited(const backend *b);
lr_status refuse_inherited(const backend *b);

/* select.c: finds the backend and device that the options or LINREC_BACKEND name. */
lr_status select_device(const lr_context_options *options, const backend **chosen, int *index);
void write_selector(const backend *b, int index, char selector[32]);

/* context.c: reads a caller's lr_call, or NULL, and fills in the queue. */
lr_status accept_call(lr_context *context, const lr_call *theirs, lr_call *call);

/* context.c: check that an accepted view is in the context's kind of memory, and is readable. */
lr_status accept_memory(const lr_context *context, const char *name, const lr_tensor *view);
lr_status accept_data(lr_context *context, const char *name, const lr_tensor *view);

/* validate.c: checks the descriptor in `j` against its schema and derives the rest of the job. A
 * query's outputs may be absent, and its data null. */
lr_status validate(lr_context *context, job *j, bool query);

/* validate.c: fails if a view is proved to overlap a tensor or gradient of the job, other than
 * itself and `except`. */
lr_status refuse_overlap(const job *j, const char *name, const lr_tensor *view,
                         const lr_tensor *except);

/* validate.c: fails unless what follows a descriptor's last field is zero. */
lr_status check_reserved(const lr_op *op, const char *name, const any_args *descriptor);

/* gradients.c: checks `grads` against the validated descriptor, and drops the forward's outputs. */
lr_status validate_gradients(lr_context *context, job *j, bool query);

/* gradients.c: zeroes the rows of pools' gradients that no sequence has, and with no sequence at
 * all, every gradient. */
lr_status clear_unused_gradients(const lr_context *context, const job *j);

/* gradients.c: gives an empty sequence its outgoing state's gradient, for plan.skips_empty. */
lr_status pass_empty_sequences(const lr_context *context, const job *j);

/* validate.c: the dense view, without data, that an output field should have. */
lr_tensor output_view(const job *j, int32_t memory, int index);

/* check_indices.c: names the first bad offset or slot. Those on a device are read back for that
 * only if the context or the call asks. */
lr_status check_indices(lr_context *context, const job *j, const lr_call *call);

/* check_indices.c: fails, once, if a kernel has met a bad index. `waited`: the queue is empty. */
lr_status report_index_fault(const lr_context *context, void *queue, bool waited);

/* cache_batch.c: fails if the job is bound to a cache, but does not fit its batch. */
lr_status check_cached_batch(const lr_context *context, const job *j);

/* workspace.c: finds the job `bytes` of the call's workspace, or else of the context's. */
lr_status workspace_acquire(lr_context *context, const lr_call *call, int64_t bytes, job *j);
int64_t workspace_needed(const plan *p);

/* workspace.c: checks the call's `saved`, if it has one that the plan uses, and gives it to the
 * job. */
lr_status accept_saved(lr_context *context, const lr_call *call, const plan *p, job *j);

/* stage.c: dense stand-ins, in the workspace, for the fields that a plan stages. */
typedef struct {
    lr_tensor original[2][MAX_FIELDS]; /* fields, then gradients */
    int64_t offset[2][MAX_FIELDS];
} staging;

void stage_reserve(const job *j, plan *p, staging *s);
lr_status stage_inputs(const lr_context *context, job *j, const plan *p, staging *s);
lr_status stage_outputs(const lr_context *context, const job *j, const plan *p, const staging *s);

/* dispatch.c: a call up to the point where it would touch a device. */
typedef struct {
    job job;
    plan plan;
    staging staging;
    int64_t spare_saved; /* where the workspace has room for a `saved` that backward is not given */
} request;

/* dispatch.c: validates and plans the request, whose job has its op and pass. */
lr_status prepare_request(lr_context *context, const void *args, const void *grads, bool query,
                          request *r);

/* dispatch.c: stages and runs a prepared request whose job has its queue and workspace. */
lr_status run_request(lr_context *context, request *r);

/* compose.c: ops that are made of others. Their steps are taken twice: all are planned, and only
 * then is any run. */
typedef struct stepper stepper;

/* A tensor [batch, time, width] in the workspace, for what passes between steps. */
typedef struct {
    int64_t width;
    int32_t dtype;
} buffer_size;

typedef struct composition {
    int buffers;
    void (*size_buffers)(const job *, buffer_size *of_buffer);
    lr_status (*take_steps)(const job *, const lr_tensor *buffers, stepper *);
} composition;

lr_status take_step(stepper *s, const lr_op *op, const void *args);
lr_status take_copy(stepper *s, const lr_tensor *to, const lr_tensor *from);
lr_status plan_composed(lr_context *context, const job *j, plan *p);
lr_status run_composed(lr_context *context, const job *j, const plan *p);

#endif
