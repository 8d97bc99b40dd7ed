/* Splitting time, for ops whose channels are independent but too few to fill a device.
 *
 * A long sequence is cut into segments. The split reduction summarises each segment from an empty
 * state. Carry propagation turns the summaries into the true states at the boundaries between
 * segments. A last pass then scans each segment from its own boundary state. The backward pass does
 * the same with gradients, from the other end.
 *
 * No table is needed. Tokens are numbered through the whole batch, and spans of one length that do
 * not overlap have distinct values of `number / length`. That value indexes the boundary after a
 * segment, and the checkpoint after a run. Packed segments take the id `number / length +
 * sequence`, which leaves a gap after some sequences. */
#ifndef CORE_FAMILIES_SEGMENTS_H
#define CORE_FAMILIES_SEGMENTS_H

#include "core/arithmetic.h"

typedef struct {
    int64_t length; /* of a segment */
    int64_t whole;  /* a sequence is split if it is longer than this */
    /* The segments of a sequence that has all `time` tokens. If this is 1, no sequence is split. */
    int64_t row_parts;
    int64_t ids;
    /* These bounds size the workspace, and do not shrink as a call grows. */
    int64_t most_boundaries;
    int64_t most_ids;
} segmentation;

ANYWHERE int64_t parts_of(const segmentation *s, int64_t tokens) {
    return tokens > s->whole ? ceil_div(tokens, s->length) : 1;
}

/* A segment is a whole number of runs on every backend. */
enum { SEGMENT_MULTIPLE = 16 };

typedef struct {
    int64_t side_by_side; /* the number of segments that fills the device */
    /* Splitting takes two passes, so it must multiply the segments by more than this. */
    int64_t most_unsplit;
    int64_t shortest;
    int64_t longest; /* 0 for no limit */
} split_rule;

#endif
