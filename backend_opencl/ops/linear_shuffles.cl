// `linear` as a blocked GEMM in f32 FMAs, for Intel's sub-groups. A work-group owns SIDE tokens by
// SIDE outputs. A sub-group owns 16 by 16 of them, with one output to a lane.
//
// A lane reads four inputs of its output, and four of one token. The other tokens' come from its
// neighbours' registers at no cost, so two reads of local memory serve 64 FMAs.
#include "backend_opencl/ops/linear.cl"

#define DEPTH 16 // the inputs in local memory at once
#define SIDE TOKENS
#define PITCH (DEPTH + 4) // the padding spreads the banks

SUB_GROUP_KERNEL(PLAIN_ITEMS) void linear_shuffles(LINEAR_PARAMETERS) {
    local float x_tile[SIDE][PITCH] ROWS;
    local float w_tile[SIDE][PITCH] ROWS;
    long group = first_group + (long)get_group_id(0);
    const int first_output = (int)take_digit(&group, (c.outputs + SIDE - 1) / SIDE) * SIDE;
    const long first_token = group * SIDE;

    // Each item loads one vec4 of each operand, a step ahead.
    const int line = ITEM >> 2;
    const int input = (ITEM & 3) * 4;
    const row x_row = token_row(x, c, first_token + line);
    const row w_row = weight_row(weight, c, first_output + line);
    vec4 x_next = load_vec4(x_row, ACT, input);
    vec4 w_next = load_vec4(w_row, WEIGHT, input);

    const int token = (SUB_GROUP_ID >> 2) * LANES;
    const int output = (SUB_GROUP_ID & 3) * LANES + LANE;
    vec16 sums = {{0}};
    int done = 0;
    do {
        write_vec4(&x_tile[line][input], x_next);
        write_vec4(&w_tile[line][input], w_next);
        local_barrier();
        done += DEPTH;
        x_next = load_vec4(x_row, ACT, done + input);
        w_next = load_vec4(w_row, WEIGHT, done + input);
        ROLLED (four, DEPTH / 4) {
            const vec4 xs = read_vec4(&x_tile[token + LANE][4 * four]);
            const vec4 ws = read_vec4(&w_tile[output][4 * four]);
            UNROLLED (d, 4)
                UNROLLED (t, LANES)
                    sums.at[t] = fma(intel_sub_group_shuffle(xs.at[d], t), ws.at[d], sums.at[t]);
        }
        local_barrier();
    } while (done < c.inputs);

    // The loop shifts the sums, so that one short body serves every type and stride of out.
    ROLLED (t, (int)clamp(c.tokens - first_token - token, 0L, (long)LANES)) {
        store_sum(out, bias, c, token_start(c.out, c, first_token + token + t),
                  first_output + output, sums.at[0]);
        UNROLLED (later, LANES - 1)
            sums.at[later] = sums.at[later + 1];
    }
}
