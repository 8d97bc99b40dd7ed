/* Splitting time, for ops whose channels are independent and too few to fill a device.
 *
 * A long sequence is cut into segments. A first pass summarises each from an empty state, a chain
 * turns the summaries into the true states at the seams, and a second pass walks each segment from
 * its own. Backward does the same with gradients, from the other end.
 *
 * Nothing needs a table. Tokens are numbered through the whole batch, and pieces of one length that
 * do not overlap have distinct `number / length`: that indexes the seam after a segment, and the
 * checkpoint after a run. Packed segments take the id `number / length + sequence`, which leaves a
 * gap after some sequences. */
#ifndef CORE_SEGMENTS_H
#define CORE_SEGMENTS_H

#include "core/arithmetic.h"

typedef struct {
    int64_t length;    /* of a segment */
    int64_t whole;     /* a sequence is split if it is longer than this */
    int64_t row_parts; /* the segments of a sequence of all `time` tokens; 1: none is split */
    int64_t ids;
    /* For the workspace. These do not shrink as a call grows. */
    int64_t most_boundaries;
    int64_t most_ids;
} segmentation;

ANYWHERE int64_t parts_of(const segmentation *s, int64_t tokens) {
    return tokens > s->whole ? ceil_div(tokens, s->length) : 1;
}

/* Segments are whole runs, whatever a backend's run is. */
enum { SEGMENT_MULTIPLE = 16 };

typedef struct {
    int64_t side_by_side; /* the segments that fill the device */
    int64_t most_unsplit; /* with only this many times the sequences, two passes do not pay */
    int64_t shortest;
    int64_t longest; /* 0: no limit */
} split_rule;

#endif
