// `linear` with a quantised weight of type WEIGHT, for a few tokens. A team streams its rows of
// codes past its tokens, which come from the cache. An item sums DOT_CODES adjacent inputs at a
// time, which share a scale, and multiplies that sum by it. Meanwhile it loads its next codes.
#include "backend_opencl/ops/linear_codes.cl"
#include "backend_opencl/ops/linear_few.cl"

// Past the end of the rows, this loads their last codes again.
INLINE void load_codes(uint4 codes[DOT_OUTPUTS], const global uchar *weight, linear_call c,
                       int first_output, int column) {
    column = min(column, c.inputs - DOT_CODES);
    UNROLLED (o, DOT_OUTPUTS) {
        const long at = position(c.weight, min(first_output + o, c.outputs - 1), 0, 0) + column;
        codes[o] = *(const global uint4 *)(weight + at);
    }
}

DOT_KERNEL void linear_stream(const codes_call call, global void *x, const global uchar *weight,
                              const global void *bias, global void *out, const global void *scale,
                              long first_group) {
    local reduction r;
    const linear_call c = call.linear;
    const corner first = find_corner(c, first_group, call.team);
    row tokens[TOKENS];
    int row_blocks[DOT_OUTPUTS];
    float sums[SUMS];
    UNROLLED (t, TOKENS)
        tokens[t] = token_row(x, c, first.token + t);
    UNROLLED (o, DOT_OUTPUTS)
        row_blocks[o] = min(first.output + o, c.outputs - 1) / call.blocks.rows;
    UNROLLED (i, SUMS)
        sums[i] = 0;

    int column = DOT_CODES * ((int)get_local_id(0) & (call.team - 1));
    uint4 next[DOT_OUTPUTS];
    load_codes(next, weight, c, first.output, column);
    for (; column < c.inputs; column += DOT_CODES * call.team) {
        uint4 codes[DOT_OUTPUTS];
        float factors[DOT_OUTPUTS];
        const int block = column / call.blocks.columns;
        UNROLLED (o, DOT_OUTPUTS) {
            codes[o] = next[o];
            factors[o] = block_factor(scale, call.blocks.scale, WEIGHT, row_blocks[o], block);
        }
        load_codes(next, weight, c, first.output, column + DOT_CODES * call.team);
        float parts[SUMS];
        UNROLLED (i, SUMS)
            parts[i] = 0;
        STEPPED (q, DOT_CODES / 4) {
            vec4 v[TOKENS];
            UNROLLED (t, TOKENS)
                v[t] = load_vec4(tokens[t], ACT, column + 4 * q);
            UNROLLED (o, DOT_OUTPUTS) {
                const vec4 w = convert_codes(codes[o].x, WEIGHT);
                codes[o].x = codes[o].y;
                codes[o].y = codes[o].z;
                codes[o].z = codes[o].w;
                UNROLLED (e, 4 * TOKENS)
                    parts[e / 4 * DOT_OUTPUTS + o] =
                        fma(v[e / 4].at[e % 4], w.at[e % 4], parts[e / 4 * DOT_OUTPUTS + o]);
            }
        }
        UNROLLED (i, SUMS)
            sums[i] = fma(parts[i], factors[i % DOT_OUTPUTS], sums[i]);
    }
    reduce_and_store(&r, sums, c, first, call.team, out, bias);
}
