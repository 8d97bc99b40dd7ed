// The keyed form's decode kernel, which takes one strip of a state a token at a time.
// core/families/keyed.h has the equations. Both readers see the state as it was, so one exchange
// between the sub-groups serves a step. With DRAFTS the state is also written after each token that
// has a snapshot. It reads every type at run time, so ACT is 0.
#include "backend_opencl/linear_attention/decode_tasks.cl"
#include "backend_opencl/linear_attention/keyed_inputs.cl"

// OWN_Q is what meets the token's own writers.
enum { DECAY = KEYED_OPERANDS, OWN_Q, PLAIN_K, KINDS };
enum { Q_BY_B, Q_BY_K, Q_SQUARES, K_SQUARES, DOTS };

// The rows come without the norms and beta, which are applied to their sums.
typedef struct {
    float rows[KINDS][KEYS];
    float readings[2][KEYS];
    float dots[DOTS][SUB_GROUP_COUNT];
} exchange;

#define OWN_ROW(s, kind) ((s)->rows[kind] + SUB_GROUP_ID * LANES)

INLINE void read_state(local exchange *s, vec16 state) {
    STEPPED (reader, 2)
        s->readings[reader][ITEM] = dot16(broadcast_row(OWN_ROW(s, reader)), state);
    STEPPED (n, DOTS) {
        const int other = n == Q_BY_B      ? WRITER_B
                          : n == Q_BY_K    ? WRITER_K
                          : n == Q_SQUARES ? OWN_Q
                                           : PLAIN_K;
        const float dot = row_dot(OWN_ROW(s, n == K_SQUARES ? PLAIN_K : OWN_Q), OWN_ROW(s, other));
        if (LANE == 0)
            s->dots[n][SUB_GROUP_ID] = dot;
    }
}

// Returns the output.
INLINE float write_state(const local exchange *s, keyed_call c, vec16 *state, float value,
                         float given_beta) {
    const float k_norm = norm_factor(c.l2norm, sum_over_sub_groups(s->dots[K_SQUARES], 1));
    float e = sum_over_sub_groups(s->readings[READER_A] + LANE, LANES);
    if (!c.writes_v)
        e = find_beta(given_beta, c.options) * k_norm * fma(k_norm, e, value);
    const vec16 w = broadcast_row(OWN_ROW(s, DECAY));
    UNROLLED (i, LANES)
        state->at[i] *= w.at[i];
    if (c.recalls)
        *state = add16(*state, e, broadcast_row(OWN_ROW(s, WRITER_B)));
    if (c.writes_v)
        *state = add16(*state, value, broadcast_row(OWN_ROW(s, WRITER_K)));
    if (SUB_GROUP_ID)
        return 0;
    const float own = fma(sum_over_sub_groups(s->dots[Q_BY_B], 1), e,
                          sum_over_sub_groups(s->dots[Q_BY_K], 1) * value);
    return c.scale * norm_factor(c.l2norm, sum_over_sub_groups(s->dots[Q_SQUARES], 1)) *
           (own + sum_over_sub_groups(s->readings[READER_Q] + LANE, LANES));
}

SUB_GROUP_KERNEL(KEYS)
void keyed_decode(const keyed_call given, KEY_PARAMETERS, const global void *v, global void *out,
                  global void *state_in, global void *state_out, SLOT_PARAMETERS,
                  global float *workspace, const global void *snapshot_slots,
                  global void *snapshot_pool, long first_group) {
    local union {
        float state[STATE_PITCH * KEYS];
        exchange step;
    } room ROWS;
    UNIFORM(keyed_call, c, given);
    const task t = narrowed_to_remainder(c.pass, find_task(c.pass, workspace, first_group));
    const window_range work = range_in_window(c.pass.sequences, t.tokens, 1);
    if (!work.is_due || t.tokens.length >= c.pass.shortest)
        return;
    const int column = t.first_column + LANE;
    const key_parameters p = load_key_parameters(c, t.head, ITEM, KEY_ARGUMENTS);
    vec16 state = open_state(c.pass, t, 0, work, state_in, SLOTS_IN, workspace, room.state);

    // Iris Xe spills unless this loop divides its reads between `given` and `c` as it does.
    for (long i = work.first; i < work.end; i++) {
        float own[GIVEN];
        load_one_key(own, DRAFTS ? given : c, t.tokens, i, t.head, ITEM, KEY_ARGUMENTS);
        own[GIVEN_DECAY] += p.dt_bias;
        const key_inputs x = find_key_inputs(c, own, p.A_log, (token_factors){1, 1, 1}, true);
        const float value =
            token_element(v, c.pass.v, t.tokens, i, t.head, column, column < c.pass.value_dim);
        const float given_beta = token_element(beta, c.beta, t.tokens, i, t.head, 0, true);
        local_barrier();
        UNROLLED (operand, KEYED_OPERANDS)
            room.step.rows[operand][ITEM] = x.operand[operand];
        room.step.rows[DECAY][ITEM] = x.w;
        room.step.rows[OWN_Q][ITEM] = x.q * p.bonus;
        room.step.rows[PLAIN_K][ITEM] = x.k;
        local_barrier();
        read_state(&room.step, state);
        local_barrier();
        const float y = write_state(&room.step, c, &state, value, given_beta);
        if (SUB_GROUP_ID == 0 && c.pass.out.dtype && column < c.pass.value_dim)
            store_float(out, c.pass.out.dtype, token_at(c.pass.out, t.tokens, i, t.head) + column,
                        y);
#if DRAFTS
        const slot_list drafts = {snapshot_slots, faults, BAD_SNAPSHOT};
        store_state_tile(state,
                         draft_state(given.drafts, given.draft_count, t, i, snapshot_pool, drafts),
                         given.pass.key_dim, t.first_column, given.pass.value_dim, room.state);
#endif
    }
    close_state(state, c.pass, t, 0, work, state_out, SLOTS_OUT, workspace, room.state);
}
