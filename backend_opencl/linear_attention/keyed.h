/* The host's side of the keyed form. keyed_call.h lists its kernels. */
#ifndef BACKEND_OPENCL_LINEAR_ATTENTION_KEYED_H
#define BACKEND_OPENCL_LINEAR_ATTENTION_KEYED_H

#include "backend_opencl/linear_attention/keyed_call.h"
#include "backend_opencl/linear_attention/state_pass.h"

lr_status opencl_keyed_plan_forward(const job *j, plan *p);
lr_status opencl_keyed_forward(const job *j, const plan *p);
lr_status opencl_keyed_plan_backward(const job *j, plan *p);
lr_status opencl_keyed_backward(const job *j, const plan *p);

/* The rest is what the two passes share. Their choice is a geometry, whose intra_floats are those
 * of one record, and whose chunk is the tokens that one id stands for. */

/* The buffers for a kernel's KEY_PARAMETERS. */
#define KEY_BUFFERS(t)                                                                             \
    (t)->q.data, (t)->k.data, (t)->a.data, (t)->b.data, (t)->log_decay.data, (t)->beta.data,       \
        (t)->A.data, (t)->dt_bias.data, (t)->bonus.data

static inline int64_t count_keyed_operands(const recurrence *r) {
    return 1 + 2 * has_keyed_operand(r, READER_A) + has_keyed_operand(r, WRITER_K);
}

/* Returns the floats that one tile takes in the workspace. */
static inline int64_t tile_floats(const geometry *g) {
    return g->on_tiles ? 128 : 256;
}

/* Reserves room for the sequences and the records, and stores the choice. */
lr_status plan_keyed_chunks(const job *j, const recurrence *r, bool on_tiles, plan *p, geometry *g);

keyed_call describe_keyed(const job *j, const recurrence *r, const plan *p, const geometry *g);

/* Returns the recipe of a program that is written on tiles. */
recipe keyed_recipe(const job *j, const geometry *g, const char *const *sources);

lr_status run_keyed_intra(const job *j, const recurrence_tensors *t, const geometry *g,
                          const keyed_call *call);

/* The pass takes v, out and the pools from `t`, whatever the call has. */
lr_status run_keyed_pass(const job *j, const recurrence_tensors *t, const geometry *g,
                         keyed_call call);

#endif
