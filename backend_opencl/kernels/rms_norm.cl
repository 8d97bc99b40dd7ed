// The gated norm. Built for rows of aligned quads, of type ACT in x and gate, WEIGHT in the weight
// and OUT in out; or with all three 0, for any types and strides.
//
// A crew of items owns a row, which is one group of one token. It holds the row in registers
// between the sum and the scaling, so each tensor is read or written once. A row too wide for that
// is taken in pieces, and all but the last are read again.

// Quads of a piece. The sum takes them in one order however many there are, and so keeps its bits.
#define HELD (!ACT && SUB_GROUPS ? 1 : NORM_QUADS)

typedef struct {
    long row; // in the batch
    long token;
    int group;
    int width; // 0 past the last row
    int first; // this item's column
    int apart; // and the distance between its quads
} task;

INLINE task find_task(norm_call c, long first_group) {
    const int own = (int)get_local_id(0);
    task t;
    t.row = ((first_group + (long)get_group_id(0)) * PLAIN_ITEMS + own) >> c.log2_crew;
    t.width = t.row < c.rows ? c.width : 0;
    t.group = (int)take_digit(&t.row, c.groups);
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

INLINE int column_of(task t, int piece, int q) {
    return t.first + (piece * HELD + q) * t.apart;
}

// Gives y = x silu(gate), and adds to `squares` those of what is normalised.
INLINE float load_piece(quad y[HELD], norm_call c, task t, int piece, global void *x,
                        global void *gate, float squares) {
    quad z[HELD];
    UNROLLED (q, HELD) {
        y[q] = load_quad(token_row(x, c.x, t), ACT, column_of(t, piece, q));
        z[q] = load_quad(token_row(gate, c.gate, t), ACT, column_of(t, piece, q));
    }
    UNROLLED (e, 4 * HELD) {
        const float plain = y[e / 4].at[e % 4];
        const float gated = c.gate.dtype ? plain * silu(z[e / 4].at[e % 4]) : plain;
        const float normalised = c.gate_first ? gated : plain;
        squares = fma(normalised, normalised, squares);
        y[e / 4].at[e % 4] = gated;
    }
    return squares;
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

// It has no teams. But Intel's CPU runtime would vectorise one build and not another, and its
// scalar and vector rsqrt differ in the last bit.
TEAM_KERNEL(PLAIN_ITEMS)
void norm_forward(const norm_call c, global void *x, global void *gate, global void *weight,
                  global void *out, long first_group) {
    local float parts[PLAIN_ITEMS];
    local float sums[PLAIN_ITEMS];
    const task t = find_task(c, first_group);
    const int pieces = c.pieces * (NORM_QUADS / HELD);
    quad y[HELD];
    float squares = 0;
    int piece = 0;
    do
        squares = load_piece(y, c, t, piece, x, gate, squares);
    while (++piece < pieces);
    const float sum = sum_over_crew(squares, 1 << c.log2_crew, parts, sums);
    const float scale = rsqrt(sum / (float)c.width + c.eps);

    const row weights = {weight, position(c.weight, t.group, 0, 0), c.weight.strides[1],
                         (int)c.weight.dtype, c.weight.dtype ? t.width : 0};
    while (piece-- > 0) {
        if (piece + 1 < pieces)
            load_piece(y, c, t, piece, x, gate, 0);
        UNROLLED (q, HELD) {
            const quad w = load_quad(weights, WEIGHT, column_of(t, piece, q));
            UNROLLED (i, 4)
                y[q].at[i] = y[q].at[i] * scale * (c.weight.dtype ? w.at[i] : 1.0f);
        }
        UNROLLED (q, HELD)
            store_quad(token_row(out, c.out, t), OUT, column_of(t, piece, q), y[q]);
    }
    meet();
}
