// Finding a segment from its id. core/families/segments.h explains the numbering.
#include "backend_opencl/common/sequences.cl"

typedef struct {
    span tokens;
    long sequence;
    int exists; // its id is not in a gap
    int first;
    int last;
    int unused; // padding, spelled out so that Intel's compiler keeps it out of memory
} segment;

INLINE long parts_of(segments_layout s, long tokens) {
    return tokens > s.whole ? (tokens + s.length - 1) / s.length : 1;
}

INLINE segment find_segment(segments_layout s, const global void *workspace, long id) {
    segment own = {{0}};
    long part = 0;
    own.sequence = id;
    if (s.row_parts > 1 && s.sequences.offsets.dtype) {
        own.sequence = sequence_of_chunk(s.sequences, workspace, id, s.length);
        part = id - first_chunk_id(first_number(s.sequences, workspace, own.sequence), own.sequence,
                                   s.length);
    } else if (s.row_parts > 1) {
        part = take_digit(&own.sequence, s.row_parts);
    }
    own.tokens = sequence_span(s.sequences, workspace, own.sequence);
    const bool whole = own.tokens.length <= s.whole;
    const long left = own.tokens.length - part * s.length;
    own.exists = whole ? part == 0 : part >= 0 && left > 0;
    own.first = part == 0;
    own.last = whole || left <= s.length;
    own.tokens.begin += part * s.length;
    own.tokens.number += part * s.length;
    own.tokens.length = own.last ? left : s.length;
    return own;
}

// A forward call has two passes: the split reduction, and then the scan that writes outputs. A
// state that is updated in place must be read one launch before it is written, so in that case a
// sequence's first segment is already scanned in the first pass.
INLINE bool is_scanned_now(segment own, bool second_pass, bool in_place) {
    return second_pass != (in_place && own.first && !own.last);
}

INLINE bool takes_part(segment own, bool second_pass, bool in_place) {
    return own.exists && (second_pass ? is_scanned_now(own, true, in_place) : !own.last);
}

// Returns the index of the boundary after a segment. The boundary before it is one less.
INLINE long boundary_after(segments_layout s, segment own) {
    return own.tokens.number / s.length;
}
