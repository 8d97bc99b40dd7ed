#include "core/backend.h"

static segmentation count_ids(const job *j, segmentation s) {
    const int64_t time = j->size.of[TIME];
    const int64_t sequences = j->size.of[SEQUENCES];
    s.row_parts = parts_of(&s, time);
    s.ids = sequences * s.row_parts;
    if (j->sequences.offsets->dtype && s.row_parts > 1 && sequences)
        s.ids = time / s.length + sequences;
    s.most_ids = sequences + s.most_boundaries;
    return s;
}

/* The host cannot see the lengths of packed sequences, so they are split as if they were one. Each
 * further sequence adds a short segment, and up to a sixth of the device is left for those. */
static int64_t count_parts(const job *j, split_rule rule) {
    const int64_t parts = rule.side_by_side / max64(j->size.of[BATCH], 1);
    const int64_t further = max64(j->size.of[SEQUENCES] - j->size.of[BATCH], 0);
    return parts > rule.most_unsplit ? parts - min64(further, parts / 6) : 1;
}

segmentation job_segments(const job *j, split_rule rule) {
    const int64_t tokens = j->size.of[BATCH] * j->size.of[TIME];
    const int64_t longest = rule.longest ? rule.longest : MAX_BYTES;
    const int64_t share = ceil_div(j->size.of[TIME], count_parts(j, rule));
    segmentation s = {
        .length = min64(round_up(max64(share, rule.shortest), SEGMENT_MULTIPLE), longest),
        .most_boundaries = min64(tokens / rule.shortest, rule.side_by_side + tokens / longest),
    };
    /* Two passes over halves take as long as one pass over the whole. */
    s.whole = 2 * s.length;
    return count_ids(j, s);
}

segmentation job_runs(const job *j, int64_t length) {
    return count_ids(j, (segmentation){.length = length, .whole = length});
}
