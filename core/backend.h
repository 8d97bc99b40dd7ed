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
#include "core/families/index_tables.h"
#include "core/families/segments.h"
#include "core/schema.h"
#include "core/view.h"

#include <string.h>

/* An open device. Each backend embeds this at the start of its own struct. */
typedef struct {
    int index;
    void *queue;
    int threads;
    int vector_bits;
    /* A call that would need a larger workspace runs in portions (core/portions.h). It is 0 if
     * there is no limit. */
    int64_t most_workspace_bytes;
    char description[512];
} device;

/* The fields that say where sequences lie and which rows of a pool they use. Any of them may be
 * absent. For an op without state, `offsets` itself is null. */
typedef struct {
    const lr_tensor *offsets;
    const lr_tensor *slots_in;
    const lr_tensor *slots_out;
    const lr_tensor *snapshot_slots;
    const lr_tensor *snapshot_tokens;
    const lr_tensor *history_start;
    const lr_tensor *history_extra;
    const lr_tensor *conv_slots_in;
    const lr_tensor *conv_slots_out;
} sequence_fields;

/* What core adds to a job that is one round of a call (core/rounds.h, core/training_rounds.h). It
 * is zero in any other. */
typedef struct {
    /* i64 [sequences]: where each sequence ends, which may be before the next one's offset. */
    lr_tensor ends;
    lr_tensor snapshot_pool; /* in the place of state_out, for the snapshots alone */
    bool continues;          /* an earlier round has cleared the tokens outside sequences */
    bool is_step;            /* the job counts as a decode step */
} round_fields;

/* One validated call. It points into itself, so a copy is valid only while the original lives. */
typedef struct {
    const lr_op *op;
    bool backward;
    /* Every view has been accepted, and options of 0 have their defaults. In a backward call the
     * outputs are absent. */
    any_args args;
    any_args grads; /* all absent in a forward call */
    sizes size;
    int32_t act; /* the activation type */
    sequence_fields sequences;
    round_fields round;
    device *device;
    void *queue;
    lr_tensor workspace; /* set for `run`, and aligned to WORKSPACE_ALIGNMENT */
    /* A buffer of the plan's saved_bytes. The forward pass fills it if it is present. The backward
     * pass always has one, and must fill it first if `recomputes` is set. */
    lr_tensor saved;
    bool recomputes;
    /* In a forward job for a summary (core/summary.c), `out` is absent and the algorithm is
     * chunked. A backend's own summary kernels also get `transition`, with all four axes. */
    bool summarises;
    lr_tensor transition;
} job;

enum { WORKSPACE_ALIGNMENT = 256, SAVED_ALIGNMENT = 16, MAX_REGIONS = 24, MAX_CHOICE_BYTES = 2048 };

/* What a pass needs for a job, and how it will run. Its sizes must not shrink as the batch, the
 * time or the number of sequences grows. */
typedef struct {
    const char *name; /* of the kernel, for LINREC_LOG */
    /* For each field, and then each gradient, the type of the dense copy that the kernel wants, or
     * 0 if it takes the tensor as it is. */
    int8_t staged[2][MAX_FIELDS];
    bool skips_empty;          /* the backward pass leaves the states of empty sequences to core */
    bool grows_with_sequences; /* a forward pass reserves a chunk even for an empty sequence */
    int64_t workspace_bytes;   /* reserved so far */
    int64_t saved_bytes;       /* the same for both passes, whatever the strides */
    int64_t region[MAX_REGIONS]; /* offsets in the workspace, under the backend's own indices */
    /* The backend's own decisions, such as a variant and its block sizes. `plan` stores them and
     * `run` only loads them. They must not hold addresses or strides, which staging can change. */
    char choice[MAX_CHOICE_BYTES];
} plan;

#define STORE_CHOICE(p, value)                                                                     \
    do {                                                                                           \
        _Static_assert(sizeof(value) <= MAX_CHOICE_BYTES, "a plan has room for the choice");       \
        memcpy((p)->choice, &(value), sizeof(value));                                              \
    } while (0)

#define LOAD_CHOICE(p, value) memcpy(&(value), (p)->choice, sizeof(value))

/* Adds count * bytes to the workspace, and returns their offset. */
int64_t plan_reserve(plan *p, int64_t count, int64_t bytes);

/* Stages every activation, `out` and gradient of those whose last axis is not adjacent in memory,
 * or whose type is not `dtype`. A tensor that the pass writes may also be f32, and a weight
 * quantised. An absent grads.out becomes zeros, and one that would be rounded to f16 becomes f32,
 * since it may be outside f16's range. */
void plan_dense_rows(const job *j, int32_t dtype, plan *p);

/* `plan` may refuse a job, but reads no data and launches nothing. `run` fails only if the device
 * does. A backward job has at least one sequence by the time that it runs. */
typedef struct {
    lr_status (*plan)(const job *, plan *);
    lr_status (*run)(const job *, const plan *);
} kernel_pass;

/* One op's entry in a backend's table. A pass that is left null is refused as unsupported. */
typedef struct {
    kernel_pass forward;
    kernel_pass backward;

    /* Finds both parts of a summary in one pass, in the jobs that it suits. For the others, core
     * runs `forward` twice. */
    bool (*can_summarise)(const job *);
    kernel_pass summary;
    /* Returns whether `forward` would store a job's snapshots by itself, at any counts, if the job
     * were packed. It must be able to plan every job with an f32 pool in that way. */
    bool (*can_chain)(const job *);
    /* For causal_conv, the kernel of core/history.h. Without one, `forward` takes those jobs too.
     */
    lr_status (*store_history)(const job *, const lr_tensor *lookbacks);
    /* For mamba2 with norm_ranks, in a job that has tokens. Given the norm's input [batch, time,
     * inner], it writes `squares` and takes the shard's own factor out of `out` again. Given an
     * absent view, it does what lr_mamba2_finish promises. */
    lr_status (*rescale)(const job *, const lr_tensor *norm_input);
    /* For an op that is made of others: kernels that take the place of its steps in the jobs that
     * they suit. They may use the buffers between the steps. */
    bool (*can_fuse)(const job *);
    lr_status (*run_fused)(const job *, const lr_tensor *buffers);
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

    /* Returns the kernel table, which is indexed by op_id. */
    const kernel *(*kernels)(const device *);

    lr_status (*allocate)(device *, int64_t bytes, void **data);
    void (*release)(device *, void *data);
    /* The one strided copy, within the device's memory. It converts types, and writes zeros if
     * `from` is absent and `to` is of a float type. */
    lr_status (*copy)(device *, void *queue, const lr_tensor *to, const lr_tensor *from);

    /* Runs cut_sequence of core/families/intervals.h for every sequence, and for the one after
     * them. `intervals` is in the job's workspace. */
    lr_status (*cut_sequences)(const job *, const lr_tensor *intervals, bool drafts_first);
    /* Zeroes the job's outputs for the tokens outside every sequence. Its workspace has room for
     * its offsets as i64, and a device leaves them there as it has bounded them. */
    lr_status (*clear_outside)(const job *);
    /* Of two arrays that follow each other from an offset in the job's workspace, adds the second
     * to the first. Without this, a backward pass takes all of its sequences at once. */
    lr_status (*add_floats)(const job *, int64_t offset, int64_t count);

    /* The rest are NULL where memory is the host's. */

    /* Copies dense bytes to or from the host, and waits. */
    lr_status (*transfer)(device *, void *queue, const lr_tensor *to, const lr_tensor *from);
    /* Enqueues a copy of dense i64 from the host, which is free to change them at once. */
    lr_status (*upload)(device *, void *queue, const lr_tensor *to, const lr_tensor *from);
    /* Reads and clears the word of core/index_fault.h. It may wait only if the caller just has. */
    lr_status (*take_fault)(device *, void *queue, bool waited, uint64_t *fault);
    lr_status (*synchronize)(device *, void *queue);
    /* These refuse a queue or a buffer that the device can tell is not its own. */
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

/* Returns the number of sequences. For an op without state, those are the rows of the batch. */
static inline int64_t job_sequences(const job *j) {
    return j->size.of[j->sequences.offsets ? SEQUENCES : BATCH];
}

/* Points the job's sequence_fields at its own descriptor. */
void link_sequences(job *j);

/* Returns the indices that govern the pool at this field, or the pair of pools that it is in. */
sequence_fields pool_sequences(const job *j, int index);

/* Returns the same for kernels whose memory has addresses. `pool` is the field of a state_out, or
 * negative for the op's last. */
index_tables describe_indices(const job *j, int pool);

/* Returns the pool that a kernel's snapshots go to, or an absent view if it has none to store. */
lr_tensor job_snapshot_pool(const job *j, const lr_tensor *state_out);

/* Returns how many i64 a backend needs for the job's bounded offsets, and for its ends after
 * them. */
static inline int64_t job_bounds(const job *j) {
    return j->sequences.offsets->shape[0] + j->round.ends.shape[0];
}

/* Returns the dense view, without data, that an output field should have. */
lr_tensor output_view(const job *j, int32_t memory, int index);

/* Lists the tensors [batch, time, ...] that the pass writes, and returns how many there are. */
int job_token_outputs(const job *j, const lr_tensor *outputs[MAX_FIELDS]);

/* These return addresses in a host or CUDA workspace. */
static inline void *workspace_at(const job *j, int64_t offset) {
    return (char *)view_start(&j->workspace) + offset;
}

static inline void *job_region(const job *j, const plan *p, int index) {
    return workspace_at(j, p->region[index]);
}

/* Returns the most chunks that the job's sequences of at least `shortest` tokens can have. */
int64_t job_chunk_bound(const job *j, int64_t chunk_tokens, int64_t shortest);

/* Returns the most sequences of the job that can have at least `shortest` tokens. */
int64_t job_sequence_bound(const job *j, int64_t shortest);

/* Splits the job's sequences in time, if the rule says that this pays. */
segmentation job_segments(const job *j, split_rule rule);

/* Cuts every sequence into runs of `length` tokens, for an op that needs no boundary states. */
segmentation job_runs(const job *j, int64_t length);

/* A decode step has no more tokens than sequences. If they are packed, one sequence may still have
 * all the tokens. */
static inline bool is_decode_step(const job *j) {
    return j->size.of[BATCH] * j->size.of[TIME] <= j->size.of[SEQUENCES] || j->round.is_step;
}

/* The same, if each sequence may have a token for each of its snapshots. */
static inline bool is_draft_step(const job *j) {
    return !j->sequences.snapshot_tokens->dtype &&
           j->size.of[BATCH] * j->size.of[TIME] <=
               capped_product(j->size.of[SEQUENCES], j->size.of[SNAPSHOTS]);
}

/* Returns `tensor`, moved to an offset in the job's workspace. */
static inline lr_tensor in_workspace(const job *j, int64_t offset, lr_tensor tensor) {
    tensor.data = j->workspace.data;
    tensor.offset = j->workspace.offset + (uint64_t)offset;
    return tensor;
}

/* Returns the most packed sequences that one round of a backward pass takes
 * (core/training_rounds.h). */
enum { FEWEST_ROUND_SEQUENCES = 64, ROUND_TOKENS_A_SEQUENCE = 32 };
static inline int64_t round_sequences(const job *j) {
    return max64(j->size.of[TIME] / ROUND_TOKENS_A_SEQUENCE, FEWEST_ROUND_SEQUENCES);
}

/* Returns the fewest tokens with which a sequence takes the chunked form. */
int64_t shortest_chunked(int32_t algorithm, int64_t break_even);

#ifdef __cplusplus
}
#endif
#endif
