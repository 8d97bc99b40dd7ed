/* One of the portions of core/portions.h: its views of the whole call, and its own buffers. */
#ifndef CORE_PORTION_H
#define CORE_PORTION_H

#include "core/request.h"

/* A call of its own: some sequences of the whole, over some of its time. */
typedef struct {
    any_args args;
    any_args grads;
    bool backward;
    int64_t first_sequence;
    int64_t sequences;
    int64_t first_token; /* along the time axis */
    int64_t tokens;
} portion;

typedef struct {
    lr_context *context;
    const job *whole;
    const lr_call *call;
    int64_t room;     /* for a portion's workspace */
    int64_t *offsets; /* the whole call's, or NULL if it is not packed */
    /* Each wanted gradient of a parameter, and then room for a portion's. */
    float *sums[MAX_FIELDS];
} portion_runner;

/* Buffers that last as long as one step of the recursion. */
typedef struct {
    lr_tensor of[2 * MAX_FIELDS];
    int count;
} portion_buffers;

static inline bool is_parameter(const field *f) {
    return f->axes[1] != TIME && !(f->role & POOL) && f->type != LR_TYPE_INDEX;
}

/* Returns `count` of a portion's sequences, from its `first`. If they are packed, it keeps its
 * time. */
portion take_sequences(const job *j, portion p, int64_t first, int64_t count);
portion take_tokens(const job *j, portion p, int64_t first, int64_t count);

/* Returns a dense view of host data, in the shape of another tensor. */
lr_tensor on_host(const lr_tensor *like, int32_t dtype, void *data);

lr_status new_buffer(const portion_runner *x, portion_buffers *b, const lr_tensor *like,
                     lr_tensor *made);

/* Replaces an index tensor by a new one whose entries are `lowest` or more, `highest` or less, and
 * otherwise `shift` less than they were. If it is absent, the new one has the shape of `like`, and
 * starts from the numbers 0, 1, ... along its last axis. */
typedef struct {
    int64_t shift;
    int64_t lowest;
    int64_t highest;
} index_shift;
lr_status shift_indices(const portion_runner *x, portion_buffers *b, const lr_tensor *like,
                        index_shift by, lr_tensor *view);

/* ---- portion_time.c ---- */

/* The portions that take the place of one, in the order in which they must run. */
typedef struct {
    portion of[3];
    int count;
} portion_list;

/* Returns the tokens that a sequence must keep together at its end, for history_extra. */
int64_t fewest_tokens(const job *j);

/* Cuts a portion in time. It has at most one sequence, and more than fewest_tokens. */
lr_status cut_in_time(const portion_runner *x, portion_buffers *b, const portion *p,
                      portion_list *parts);

#endif
