/* How a chunked walk fills the chip: by the columns that a block takes, and by splitting sequences
 * in time. The rule reads only sizes and the device, and runs on the host and the device alike. */
#ifndef BACKEND_CUDA_PACING_H
#define BACKEND_CUDA_PACING_H

#include "core/arithmetic.h"

enum { NARROW, WIDE, SHAPES };

/* A shorter segment would spend longer on its states than on its tokens. */
enum { MIN_SEGMENT_CHUNKS = 4 };

typedef struct {
    int32_t slices; /* blocks for one head; 0 if they do not fit the device */
    float chunk_us; /* one block's time for one chunk */
} block_cost;

typedef struct {
    int64_t heads;
    int64_t multiprocessors;
    int64_t most_summaries; /* that the workspace holds for each head */
    block_cost walks[SHAPES];
    block_cost summary;
} pacing;

typedef struct {
    int32_t shape;
    int64_t segment_chunks;
} pace;

/* The time of equal segments, whose last wave of blocks takes as long as a full one. */
ANYWHERE float waves_us(const pacing *p, block_cost cost, int64_t segments, int64_t chunks) {
    const float start_us = 6; /* launching, and loading and storing a state */
    return (float)divide_up(segments * p->heads * cost.slices, p->multiprocessors) *
           (start_us + (float)chunks * cost.chunk_us);
}

/* The time of `sequences` that are each in `parts` segments of `chunks` chunks. */
ANYWHERE float total_us(const pacing *p, int shape, int64_t sequences, int64_t parts,
                        int64_t chunks) {
    const float link_us = 1.5F; /* one step of the chain */
    return waves_us(p, p->summary, sequences * (parts - 1), chunks) + (float)(parts - 1) * link_us +
           waves_us(p, p->walks[shape], sequences * parts, chunks);
}

/* Ragged lengths count as so many sequences of the longest. */
ANYWHERE pace choose_pace(const pacing *p, int64_t chunks, int64_t longest) {
    pace best = {NARROW, greatest(longest, 1)};
    float best_us = 1e30F;
    for (int shape = 0; shape < SHAPES && chunks && p->walks[shape].slices; shape++) {
        const int64_t sequences = (chunks + longest / 2) / longest;
        const int64_t filling =
            p->multiprocessors / (sequences * p->heads * p->walks[shape].slices);
        for (int64_t parts = p->most_summaries ? greatest(filling, 1) : 1; parts; parts /= 2) {
            const int64_t length =
                least(greatest(divide_up(longest, parts), MIN_SEGMENT_CHUNKS), longest);
            const float us = total_us(p, shape, sequences, divide_up(longest, length), length);
            if (us < best_us && (length == longest || (chunks - 1) / length <= p->most_summaries)) {
                best_us = us;
                best.shape = shape;
                best.segment_chunks = length;
            }
        }
    }
    return best;
}

#endif
