// The gated delta rule, a token at a time. This is the decode kernel.
//
//     u = beta (v - decay S^T k);   S <- decay S + k u^T;   out = decay S^T q + (q . k) u
//
// With the old S in the last line, one exchange between the teams serves a step. The state is read
// once and written once.

// One item's part of a token, as it comes from memory.
typedef struct {
    uint q;
    uint k;
    uint v;
    uint log_decay;
    uint beta;
} token;

// Where a token starts. Every item has the same.
typedef struct {
    long q;
    long k;
    long v;
    long log_decay;
    long beta;
} cursor;

INLINE cursor find_token(delta_call c, task t, long i) {
    const int key_head = t.head / c.walk.group;
    const cursor at = {
        token_at(c.walk.q, t.tokens, i, key_head), token_at(c.walk.k, t.tokens, i, key_head),
        token_at(c.walk.v, t.tokens, i, t.head), token_at(c.log_decay, t.tokens, i, t.head),
        token_at(c.beta, t.tokens, i, t.head)};
    return at;
}

INLINE void advance(cursor *at, delta_call c) {
    at->q += c.walk.q.strides[1];
    at->k += c.walk.k.strides[1];
    at->v += c.walk.v.strides[1];
    at->log_decay += c.log_decay.strides[1];
    at->beta += c.beta.strides[1];
}

INLINE token load_token(delta_call c, task t, bool exists, cursor at, const global void *q,
                        const global void *k, const global void *v, const global void *log_decay,
                        const global void *beta) {
    const int key = min(ITEM, c.walk.key_dim - 1);
    const int column = min(t.first_column + LANE, c.walk.value_dim - 1);
    token x = {0, 0, 0, 0, 0};
    if (!exists)
        return x;
    x.q = load_bits(q, ACT, at.q + key);
    x.k = load_bits(k, ACT, at.k + key);
    x.v = load_bits(v, ACT, at.v + column);
    x.log_decay =
        c.log_decay.dtype ? load_bits(log_decay, (int)c.log_decay.dtype, at.log_decay) : 0;
    x.beta = c.beta.dtype ? load_bits(beta, (int)c.beta.dtype, at.beta) : 0;
    return x;
}

TEAM_KERNEL(KEYS) void delta_recurrent(DELTA_PARAMETERS) {
    local float scratch[SQUARE_PITCH * KEYS]; // for the state; in between, the teams' partial sums
    local float keys[2][2][KEYS] ROWS;        // k and q, of this token and of the next
    local float overlaps[3][TEAMS];
    local float *by_k = scratch;
    local float *by_q = scratch + KEYS;

    const task t = find_task(c.walk, workspace, first_group);
    const stint work = window_stint(c.walk.sequences, t.tokens, 1);
    if (!work.is_due || t.tokens.length >= c.walk.shortest)
        return;
    token next = load_token(c, t, work.first < t.tokens.length, find_token(c, t, work.first), q, k,
                            v, log_decay, beta);
    sixteen state = open_state(c.walk, t, 0, work, state_in, SLOTS_IN, workspace, scratch);
    // The factor of 1 keeps the first cursor from taking registers while the state loads.
    cursor at = find_token(c, t, work.first * get_work_dim() + 1);

    for (long i = work.first; i < work.end; i++) {
        const token x = next;
        if (KEYS > 128) // the cursor's registers would cost a larger group its neighbour
            at = find_token(c, t, i + 1);
        next = load_token(c, t, i + 1 < t.tokens.length, at, q, k, v, log_decay, beta);
        advance(&at, c);
        local float *k_row = keys[i & 1][0] + TEAM * LANES;
        local float *q_row = keys[i & 1][1] + TEAM * LANES;
        k_row[LANE] = key_value(c.walk, x.k);
        q_row[LANE] = key_value(c.walk, x.q);
        meet();

        by_k[ITEM] = dot16(team_row(k_row), state);
        by_q[ITEM] = dot16(team_row(q_row), state);
        const float kk = team_dot(k_row, k_row);
        const float qq = team_dot(q_row, q_row);
        const float qk = team_dot(q_row, k_row);
        if (LANE < 3)
            overlaps[LANE][TEAM] = LANE == 0 ? kk : LANE == 1 ? qq : qk;
        meet();

        const float k_norm = norm_factor(c, sum_over_teams(overlaps[0], 1));
        const float decay = decay_factor(bits_to_float(x.log_decay, (int)c.log_decay.dtype));
        const float residual =
            fma(-decay * k_norm, sum_over_teams(by_k + LANE, LANES), bits_to_float(x.v, ACT));
        const float u = bits_to_float(x.beta, (int)c.beta.dtype) * k_norm * residual;
        state = add16(scale16(state, decay), u, team_row(k_row));

        if (TEAM == 0) {
            const float q_norm = c.scale * norm_factor(c, sum_over_teams(overlaps[1], 1));
            const float read =
                fma(sum_over_teams(overlaps[2], 1), u, decay * sum_over_teams(by_q + LANE, LANES));
            store_output(out, c.walk, t, i, t.first_column + LANE, q_norm * read);
        }
    }
    close_state(state, c.walk, t, 0, work, state_out, SLOTS_OUT, workspace, scratch);
}
