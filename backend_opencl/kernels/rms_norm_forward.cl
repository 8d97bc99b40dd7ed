// The gated norm, forwards. A crew holds its row in registers between the sum and the scaling, so
// each tensor is read or written once. A row too wide for that is taken in pieces, and all but the
// last are read again.

// Quads of a piece. The sum takes them in one order however many there are, and so keeps its bits.
#define HELD (!ACT && SUB_GROUPS ? 1 : NORM_QUADS)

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

// It has no teams. But Intel's CPU runtime would vectorise one build and not another, and its
// scalar and vector rsqrt differ in the last bit.
TEAM_KERNEL(PLAIN_ITEMS)
void norm_forward(const norm_call c, global void *x, global void *gate, global void *weight,
                  global void *out, long first_group) {
    local float parts[PLAIN_ITEMS];
    local float sums[PLAIN_ITEMS];
    const task t = find_task(c, first_group, 1);
    const int pieces = c.pieces * (NORM_QUADS / HELD);
    quad y[HELD];
    float squares = 0;
    int piece = 0;
    do
        squares = load_piece(y, c, t, piece, x, gate, squares);
    while (++piece < pieces);
    const float sum = sum_over_crew(squares, 1 << c.log2_crew, parts, sums);
    const float scale = rsqrt(sum / (float)c.width + c.eps);

    const row weights = weight_row(weight, c.weight, t);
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
