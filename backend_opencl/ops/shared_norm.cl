// The two rescalings of a Mamba-2 shard's `out` where ranks share a norm group: one before the
// all-reduce and one after it. A work-group owns a token.
#include "backend_opencl/ops/rms_norm.cl"

SUB_GROUP_KERNEL(PLAIN_ITEMS)
void rescale(const rescale_call c, const global void *norm_input, global float *squares,
             global void *out, const global void *bias, long first_group) {
    local float parts[PLAIN_ITEMS];
    local float sums[PLAIN_ITEMS];
    const int item = (int)get_local_id(0);
    long batch_row = first_group + (long)get_group_id(0);
    const long token = take_digit(&batch_row, c.time);

    float own = 0;
    for (int i = item; i < c.inner; i += PLAIN_ITEMS) {
        const float y =
            load_float(norm_input, c.norm_input.dtype, position(c.norm_input, batch_row, token, i));
        own = fma(y, y, own);
    }
    const float mean = sum_over_row(own, PLAIN_ITEMS, parts, sums) / (float)max(c.inner, 1);
    squares += position(c.squares, batch_row, token, 0);
    if (c.inner && item == 0)
        *squares = mean / (float)c.ranks;
    const float factor = c.inner ? sqrt(mean + c.eps) : rsqrt(*squares + c.eps);

    for (int i = item; i < c.model_dim; i += PLAIN_ITEMS) {
        const long at = position(c.out, batch_row, token, i);
        const float offset = bits_to_float(parameter_bits(bias, c.bias, i, 0), c.bias.dtype);
        store_float(out, c.out.dtype, at, fma(load_float(out, c.out.dtype, at), factor, offset));
    }
    local_barrier();
}
