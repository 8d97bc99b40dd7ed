/* The split heuristic: how a state pass fills the GPU, by the number of columns that a block takes
 * and by splitting sequences in time. It reads only sizes and device properties, and runs on both
 * the host and the device. */
#ifndef BACKEND_CUDA_COMMON_SPLIT_HEURISTIC_H
#define BACKEND_CUDA_COMMON_SPLIT_HEURISTIC_H

#include "core/arithmetic.h"

enum { NARROW, WIDE, SHAPES };

/* A shorter segment would spend more time moving its states than on its tokens. */
enum { MIN_SEGMENT_CHUNKS = 4 };

typedef struct {
    /* The blocks for one head, or 0 if a block does not fit the device. */
    int32_t slices;
    float chunk_us; /* one block's time for one chunk */
} block_cost;

typedef struct {
    int64_t heads;
    int64_t multiprocessors;
    int64_t most_summaries; /* for each head, which is what the workspace holds */
    block_cost state_pass[SHAPES];
    block_cost reduction;
} split_costs;

typedef struct {
    int32_t shape;
    int64_t segment_chunks;
} split_choice;

/* Returns the time of equal segments. A last, partial wave of blocks takes as long as a full
 * one. */
ANYWHERE float waves_us(const split_costs *p, block_cost cost, int64_t segments, int64_t chunks) {
    const float start_us = 6; /* launching, and loading and storing a state */
    return (float)ceil_div(segments * p->heads * cost.slices, p->multiprocessors) *
           (start_us + (float)chunks * cost.chunk_us);
}

/* Returns the time of `count` sequences that are each split into `parts` segments of `chunks`
 * chunks. */
ANYWHERE float total_us(const split_costs *p, int shape, int64_t count, int64_t parts,
                        int64_t chunks) {
    const float link_us = 1.5F; /* one step of carry propagation */
    return waves_us(p, p->reduction, count * (parts - 1), chunks) + (float)(parts - 1) * link_us +
           waves_us(p, p->state_pass[shape], count * parts, chunks);
}

/* Picks the fastest block shape and segment length. Ragged lengths are costed as an equal number of
 * chunks in sequences of the longest length. */
ANYWHERE split_choice choose_split(const split_costs *p, int64_t chunks, int64_t longest) {
    split_choice best = {NARROW, max64(longest, 1)};
    float best_us = 1e30F;
    for (int shape = 0; shape < SHAPES && chunks && p->state_pass[shape].slices; shape++) {
        const int64_t count = (chunks + longest / 2) / longest;
        const int64_t filling =
            p->multiprocessors / (count * p->heads * p->state_pass[shape].slices);
        for (int64_t parts = p->most_summaries ? max64(filling, 1) : 1; parts; parts /= 2) {
            const int64_t length =
                min64(max64(ceil_div(longest, parts), MIN_SEGMENT_CHUNKS), longest);
            const float us = total_us(p, shape, count, ceil_div(longest, length), length);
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
