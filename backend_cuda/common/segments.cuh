// Finding a segment from its id. core/families/segments.h explains the numbering.
#ifndef BACKEND_CUDA_COMMON_SEGMENTS_CUH
#define BACKEND_CUDA_COMMON_SEGMENTS_CUH

#include "backend_cuda/common/sequences.cuh"
#include "core/families/segments.h"

struct Segment {
    span tokens;
    int64_t sequence;
    int64_t number; // of its first token, through the whole batch
    bool exists;    // false for an id in a gap, or past the last
    bool first;
    bool last;

    // A forward call has two passes: the split reduction, and then the scan that writes outputs. A
    // state that is updated in place must be read one launch before it is written, so in that case
    // a sequence's first segment is already scanned in the first pass.
    DEVICE bool is_scanned(bool second_pass, bool in_place) const {
        return second_pass != (in_place && first && !last);
    }

    DEVICE bool takes_part(bool second_pass, bool in_place) const {
        return exists && (second_pass ? is_scanned(true, in_place) : !last);
    }

    // Returns the index of the boundary after this segment. The boundary before it is one less.
    DEVICE int64_t boundary(const segmentation &split) const {
        return number / split.length;
    }
};

// Returns the last packed sequence whose first id is at most `id`.
DEVICE int64_t sequence_of_id(const sequences &s, int64_t length, int64_t id) {
    int64_t low = 0;
    for (int64_t high = s.count - 1; low < high;) {
        const int64_t middle = (low + high + 1) / 2;
        if (s.bounds[middle] < (id - middle + 1) * length)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

DEVICE Segment find_segment(const sequences &s, const segmentation &split, int64_t id) {
    if (id >= split.ids)
        return {};
    int64_t sequence = id;
    int64_t part = 0;
    if (split.row_parts > 1 && s.bounds) {
        sequence = sequence_of_id(s, split.length, id);
        part = id - sequence - s.bounds[sequence] / split.length;
    } else if (split.row_parts > 1) {
        sequence = id / split.row_parts;
        part = id - sequence * split.row_parts;
    }
    const span all = sequence_span(s, sequence);
    const bool whole = all.end - all.begin <= split.whole;
    const span tokens = whole ? all : cut(all, part, split.length);
    const bool exists = whole ? part == 0 : part >= 0 && tokens.begin < tokens.end;
    return {tokens, sequence,  tokens.row * s.time + tokens.begin,
            exists, part == 0, tokens.end == all.end};
}

// The boundaries within one sequence, as the index of the first and their count.
struct Boundaries {
    int64_t first;
    int64_t count;
};

DEVICE Boundaries boundaries_of(const sequences &s, const segmentation &split, int64_t sequence) {
    if (sequence >= s.count)
        return {};
    const span all = sequence_span(s, sequence);
    return {(all.row * s.time + all.begin) / split.length,
            parts_of(&split, all.end - all.begin) - 1};
}

#endif
