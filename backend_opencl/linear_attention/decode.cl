// The decode kernel, which takes one strip of a state a token at a time. DELTA_RULE chooses the
// update:
//
//     delta rule   u = beta (v - decay S^T k);   S <- decay S + k u^T;   out = scale S^T q
//     ssd          S <- decay S + k (beta v)^T;   out = (scale S^T q + D v) silu(z)
//
// The state is read once and written once, and a token takes two barriers. With DRAFTS it is also
// written after each token that has a snapshot.
#include "backend_opencl/linear_attention/decode_tasks.cl"

// One item's part of a token, as it comes from memory.
typedef struct {
    uint q;
    uint k;
    uint v;
    uint log_decay;
    uint beta;
} token;

// The positions at which a token's tensors start, which are the same for every item.
typedef struct {
    long q;
    long k;
    long v;
    long log_decay;
    long beta;
} cursor;

INLINE cursor find_token(attention_call c, task t, long i) {
    const int key_head = t.head / c.pass.group;
    const cursor at = {
        token_at(c.pass.q, t.tokens, i, key_head), token_at(c.pass.k, t.tokens, i, key_head),
        token_at(c.pass.v, t.tokens, i, t.head), token_at(c.log_decay, t.tokens, i, t.head),
        token_at(c.beta, t.tokens, i, t.head)};
    return at;
}

INLINE void advance(cursor *at, attention_call c) {
    at->q += c.pass.q.strides[1];
    at->k += c.pass.k.strides[1];
    at->v += c.pass.v.strides[1];
    at->log_decay += c.log_decay.strides[1];
    at->beta += c.beta.strides[1];
}

INLINE token load_token(attention_call c, task t, bool exists, cursor at, const global void *q,
                        const global void *k, const global void *v, const global void *log_decay,
                        const global void *beta) {
    const int key = min(ITEM, c.pass.key_dim - 1);
    const int column = min(t.first_column + LANE, c.pass.value_dim - 1);
    token x = {0, 0, 0, 0, 0};
    if (!exists)
        return x;
    x.q = load_bits(q, ACT, at.q + key);
    x.k = load_bits(k, ACT, at.k + key);
    x.v = load_bits(v, ACT, at.v + column);
    x.log_decay =
        DELTA_RULE && c.log_decay.dtype ? load_bits(log_decay, c.log_decay.dtype, at.log_decay) : 0;
    x.beta = c.beta.dtype ? load_bits(beta, c.beta.dtype, at.beta) : 0;
    return x;
}

// The bits of the parameters, for one head and one column.
typedef struct {
    uint A;
    uint dt_bias;
    uint D;
} parameters;

// With the old S, out = decay S^T q + (q . k) u, so one exchange between the sub-groups serves the
// step. Only the first sub-group gets the output.
INLINE float delta_step(vec16 *state, attention_call c, token x, const local float *k_row,
                        const local float *q_row, local float *scratch,
                        local float (*grams)[SUB_GROUP_COUNT], parameters own) {
    local float *by_k = scratch;
    local float *by_q = scratch + KEYS;
    by_k[ITEM] = dot16(broadcast_row(k_row), *state);
    by_q[ITEM] = dot16(broadcast_row(q_row), *state);
    const float kk = row_dot(k_row, k_row);
    const float qq = row_dot(q_row, q_row);
    const float qk = row_dot(q_row, k_row);
    if (LANE < 3)
        grams[LANE][SUB_GROUP_ID] = LANE == 0 ? kk : LANE == 1 ? qq : qk;
    local_barrier();

    const float k_norm = norm_factor(c.l2norm, sum_over_sub_groups(grams[0], 1));
    const float decay = decay_factor(log_decay_from_bits(c, x.log_decay, own.dt_bias, own.A));
    const float residual =
        fma(-decay * k_norm, sum_over_sub_groups(by_k + LANE, LANES), bits_to_float(x.v, ACT));
    const float u = beta_from_bits(c, x.beta) * k_norm * residual;
    *state = add16(scale16(*state, decay), u, broadcast_row(k_row));
    if (SUB_GROUP_ID)
        return 0;
    const float q_norm = c.scale * norm_factor(c.l2norm, sum_over_sub_groups(grams[1], 1));
    return q_norm * fma(sum_over_sub_groups(grams[2], 1), u,
                        decay * sum_over_sub_groups(by_q + LANE, LANES));
}

// Only the first sub-group gets the output, which does not have its gate yet.
INLINE float additive_step(vec16 *state, attention_call c, token x, const local float *k_row,
                           const local float *q_row, local float *scratch, parameters own) {
    const ssd_step step = step_from_bits(c, x.beta, own.dt_bias, own.A);
    const float value = bits_to_float(x.v, ACT);
    *state = add16(scale16(*state, decay_factor(step.log_decay)), step.delta * value,
                   broadcast_row(k_row));
    scratch[ITEM] = dot16(broadcast_row(q_row), *state);
    local_barrier();
    if (SUB_GROUP_ID)
        return 0;
    return fma(bits_to_float(own.D, c.D.dtype), value,
               c.scale * sum_over_sub_groups(scratch + LANE, LANES));
}

SUB_GROUP_KERNEL(KEYS)
void decode(ATTENTION_OPERANDS, const global void *snapshot_slots, global void *snapshot_pool,
            long first_group) {
    local float scratch[STATE_PITCH * KEYS]; // for the state, and in between for partial sums
    // k and q. The delta rule reads k after its second barrier, so it double-buffers them.
    local float keys[1 + DELTA_RULE][2][KEYS] ROWS;
    local float grams[3][SUB_GROUP_COUNT];

    const task t = narrowed_to_remainder(c.pass, find_task(c.pass, workspace, first_group));
    const window_range work = range_in_window(c.pass.sequences, t.tokens, 1);
    if (!work.is_due || t.tokens.length >= c.pass.shortest)
        return;
    const int column = t.first_column + LANE;
    token next = load_token(c, t, work.first < t.tokens.length, find_token(c, t, work.first), q, k,
                            v, log_decay, beta);
    const parameters own = {
        parameter_bits(A, c.A, t.head, 0), parameter_bits(dt_bias, c.dt_bias, t.head, 0),
        DELTA_RULE ? 0 : parameter_bits(D, c.D, t.head, min(column, c.pass.value_dim - 1))};
    vec16 state = open_state(c.pass, t, 0, work, state_in, SLOTS_IN, workspace, scratch);
    // The factor of 1 keeps the first cursor from taking registers while the state loads.
    cursor at = find_token(c, t, work.first * get_work_dim() + 1);

    for (long i = work.first; i < work.end; i++) {
        const token x = next;
        // Keeping the cursor in registers would cost these kernels a resident work-group.
        if (KEYS > 128 || !DELTA_RULE)
            at = find_token(c, t, i + 1);
        next = load_token(c, t, i + 1 < t.tokens.length, at, q, k, v, log_decay, beta);
        advance(&at, c);
        local float *k_row = keys[i & DELTA_RULE][0] + SUB_GROUP_ID * LANES;
        local float *q_row = keys[i & DELTA_RULE][1] + SUB_GROUP_ID * LANES;
        k_row[LANE] = key_value(c.pass, x.k);
        q_row[LANE] = key_value(c.pass, x.q);
        local_barrier();

#if DELTA_RULE
        const float y = delta_step(&state, c, x, k_row, q_row, scratch, grams, own);
#else
        const float y = additive_step(&state, c, x, k_row, q_row, scratch, own);
#endif
        if (SUB_GROUP_ID == 0)
            store_output(out, c.pass, t, i, column,
                         DELTA_RULE ? y : y * gate_factor(z, c, t, i, column));
#if DRAFTS
        const slot_list drafts = {snapshot_slots, faults, BAD_SNAPSHOT};
        store_state_tile(state,
                         draft_state(c.stores.drafts, c.draft_count, t, i, snapshot_pool, drafts),
                         c.pass.key_dim, t.first_column, c.pass.value_dim, scratch);
#endif
    }
    close_state(state, c.pass, t, 0, work, state_out, SLOTS_OUT, workspace, scratch);
}
