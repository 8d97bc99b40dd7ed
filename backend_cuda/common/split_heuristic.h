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
    float us;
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

/* Returns the segments that it takes for both kernels of a split to fill the device. */
ANYWHERE int64_t side_by_side(const split_costs *p, int shape) {
    const int64_t slices = min64(p->state_pass[shape].slices, p->reduction.slices);
    return p->multiprocessors / (p->heads * slices);
}

/* Returns whether blocks that each take a whole sequence for one of `groups` keep four fifths of
 * the device busy. Ragged lengths are costed as in split_candidate. */
ANYWHERE bool groups_fill_device(const split_costs *p, int64_t groups, int64_t chunks,
                                 int64_t longest) {
    if (!groups || !chunks)
        return false;
    const int64_t waves = ceil_div(ceil_div(chunks, longest) * groups, p->multiprocessors);
    return 5 * chunks * groups >= 4 * waves * p->multiprocessors * longest;
}

/* Each shape is tried with as many parts as fill the device, with half as many, and so on. The host
 * takes the fastest of these candidates in a loop, and the schedule kernel gives each a lane. */
enum { HALVINGS = 16, SPLIT_CANDIDATES = SHAPES * HALVINGS };

/* Ragged lengths are costed as an equal number of chunks in sequences of the longest length. A
 * candidate that does not exist splits nothing, and is slower than any that does. */
ANYWHERE split_choice split_candidate(const split_costs *p, int64_t chunks, int64_t longest,
                                      int index) {
    const split_choice none = {NARROW, 1e30F, max64(longest, 1)};
    const int shape = index / HALVINGS;
    if (!chunks || !p->state_pass[shape].slices)
        return none;
    const int64_t count = (chunks + longest / 2) / longest;
    const int64_t filling = p->most_summaries ? max64(side_by_side(p, shape) / count, 1) : 1;
    const int64_t parts = filling >> index % HALVINGS;
    if (!parts)
        return none;
    const int64_t length = min64(max64(ceil_div(longest, parts), MIN_SEGMENT_CHUNKS), longest);
    const split_choice own = {shape, total_us(p, shape, count, ceil_div(longest, length), length),
                              length};
    return length == longest || chunks <= length * (p->most_summaries + 1) ? own : none;
}

#endif
