// Reading a schedule. Packed sequences have it in tables; the rows of a batch all have one length,
// so their chunks and segments follow by arithmetic, and no kernel has to run first.
#ifndef BACKEND_CUDA_SCHEDULE_CUH
#define BACKEND_CUDA_SCHEDULE_CUH

#include "backend_cuda/sequences.cuh"

// Segment `part` of a sequence in `parts`.
DEVICE segment make_segment(const span &tokens, int64_t sequence, int64_t first_chunk,
                            int64_t first_summary, int part, int parts, int64_t segment_chunks,
                            int64_t chunk_tokens) {
    return {cut(tokens, part, segment_chunks * chunk_tokens),
            sequence,
            first_chunk + part * segment_chunks,
            int32_t(first_summary) + part,
            int32_t(first_summary) + parts - 1 - part,
            part == 0,
            part + 1 == parts};
}

// For any index below the bound on chunks. Past the last real one it has no tokens.
DEVICE span listed_chunk(const sequences &s, const schedule &work, unsigned index) {
    if (s.bounds)
        return work.chunks[index];
    const auto in_row = unsigned(work.row_chunks);
    return cut({index / in_row, 0, s.time}, index % in_row, work.chunk_tokens);
}

// The same, under the schedule's condition.
DEVICE span chunk_at(const sequences &s, const schedule &work, unsigned index) {
    return holds(work.condition) ? listed_chunk(s, work, index) : span{};
}

// For a kernel that writes only to the workspace, and so can run beside the range check without
// waiting for its condition. One block waits, so that the kernel ends after the check.
DEVICE void end_after_predecessor() {
    if (blockIdx.x + 1 == gridDim.x)
        follow_predecessor();
}

DEVICE schedule_counts counts_of(const sequences &s, const schedule &work) {
    return !holds(work.condition) ? schedule_counts{} : s.bounds ? *work.counts : work.known;
}

// It does not depend on the condition, so it can be read before that is known.
DEVICE int shape_of(const sequences &s, const schedule &work) {
    return s.bounds ? work.counts->shape : work.known.shape;
}

// Among all segments, or among those that are summarised.
DEVICE segment segment_at(const sequences &s, const schedule &work, bool summarised,
                          unsigned index) {
    if (s.bounds)
        return (summarised ? work.summarised : work.segments)[index];
    const auto in_row = unsigned(work.row_parts - summarised);
    const int64_t row = index / in_row;
    return make_segment({row, 0, s.time}, row, row * work.row_chunks, row * (work.row_parts - 1),
                        int(index % in_row), int(work.row_parts), work.row_segment_chunks,
                        work.chunk_tokens);
}

DEVICE chain chain_at(const sequences &s, const schedule &work, int index) {
    const auto splits = int32_t(work.row_parts - 1);
    return s.bounds ? work.chains[index] : chain{index * splits, splits};
}

// What one block takes: some columns of one head's state, over one segment.
struct Leg {
    span tokens;
    int64_t first_chunk;
    int chunks;
    int head;
    int first_column;

    template <int CHUNK>
    DEVICE static Leg of(const segment &piece, int head, int first_column) {
        return {piece.tokens, piece.first_chunk,
                int(divide_up(piece.tokens.end - piece.tokens.begin, CHUNK)), head, first_column};
    }
};

// The item that a block takes after `item`. Ragged lengths go to whichever block is free.
DEVICE unsigned next_item(const sequences &s, const schedule &work, unsigned item) {
    return gridDim.x + (s.bounds ? atomicAdd(&work.counts->taken, 1) : item);
}

#endif
