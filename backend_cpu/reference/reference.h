/* The reference backend: each op as plain float64 loops, to judge the others by. */
#ifndef BACKEND_CPU_REFERENCE_REFERENCE_H
#define BACKEND_CPU_REFERENCE_REFERENCE_H

#include "backend_cpu/reference/passes.h"
#include "core/families/recurrence.h"

#include <math.h>

/* These read and write an element of a tensor of rank 4 or less. An absent tensor reads as 0, and
 * ignores writes. */
double get(const lr_tensor *view, int64_t a, int64_t b, int64_t c, int64_t d);
void put(const lr_tensor *view, int64_t a, int64_t b, int64_t c, int64_t d, double value);

static inline double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static inline double softplus(double x) {
    return (x > 0 ? x : 0) + log1p(exp(-fabs(x)));
}

/* Returns silu of a gate's element, or 1 if the gate is absent. */
double gate_factor(const lr_tensor *gate, int64_t a, int64_t b, int64_t c, int64_t d);

/* The derivative of silu. */
static inline double silu_slope(double x) {
    return sigmoid(x) * (1 + x * sigmoid(-x));
}

/* The decay of one token and key, with its derivatives by what the call gave. */
typedef struct {
    double log;
    double by_dt; /* or by log_decay itself */
    double by_A_log;
} key_decay;

/* These are for gated_delta and gated_linear. */
key_decay get_decay(const recurrence *r, int64_t row, int64_t t, int64_t head, int64_t key);
double get_beta(const recurrence *r, int64_t row, int64_t t, int64_t head);

/* With these algorithms, the bits must not depend on where a call ends. */
static inline bool rounds_each_step(int32_t algorithm) {
    return algorithm == LR_ALGORITHM_RECURRENT || algorithm == LR_ALGORITHM_INVARIANT;
}

/* Zeroes the tensors [batch, time, ...] that the pass writes, for the tokens outside sequences. */
void clear_token_outputs(const job *j);

/* A sequence is tokens [begin, end) of one batch row. */
typedef struct {
    int64_t index;
    int64_t row;
    int64_t begin;
    int64_t end;
} sequence;

/* Visit the sequences in order with `for (sequence s = BEFORE_FIRST; next_sequence(j, &s);)`. */
#define BEFORE_FIRST ((sequence){.index = -1})
bool next_sequence(const job *j, sequence *s);

/* Returns the sequence's row of a pool, or -1 if it has none. */
int64_t pool_row(const lr_tensor *pool, const lr_tensor *slots, const sequence *s);

/* Returns the row for the state after token t, in a job whose snapshots are drafts, or -1. */
int64_t snapshot_row(const job *j, const sequence *s, int64_t t);

#endif
