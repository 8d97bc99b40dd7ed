/* Cutting a sequence at its snapshots, into one interval for each round of core/rounds.h. Offsets
 * and snapshots may be on a device, so every backend runs this. The file is C, CUDA and OpenCL C.
 */
#ifndef CORE_FAMILIES_INTERVALS_H
#define CORE_FAMILIES_INTERVALS_H

#include "core/families/index_tables.h"

/* A round reads each member, over all sequences, as one of its index tensors. A sequence that has
 * already ended has no tokens, and -1 in the rest. */
typedef struct {
    int64_t begin;
    int64_t end;
    int64_t from;    /* the row of state_out that the interval before it went to */
    int64_t to;      /* its own row there: a snapshot's, or for the last interval slots_out's */
    int64_t carried; /* its row among the states in the workspace */
} interval;

/* Writes a sequence's column of `intervals`, which is [rounds, sequences + 1]. With `drafts_first`
 * there are two rounds, and the first has all of the snapshots. Returns a fault, or 0. */
ANYWHERE int cut_sequence(const index_tables *t, int64_t sequence, IN_MEMORY interval *intervals,
                          int64_t rounds, bool drafts_first) {
    const token_range own = tokens_of(t, sequence);
    const int64_t length = own.end - own.begin;
    const int64_t pitch = t->size.sequences + 1;
    const bool exists = sequence < t->size.sequences;
    int fault = 0;
    int64_t highest = 0;
    int64_t round = 0;
    interval last = {own.begin, own.begin, -1, -1, sequence};
    for (int64_t i = 0; exists && i < t->size.snapshots; i++) {
        const snapshot next = read_snapshot(t, sequence, i, length, &highest, &fault);
        if (next.row >= 0 && drafts_first) {
            last.end = own.begin + next.tokens;
        } else if (next.row >= 0) {
            const interval cut = {last.end, own.begin + next.tokens, last.to, next.row, sequence};
            intervals[round++ * pitch + sequence] = last = cut;
        }
    }
    if (drafts_first) {
        last.end = length <= t->size.snapshots ? own.end : last.end;
        intervals[round++ * pitch + sequence] = last;
    }

    const interval rest = {last.end, own.end, last.to, exists ? final_row(t, sequence, &fault) : -1,
                           sequence};
    const interval none = {own.end, own.end, -1, -1, -1};
    if (rest.begin < rest.end || rest.to >= 0)
        intervals[round++ * pitch + sequence] = rest;
    while (round < rounds)
        intervals[round++ * pitch + sequence] = none;
    return fault;
}

#endif
