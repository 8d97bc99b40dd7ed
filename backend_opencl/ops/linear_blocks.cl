// `linear` as a blocked GEMM in f32 FMAs, for devices without sub-groups. A work-group owns SIDE
// tokens by SIDE outputs, and an item owns VEC4S by VEC4S register tiles of four by four among
// them. DEPTH inputs of both operands pass through local memory while the next are being loaded.
#include "backend_opencl/ops/linear.cl"

#define DEPTH 16
#define SPAN (4 * LANES) // between an item's vec4s
#define SIDE TOKENS
#define VEC4S (SIDE / SPAN)
#define PITCH (SIDE + 4)

// Each item has loaded one vec4 of inputs for every SPAN of lines, and stores those to the tile.
INLINE void publish(local float (*tile)[PITCH], const vec4 brought[VEC4S], int line, int input) {
    UNROLLED (e, 4 * VEC4S)
        tile[input + e % 4][e / 4 * SPAN + line] = brought[e / 4].at[e % 4];
}

INLINE void multiply(float sums[4 * VEC4S][4 * VEC4S], const local float *x, const local float *w) {
    vec4 tokens[VEC4S];
    vec4 outputs[VEC4S];
    UNROLLED (q, VEC4S) {
        tokens[q] = read_vec4(x + q * SPAN);
        outputs[q] = read_vec4(w + q * SPAN);
    }
    UNROLLED (t, 4 * VEC4S)
        UNROLLED (o, 4 * VEC4S)
            sums[t][o] = fma(tokens[t / 4].at[t % 4], outputs[o / 4].at[o % 4], sums[t][o]);
}

PLAIN_KERNEL void linear_blocks(LINEAR_PARAMETERS) {
    local float x_tile[DEPTH][PITCH] ROWS;
    local float w_tile[DEPTH][PITCH] ROWS;
    const uint own = (uint)get_local_id(0);
    long group = first_group + (long)get_group_id(0);
    const int first_output = (int)take_digit(&group, (c.outputs + SIDE - 1) / SIDE) * SIDE;
    const long first_token = group * SIDE;

    const int line = (int)(own >> 2);
    const int input = (int)(own & 3) * 4;
    row x_rows[VEC4S];
    row w_rows[VEC4S];
    vec4 x_next[VEC4S];
    vec4 w_next[VEC4S];
    UNROLLED (q, VEC4S) {
        x_rows[q] = token_row(x, c, first_token + q * SPAN + line);
        w_rows[q] = weight_row(weight, c, first_output + q * SPAN + line);
        x_next[q] = load_vec4(x_rows[q], ACT, input);
        w_next[q] = load_vec4(w_rows[q], WEIGHT, input);
    }

    const int token = (int)(own >> 4) * 4;
    const int output = (int)(own & 15) * 4;
    float sums[4 * VEC4S][4 * VEC4S];
    UNROLLED (e, 16 * VEC4S * VEC4S)
        sums[e / (4 * VEC4S)][e % (4 * VEC4S)] = 0;
    int done = 0;
    do {
        publish(x_tile, x_next, line, input);
        publish(w_tile, w_next, line, input);
        local_barrier();
        done += DEPTH;
        UNROLLED (q, VEC4S) {
            x_next[q] = load_vec4(x_rows[q], ACT, done + input);
            w_next[q] = load_vec4(w_rows[q], WEIGHT, done + input);
        }
        STEPPED (d, DEPTH)
            multiply(sums, x_tile[d] + token, w_tile[d] + output);
        local_barrier();
    } while (done < c.inputs);

    // The epilogue goes through local memory, so that one short loop serves every type and stride
    // of out.
#define CELL(o) x_tile[(o) * (PLAIN_ITEMS / SIDE) + own / SIDE][own & (SIDE - 1)]
    UNROLLED (t, 4 * VEC4S) {
        const long number = first_token + t / 4 * SPAN + token + t % 4;
        const long start = token_start(c.out, c, number);
        UNROLLED (o, 4 * VEC4S)
            CELL(o) = sums[t][o];
        ROLLED (o, number < c.tokens ? 4 * VEC4S : 0)
            store_sum(out, bias, c, start, first_output + (o >> 2) * SPAN + output + (o & 3),
                      CELL(o));
    }
    local_barrier();
}
