/* One pass of a state through its sequences, with the intra-chunk kernel before it and the decode
 * kernel for short sequences. The forward pass is one of these, and the backward pass has two. */
#ifndef BACKEND_OPENCL_LINEAR_ATTENTION_STATE_PASS_H
#define BACKEND_OPENCL_LINEAR_ATTENTION_STATE_PASS_H

#include "backend_opencl/common/sequences.h"
#include "backend_opencl/linear_attention/calls.h"
#include "core/families/recurrence.h"

enum { INTRA_RESULTS = SEQUENCE_REGIONS, BOUNDARY_STATES, WORK_LIST, STATE_PASS_REGIONS };

/* What a segment's summary multiplies the state by. */
typedef enum { UNSPLIT, BY_SCALAR, BY_MATRIX } transfer_kind;

typedef struct {
    const char *const *sources;
    const char *intra; /* the names of its two kernels */
    const char *state_pass;
    /* The intra-chunk results have one row for each token of each matrix, and one for each vector.
     */
    int intra_matrices;
    int intra_vectors;
    transfer_kind transfer;
} chunked_program;

/* What the plan chooses. The fields that pass_layout also has mean the same there. */
typedef struct {
    const chunked_program *program;
    bool on_tiles; /* the kernels on matrix units stand in for the program's */
    int64_t keys;  /* padded for the kernels in FMAs, whose work-groups have that many items */
    int64_t chunk;
    int64_t shortest;
    bool invariant;
    int64_t chunk_ids; /* 0 if no sequence is long enough for chunks */
    int64_t state_floats;
    int64_t intra_floats;
    int64_t intra_items; /* of a work-group */
    int64_t items;       /* of a work-group of the state pass */
    int64_t columns;     /* the same */
    int64_t slices;      /* the work-groups across the values' columns */
    int64_t transfer_at;
    int64_t transfer;
    int64_t side_by_side; /* the segments that fill the device, or 0 if too few to split any */
    int64_t few;
    int64_t parts;
    int64_t part_chunks;
    int64_t carried; /* the offset of carried_states in the workspace */
} geometry;

/* Returns the fewest tokens with which a sequence is taken in chunks. */
static inline int64_t shortest_in_chunks(const recurrence *r) {
    enum { BREAK_EVEN = 8 }; /* decode steps that cost as much as one chunk */
    return shortest_chunked(r->algorithm, BREAK_EVEN);
}

static inline gate_options describe_gates(const recurrence *r) {
    return (gate_options){r->dt_min,
                          r->dt_max,
                          r->decay_floor,
                          r->beta_max,
                          r->unit_beta  ? STEP_OF_ONE
                          : r->softplus ? STEP_BY_SOFTPLUS
                                        : STEP_AS_GIVEN,
                          r->raw_decay};
}

/* Has two launches meet in the pool of carried_states, at each sequence's remainder. */
static inline void divide_at_remainders(pass_layout *chunks, pass_layout *remainders) {
    chunks->sequences.slots_out.dtype = remainders->sequences.slots_in.dtype = 0;
    chunks->range = BEFORE_REMAINDER;
    remainders->range = REMAINDER;
}

/* `strips` is the most that a work-group may take in FMAs. */
lr_status plan_state_pass(const job *j, const recurrence *r, const chunked_program *program,
                          int strips, bool on_tiles, plan *p, geometry *chosen);

/* Returns the call on the recurrence's arguments, without the fields of the backward pass. */
attention_call describe_attention(const job *j, const recurrence *r, const plan *p,
                                  const geometry *g);

/* Launches the kernels on the recurrence's arguments, which `call` must describe. */
lr_status run_state_pass(const job *j, const recurrence *r, const geometry *g,
                         attention_call *call);

#endif
