// The GEMM out = x weight^T + bias, in two forms. A program is built for rows of x and of the
// weight that consist of aligned vec4s of type ACT, or with ACT 0 for any strides.
#include "backend_opencl/ops/calls.h"
#include "backend_opencl/primitives/vec4.cl"

#define LINEAR_PARAMETERS                                                                          \
    const linear_call c, global void *x, global void *weight, const global void *bias,             \
        global void *out, long first_group

// Returns the position of a token, which is numbered through the whole batch.
INLINE long token_start(layout l, linear_call c, long token) {
    const long t = take_digit(&token, c.time);
    return position(l, token, t, 0);
}

INLINE row token_row(global void *x, linear_call c, long token) {
    const row r = {x, token_start(c.x, c, token), c.x.strides[2], (int)c.x.dtype,
                   token < c.tokens ? c.inputs : 0};
    return r;
}

INLINE row weight_row(global void *weight, linear_call c, int output) {
    const row r = {weight, position(c.weight, output, 0, 0), c.weight.strides[1],
                   (int)c.weight.dtype, output < c.outputs ? c.inputs : 0};
    return r;
}

INLINE void store_sum(global void *out, const global void *bias, linear_call c, long start,
                      int output, float sum) {
    if (output >= c.outputs)
        return;
    if (c.bias.dtype)
        sum += load_float(bias, (int)c.bias.dtype, position(c.bias, output, 0, 0));
    store_float(out, (int)c.out.dtype, start + output * c.out.strides[2], sum);
}

#ifdef TOKENS
// ---- Dot products, for a few tokens. A work-group streams DOT_OUTPUTS rows of the weight past
// TOKENS tokens, which come from the cache. ----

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
#else
// ---- Tiles. A work-group owns SIDE tokens by SIDE outputs, and an item owns VEC4S by VEC4S
// register tiles of four by four among them. DEPTH inputs of both operands pass through local
// memory while the next are being loaded. ----

#define DEPTH 16
#define SPAN (4 * LANES) // between an item's vec4s
#define SIDE (VEC4S * SPAN)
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

PLAIN_KERNEL void linear_tiles(LINEAR_PARAMETERS) {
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
        w_next[q] = load_vec4(w_rows[q], ACT, input);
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
            w_next[q] = load_vec4(w_rows[q], ACT, done + input);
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
#endif
