// `linear` as dot products, for a few tokens. A work-group streams its rows of the weight past its
// tokens, which come from the cache.
#include "backend_opencl/ops/linear_few.cl"

DOT_KERNEL void linear_dots(LINEAR_PARAMETERS) {
    local reduction r;
    const int own = (int)get_local_id(0);
    const corner first = find_corner(c, first_group, DOT_ITEMS);
    row tokens[TOKENS];
    float sums[SUMS];
    UNROLLED (t, TOKENS)
        tokens[t] = token_row(x, c, first.token + t);
    UNROLLED (i, SUMS)
        sums[i] = 0;
    for (int column = 4 * own; column < c.inputs; column += 4 * DOT_ITEMS) {
        vec4 w[DOT_OUTPUTS];
        UNROLLED (o, DOT_OUTPUTS)
            w[o] = load_vec4(weight_row(weight, c, first.output + o), WEIGHT, column);
        UNROLLED (t, TOKENS) {
            const vec4 v = load_vec4(tokens[t], ACT, column);
            UNROLLED (e, 4 * DOT_OUTPUTS)
                sums[t * DOT_OUTPUTS + e / 4] =
                    fma(v.at[e % 4], w[e / 4].at[e % 4], sums[t * DOT_OUTPUTS + e / 4]);
        }
    }
    reduce_and_store(&r, sums, c, first, DOT_ITEMS, out, bias);
}
