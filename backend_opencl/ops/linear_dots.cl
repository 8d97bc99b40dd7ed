// `linear` as dot products, for a few tokens. A work-group streams DOT_OUTPUTS rows of the weight
// past TOKENS tokens, which come from the cache.
#include "backend_opencl/ops/linear.cl"

#define SUMS (TOKENS * DOT_OUTPUTS)
#define SHARES (DOT_ITEMS / LANES)

kernel __attribute__((reqd_work_group_size(DOT_ITEMS, 1, 1))) void linear_dots(LINEAR_PARAMETERS) {
    local float parts[SUMS][DOT_ITEMS + 1];
    local float shares[SUMS][SHARES];
    const int own = (int)get_local_id(0);
    long group = first_group + (long)get_group_id(0);
    const long token = take_digit(&group, (c.tokens + TOKENS - 1) / TOKENS) * TOKENS;
    const int output = (int)group * DOT_OUTPUTS;

    row tokens[TOKENS];
    float sums[SUMS];
    UNROLLED (t, TOKENS)
        tokens[t] = token_row(x, c, token + t);
    UNROLLED (i, SUMS)
        sums[i] = 0;
    for (int column = 4 * own; column < c.inputs; column += 4 * DOT_ITEMS) {
        vec4 w[DOT_OUTPUTS];
        UNROLLED (o, DOT_OUTPUTS)
            w[o] = load_vec4(weight_row(weight, c, output + o), ACT, column);
        UNROLLED (t, TOKENS) {
            const vec4 v = load_vec4(tokens[t], ACT, column);
            UNROLLED (e, 4 * DOT_OUTPUTS)
                sums[t * DOT_OUTPUTS + e / 4] =
                    fma(v.at[e % 4], w[e / 4].at[e % 4], sums[t * DOT_OUTPUTS + e / 4]);
        }
    }

    UNROLLED (i, SUMS)
        parts[i][own] = sums[i];
    local_barrier();
    if (own < SUMS * SHARES) {
        float share = 0;
        for (int i = 0; i < LANES; i++)
            share += parts[own & (SUMS - 1)][(uint)own / SUMS * LANES + i];
        shares[own & (SUMS - 1)][(uint)own / SUMS] = share;
    }
    local_barrier();
    if (own < SUMS && token + (uint)own / DOT_OUTPUTS < c.tokens) {
        float sum = 0;
        for (int i = 0; i < SHARES; i++)
            sum += shares[own][i];
        store_sum(out, bias, c, token_start(c.out, c, token + (uint)own / DOT_OUTPUTS),
                  output + (own & (DOT_OUTPUTS - 1)), sum);
    }
    local_barrier();
}
