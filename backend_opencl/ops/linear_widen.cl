// Widens rows of a quantised weight into a panel of type PANEL_TYPE, whose rows are padded to whole
// pieces. Each code is multiplied by its scale in f32. An item moves WIDEN_CODES adjacent codes.
#include "backend_opencl/ops/linear_codes.cl"

INLINE uint2 load_codes(const global uchar *weight, widen_call c, int output, int column) {
    weight += position(c.weight, output, column, 0);
    if (c.weight.has_pieces)
        return *(const global uint2 *)weight;
    ulong bytes = 0;
    ROLLED (i, min(WIDEN_CODES, c.inputs - column))
        bytes |= (ulong)weight[i * c.weight.strides[1]] << 8 * i;
    return as_uint2(bytes);
}

PLAIN_KERNEL void linear_widen(const widen_call c, const global uchar *weight,
                               const global void *scale, global void *panel, long first_group) {
    long line = first_group * PLAIN_ITEMS + (long)get_global_id(0);
    const int column =
        (int)take_digit(&line, (c.inputs + WIDEN_CODES - 1) / WIDEN_CODES) * WIDEN_CODES;
    if (line >= c.panel.rows)
        return;
    const int output = c.first_row + (int)line;
    const int dtype = c.weight.dtype;
    const uint2 codes = load_codes(weight, c, output, column);
    const int row_block = output / c.blocks.rows;
    int block = column / c.blocks.columns;
    float factor = block_factor(scale, c.blocks.scale, dtype, row_block, block);
    const row to = {panel, position(c.panel, line, 0, 0), 1, PANEL_TYPE, column + WIDEN_CODES};
    UNROLLED (q, WIDEN_CODES / 4) {
        vec4 four = convert_codes(q ? codes.y : codes.x, dtype);
        UNROLLED (i, 4) {
            if (min(column + 4 * q + i, c.inputs - 1) == (block + 1) * c.blocks.columns)
                factor = block_factor(scale, c.blocks.scale, dtype, row_block, ++block);
            four.at[i] *= factor;
        }
        store_vec4(to, PANEL_TYPE, column + 4 * q, four);
    }
}
