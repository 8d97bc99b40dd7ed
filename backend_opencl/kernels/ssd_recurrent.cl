// The Mamba-2 scan, a token at a time, on one strip. This is the decode kernel.
//
//     S <- decay S + B (delta x)^T;   out = (S^T C + D x) silu(z)
//
// The state is read once and written once.

// One item's part of a token, as it comes from memory.
typedef struct {
    uint C;
    uint B;
    uint x;
    uint dt;
} token;

INLINE token load_token(ssd_call c, task t, long i, const global void *C, const global void *B,
                        const global void *x, const global void *dt) {
    const int group = t.head / c.walk.group;
    const int key = min(ITEM, c.walk.key_dim - 1);
    const int column = min(t.first_column + LANE, c.walk.value_dim - 1);
    token own = {0, 0, 0, 0};
    if (i >= t.tokens.length)
        return own;
    own.C = load_bits(C, ACT, token_at(c.walk.q, t.tokens, i, group) + key);
    own.B = load_bits(B, ACT, token_at(c.walk.k, t.tokens, i, group) + key);
    own.x = load_bits(x, ACT, token_at(c.walk.v, t.tokens, i, t.head) + column);
    own.dt = gate_bits(dt, c.dt, t.tokens, i, t.head);
    return own;
}

TEAM_KERNEL(KEYS) void ssd_recurrent(SSD_PARAMETERS) {
    local float scratch[SQUARE_PITCH * KEYS]; // for the state; in between, the teams' partial sums
    local float B[KEYS] ROWS;
    local float C[KEYS] ROWS;

    const task t = find_task(c.walk, workspace, first_group);
    const stint work = window_stint(c.walk.sequences, t.tokens, 1);
    if (!work.is_due || t.tokens.length >= c.walk.shortest)
        return;
    const int column = t.first_column + LANE;
    token next = load_token(c, t, work.first, q, k, v, dt);
    const uint rate = parameter_bits(A, c.A, t.head, 0);
    const uint bias = parameter_bits(dt_bias, c.dt_bias, t.head, 0);
    const uint skip = parameter_bits(D, c.D, t.head, min(column, c.walk.value_dim - 1));
    sixteen state = open_state(c.walk, t, 0, work, state_in, SLOTS_IN, workspace, scratch);

    for (long i = work.first; i < work.end; i++) {
        const token now = next;
        next = load_token(c, t, i + 1, q, k, v, dt);
        B[ITEM] = key_value(c.walk, now.B);
        C[ITEM] = key_value(c.walk, now.C);
        meet();

        const gates g = find_gates(c, now.dt, bias, rate);
        const float x = bits_to_float(now.x, ACT);
        state = add16(scale16(state, g.decay), g.delta * x, team_row(B + TEAM * LANES));
        scratch[ITEM] = dot16(team_row(C + TEAM * LANES), state);
        meet();

        if (TEAM == 0) {
            const float y =
                fma(bits_to_float(skip, (int)c.D.dtype), x, sum_over_teams(scratch + LANE, LANES));
            store_output(out, c.walk, t, i, column, y * gate_factor(z, c, t, i, column));
        }
    }
    close_state(state, c.walk, t, 0, work, state_out, SLOTS_OUT, workspace, scratch);
}
