// `linear` with a quantised weight of type WEIGHT, for a few tokens. A work-group streams its rows
// of codes past its tokens, which come from the cache. An item sums DOT_CODES adjacent inputs at a
// time, which share a scale, and multiplies that sum by it.
#include "backend_opencl/ops/linear_codes.cl"
#include "backend_opencl/ops/linear_few.cl"

DOT_KERNEL void linear_stream(const codes_call call, global void *x, const global uchar *weight,
                              const global void *bias, global void *out, const global void *scale,
                              long first_group) {
    local reduction r;
    const linear_call c = call.linear;
    const corner first = find_corner(c, first_group);
    row tokens[TOKENS];
    int row_blocks[DOT_OUTPUTS];
    float sums[SUMS];
    UNROLLED (t, TOKENS)
        tokens[t] = token_row(x, c, first.token + t);
    UNROLLED (o, DOT_OUTPUTS)
        row_blocks[o] = min(first.output + o, c.outputs - 1) / call.blocks.rows;
    UNROLLED (i, SUMS)
        sums[i] = 0;

    for (int column = DOT_CODES * (int)get_local_id(0); column < c.inputs;
         column += DOT_CODES * DOT_ITEMS) {
        uint4 codes[DOT_OUTPUTS];
        float factors[DOT_OUTPUTS];
        const int block = column / call.blocks.columns;
        UNROLLED (o, DOT_OUTPUTS) {
            const long at = position(c.weight, min(first.output + o, c.outputs - 1), 0, 0) + column;
            codes[o] = *(const global uint4 *)(weight + at);
            factors[o] = block_factor(scale, call.blocks.scale, WEIGHT, row_blocks[o], block);
        }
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
    reduce_and_store(&r, sums, c, first, out, bias);
}
