// What the kernels of out = x weight^T + bias share. Those in FMAs are built for rows of x and of
// the weight that consist of aligned vec4s of types ACT and WEIGHT, or with both 0 for any strides.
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
    const row r = {x, token_start(c.x, c, token), c.x.strides[2], c.x.dtype,
                   token < c.tokens ? c.inputs : 0};
    return r;
}

INLINE row weight_row(global void *weight, linear_call c, int output) {
    const row r = {weight, position(c.weight, output, 0, 0), c.weight.strides[1], c.weight.dtype,
                   output < c.outputs ? c.inputs : 0};
    return r;
}

INLINE void store_sum(global void *out, const global void *bias, linear_call c, long start,
                      int output, float sum) {
    if (output >= c.outputs)
        return;
    if (c.bias.dtype)
        sum += load_float(bias, c.bias.dtype, position(c.bias, output, 0, 0));
    store_float(out, c.out.dtype, start + output * c.out.strides[2], sum);
}
