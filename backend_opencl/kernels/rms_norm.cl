// What the two passes of the gated norm share. Built for rows of aligned quads, of type ACT in x
// and gate, WEIGHT in the weight and OUT in out; or with all three 0, for any types and strides.
//
// A crew of items owns a row, which is one group of one token.

typedef struct {
    long index; // of its crew
    long row;   // in the batch
    long token;
    int group;
    int width; // 0 past the last row
    int first; // this item's column
    int apart; // and the distance between its quads
} task;

// A crew takes `run` tokens, of which this is the first.
INLINE task find_task(norm_call c, long first_group, int run) {
    const int own = (int)get_local_id(0);
    task t;
    t.index = ((first_group + (long)get_group_id(0)) * PLAIN_ITEMS + own) >> c.log2_crew;
    t.row = t.index;
    t.group = (int)take_digit(&t.row, c.groups);
    t.row *= run;
    t.width = t.row < c.tokens ? c.width : 0;
    t.token = take_digit(&t.row, c.time);
    t.apart = 4 << c.log2_crew;
    t.first = 4 * own & (t.apart - 1);
    return t;
}

INLINE row token_row(global void *data, layout l, task t) {
    const row r = {data, position(l, t.row, t.token, t.group), l.strides[3], (int)l.dtype,
                   l.dtype ? t.width : 0};
    return r;
}

INLINE row weight_row(global void *weight, layout l, task t) {
    const row r = {weight, position(l, t.group, 0, 0), l.strides[1], (int)l.dtype,
                   l.dtype ? t.width : 0};
    return r;
}

// In two levels of at most LANES terms.
INLINE float sum_over_crew(float own, int crew, local float *parts, local float *sums) {
    const int item = (int)get_local_id(0);
    const int span = min(crew, LANES);
    parts[item] = own;
    meet();
    float sum = 0;
    for (int i = 0; i < (item & (span - 1) ? 0 : span); i++)
        sum += parts[item + i];
    sums[item] = sum;
    meet();
    float total = 0;
    for (int i = 0; i < crew; i += LANES)
        total += sums[(item & -crew) + i];
    return total;
}
