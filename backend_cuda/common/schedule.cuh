// How kernels read a schedule. Packed sequences have it in tables. The rows of a batch all have one
// length, so their chunks and segments follow by arithmetic, and no kernel has to run first.
#ifndef BACKEND_CUDA_COMMON_SCHEDULE_CUH
#define BACKEND_CUDA_COMMON_SCHEDULE_CUH

#include "backend_cuda/common/schedule.h"
#include "backend_cuda/common/sequences.cuh"

// Returns segment `part` of a sequence that is split into `parts`.
DEVICE scheduled_segment make_segment(const span &tokens, int64_t sequence, int64_t first_chunk,
                                      int64_t first_summary, int part, int parts,
                                      int64_t segment_chunks, int64_t chunk_tokens) {
    return {cut(tokens, part, segment_chunks * chunk_tokens),
            sequence,
            first_chunk + part * segment_chunks,
            int32_t(first_summary) + part,
            int32_t(first_summary) + parts - 1 - part,
            part == 0,
            part + 1 == parts,
            0,
            -1,
            -1};
}

// Returns the tokens of a chunk. Any index below `chunk_bound` is valid, and those past the last
// real chunk have no tokens.
DEVICE span listed_chunk(const sequences &s, const schedule &work, unsigned index) {
    if (s.bounds)
        return work.chunks[index];
    const auto in_row = unsigned(work.row_chunks);
    return cut({index / in_row, 0, s.time}, index % in_row, work.chunk_tokens);
}

// Does the same, but returns no tokens if the schedule's condition fails.
DEVICE span chunk_at(const sequences &s, const schedule &work, unsigned index) {
    return holds(work.condition) ? listed_chunk(s, work, index) : span{};
}

// A kernel that writes only to the workspace can run beside the range check without waiting for its
// verdict. Its last block waits all the same, so that the kernel ends after the check.
DEVICE void pdl_wait_in_last_block() {
    if (blockIdx.x + 1 == gridDim.x)
        pdl_wait();
}

DEVICE schedule_counts counts_of(const sequences &s, const schedule &work) {
    return !holds(work.condition) ? schedule_counts{} : s.bounds ? *work.counts : work.known;
}

DEVICE int shape_of(const sequences &s, const schedule &work) {
    return s.bounds ? work.counts->shape : work.known.shape;
}

// Returns whether a forward state pass has a segment at this index. Kernels that have no
// registers to spare set CHAINS to false, here and below, and are given no chains.
template <bool CHAINS = true>
DEVICE bool has_segment(const sequences &s, const schedule &work, unsigned index) {
    return index < counts_of(s, work).segments ||
           (CHAINS && index - work.first_follower < work.most_followers);
}

// Returns a segment by its index among all segments, or among those that the split reduction takes.
DEVICE scheduled_segment segment_at(const sequences &s, const schedule &work, bool reduced,
                                    unsigned index) {
    if (s.bounds)
        return (reduced ? work.reduced : work.segments)[index];
    const auto in_row = unsigned(work.row_parts - reduced);
    const int64_t row = index / in_row;
    scheduled_segment segment = make_segment(
        {row, 0, s.time}, row, row * work.row_chunks, row * (work.row_parts - 1),
        int(index % in_row), int(work.row_parts), work.row_segment_chunks, work.chunk_tokens);
    segment.first &= !(reduced && work.summarises);
    return segment;
}

DEVICE split_sequence split_sequence_at(const sequences &s, const schedule &work, int index) {
    const auto splits = int32_t(work.row_parts - 1);
    return s.bounds ? work.split_sequences[index] : split_sequence{index * splits, splits};
}

// The work of one block: some columns of one head's state, over one segment.
struct WorkTile {
    span tokens;
    int64_t first_chunk;
    int chunks;
    int head;
    int first_column;

    template <int CHUNK>
    DEVICE static WorkTile of(const scheduled_segment &segment, int head, int first_column) {
        return {segment.tokens, segment.first_chunk,
                int(ceil_div(segment.tokens.end - segment.tokens.begin, CHUNK)), head,
                first_column};
    }
};

// Returns the item that a persistent block takes after `item`. With ragged lengths, the next item
// goes to whichever block is free first, but a block stays with its chain.
template <bool CHAINS = true>
DEVICE unsigned next_item(const sequences &s, const schedule &work, unsigned item) {
    if (CHAINS && RARELY(work.most_followers)) {
        const unsigned tiles =
            unsigned(work.costs.heads) * work.costs.state_pass[shape_of(s, work)].slices;
        const unsigned follower = work.segments[item / tiles].follower;
        if (follower)
            return follower * tiles + item % tiles;
    }
    return gridDim.x + (s.bounds ? atomicAdd(&work.counts->taken, 1) : item);
}

#endif
