// Finding a segment from its id. core/segments.h explains the numbering.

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

// In the first pass of a forward call a segment is summarised, and in the second walked. But a
// state that is updated in place must be read a launch before it is written, so then a sequence's
// first segment is walked at once.
INLINE bool walks_now(segment own, bool second_pass, bool in_place) {
    return second_pass != (in_place && own.first && !own.last);
}

INLINE bool takes_part(segment own, bool second_pass, bool in_place) {
    return own.exists && (second_pass ? walks_now(own, true, in_place) : !own.last);
}

// The seam after it; the one before it is one less.
INLINE long seam_after(segments_layout s, segment own) {
    return own.tokens.number / s.length;
}
