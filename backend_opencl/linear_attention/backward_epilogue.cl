// The backward pass of ssd's epilogue, out = y silu(z), where y includes the term D x.
//
// An item takes one column of one head through a long chunk. It writes dz, replaces y by its
// gradient, and leaves the chunk's sum of dy x for D's gradient.
#include "backend_opencl/linear_attention/backward_chunks.cl"

#define AT(l) (chunk_at(l, own, head) + column + i * l.strides[1])
#define IN_FLIGHT 8 // tokens

// Without a gate nothing is stored, so the loads need not wait for each other.
INLINE float sum_skips(chunk_call c, long_chunk own, int head, int column, const global void *x,
                       const global void *d_out) {
    const int act = c.d_out.dtype;
    const int tokens = (int)own.tokens.length;
    float sum = 0;
    for (int first = 0; first < tokens; first += IN_FLIGHT) {
        uint bits[IN_FLIGHT][2];
        UNROLLED (n, IN_FLIGHT) {
            const int i = min(first + n, tokens - 1);
            bits[n][0] = load_bits(d_out, act, AT(c.d_out));
            bits[n][1] = load_bits(x, act, AT(c.forwards.tokens));
        }
        UNROLLED (n, IN_FLIGHT)
            if (first + n < tokens)
                sum = fma(bits_to_float(bits[n][0], act), bits_to_float(bits[n][1], act), sum);
    }
    return sum;
}

PLAIN_KERNEL void backward_epilogue(const epilogue_call g, const global void *x,
                                    const global void *z, const global void *d_out,
                                    global void *d_z, global float *workspace, long first_group) {
    long id = first_group * PLAIN_ITEMS + (long)get_global_id(0);
    const int column = (int)take_digit(&id, g.chunks.value_dim);
    const int head = (int)take_digit(&id, g.chunks.heads);
    if (id >= g.ids)
        return;
    const long_chunk own = find_long_chunk(g.chunks.sequences, workspace, id);
    const int act = g.chunks.d_out.dtype;
    float d_D = g.z.dtype ? 0.0f : sum_skips(g.chunks, own, head, column, x, d_out);
    for (int i = 0; g.z.dtype && i < own.tokens.length; i++) {
        float d_y = load_float(d_out, act, AT(g.chunks.d_out));
        const float input =
            g.skip_sums < 0 ? 0.0f : load_float(x, act, AT(g.chunks.forwards.tokens));
        const float gate = load_float(z, act, AT(g.z));
        if (g.d_z.dtype)
            store_float(d_z, g.d_z.dtype, AT(g.d_z),
                        d_y * load_float(workspace, act, AT(g.y)) * silu_slope(gate));
        d_y *= silu(gate);
        store_float(workspace, act, AT(g.y), d_y);
        d_D = fma(d_y, input, d_D);
    }
    if (g.skip_sums >= 0)
        workspace[g.skip_sums + (id * g.chunks.value_dim + column) * g.chunks.heads + head] = d_D;
}
