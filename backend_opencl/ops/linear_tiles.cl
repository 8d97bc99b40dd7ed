// `linear` on matrix units. A work-group owns SIDE tokens of one row of the batch by SIDE outputs,
// and a sub-group owns DOWN by ACROSS tiles of those. DEPTH inputs of both operands are multiplied
// from one stage of local memory while the next fill the other.
#include "backend_opencl/ops/linear.cl"
#include "backend_opencl/primitives/tile_memory.cl"

#define SIDE LINEAR_TILE_SIDE
#define DEPTH 32
#define DOWN (TILE_BODY == TILE_PTX ? 4 : 2) // so that any body has SIDE items
#define ACROSS 4
#define GROUPS_ACROSS (SIDE / (ACROSS * TILE_N))
#define ITEMS (SIDE / (16 * DOWN) * GROUPS_ACROSS * TILE_LANES)

// Work-groups that run together cover a band of this many blocks of tokens, so that they find both
// operands in the last-level cache.
#define BAND 16

typedef struct {
    ushort x[SIDE * DEPTH];
    ushort weight[SIDE * DEPTH];
} stage;

INLINE void fill_stage(local stage *s, matrix *x, matrix *weight) {
    fill_panel(s->x, SIDE, DEPTH, *x, ITEMS);
    fill_panel(s->weight, SIDE, DEPTH, *weight, ITEMS);
    x->at += DEPTH * x->column_step;
    weight->at += DEPTH * weight->column_step;
    x->columns = weight->columns -= DEPTH;
}

INLINE void multiply(tile_c sums[ACROSS][DOWN], const local stage *s, int token, int output) {
    TILE_UNROLLED (d, DEPTH / 16) {
        tile_a x[DOWN];
        TILE_UNROLLED (i, DOWN)
            x[i] = load_a(s->x, DEPTH, token + 16 * i, 16 * d);
        TILE_UNROLLED (j, ACROSS) {
            const tile_b weight = load_b_transposed(s->weight, DEPTH, output + j * TILE_N, 16 * d);
            TILE_UNROLLED (i, DOWN)
                sums[j][i] = multiply_add(x[i], weight, sums[j][i]);
        }
    }
}

INLINE tile_c bias_tile(const global void *bias, linear_call c, int output) {
    tile_c tile;
    TILE_UNROLLED (w, WIDE) {
        const int own = min(output + LANE_COLUMN + w, c.outputs - 1);
        const float value = bits_to_float(parameter_bits(bias, c.bias, own, 0), c.bias.dtype);
        TILE_UNROLLED (r, TALL)
            AT(tile, r, w) = value;
    }
    return tile;
}

TILE_KERNEL(ITEMS) void linear_tiles(LINEAR_PARAMETERS) {
    local stage stages[2] PANEL;
    const long row_blocks = (c.time + SIDE - 1) / SIDE;
    const int output_blocks = (c.outputs + SIDE - 1) / SIDE;
    long band = first_group + (long)get_group_id(0);
    long within = take_digit(&band, (long)BAND * output_blocks);
    long row = band * BAND +
               take_digit(&within, min(c.tokens / c.time * row_blocks - band * BAND, (long)BAND));
    const long first_token = take_digit(&row, row_blocks) * SIDE;
    const int first_output = (int)within * SIDE;

    matrix x_rows = matrix_in(x, c.x, position(c.x, row, first_token, 0), c.x.strides[1],
                              c.time - first_token, c.inputs);
    matrix weight_rows = matrix_in(weight, c.weight, position(c.weight, first_output, 0, 0),
                                   c.weight.strides[0], c.outputs - first_output, c.inputs);
    x_rows.column_step = c.x.strides[2];
    weight_rows.column_step = c.weight.strides[1];
    fill_stage(stages, &x_rows, &weight_rows);

    const int token = TILE_GROUP / GROUPS_ACROSS * (16 * DOWN);
    const int output = (TILE_GROUP & (GROUPS_ACROSS - 1)) * (ACROSS * TILE_N);
    tile_c sums[ACROSS][DOWN];
    TILE_UNROLLED (j, ACROSS)
        TILE_UNROLLED (i, DOWN)
            sums[j][i] = zero_tile();
    int step = 0;
    do {
        finish_copies();
        if (x_rows.columns > 0)
            fill_stage(stages + (~step & 1), &x_rows, &weight_rows);
        multiply(sums, stages + (step & 1), token, output);
    } while (++step * DEPTH < c.inputs);

    matrix to = matrix_in(out, c.out, position(c.out, row, first_token, first_output),
                          c.out.strides[1], c.time - first_token, c.outputs - first_output);
    to.column_step = c.out.strides[2];
    EACH_TILE(j, ACROSS, {
        const tile_c offset = bias_tile(bias, c, first_output + output + j * TILE_N);
        EACH_TILE(i, DOWN, {
            store_tile(to, token + 16 * i, output + j * TILE_N, add_tiles(sums[j][i], 1, offset));
        });
    });
}
