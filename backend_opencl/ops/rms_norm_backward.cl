// The gated norm's backward pass. With y the normalised input, r its factor and d the gradient of r
// y:
//
//     dy = r (d - y r^2 mean(d y))
//
// A row's items take a run of tokens of one group. They pass over each row twice, for the sums and
// for the gradients, and the second time find it in the cache. Their part of the weight's gradient
// stays in the cache too.
#include "backend_opencl/ops/rms_norm.cl"

typedef struct {
    row x;
    row gate;
    row weight;
    row d_out;
} inputs;

typedef struct {
    vec4 y;
    vec4 d;
    vec4 d_weight; // before the factor r
    vec4 before;   // the factor on x
    // The factor that gives dgate: from dy with gate_first, and otherwise from r.
    vec4 through;
} elements;

INLINE elements load_elements(norm_call c, inputs in, int column) {
    const vec4 x = load_vec4(in.x, ACT, column);
    const vec4 z = load_vec4(in.gate, ACT, column);
    const vec4 w = load_vec4(in.weight, WEIGHT, column);
    const vec4 d_out = load_vec4(in.d_out, OUT, column);
    elements e;
    UNROLLED (i, 4) {
        const float weight = c.weight.dtype ? w.at[i] : 1.0f;
        const float factor = c.gate.dtype ? activate(GATE_SIGMOID, z.at[i]) : 1.0f;
        const float d_weighted = c.gate_first ? d_out.at[i] : d_out.at[i] * factor;
        e.before.at[i] = c.gate_first ? factor : 1.0f;
        e.y.at[i] = x.at[i] * e.before.at[i];
        e.d.at[i] = d_weighted * weight;
        e.d_weight.at[i] = d_weighted * e.y.at[i];
        e.through.at[i] = x.at[i] * (GATE_SIGMOID ? sigmoid_slope(z.at[i]) : silu_slope(z.at[i])) *
                          (c.gate_first ? 1.0f : d_out.at[i] * weight);
    }
    return e;
}

ROOMY_KERNEL(PLAIN_ITEMS)
void norm_backward(const norm_backward_call given, global void *x, global void *gate,
                   global void *weight, global void *d_out, global void *d_x, global void *d_gate,
                   global float *workspace, long first_group) {
    local float parts[PLAIN_ITEMS];
    local float sums[PLAIN_ITEMS];
    UNIFORM(norm_backward_call, b, given);
    task t = find_task(b.norm, first_group, NORM_RUN);
    ROLLED (done, NORM_RUN) {
        const inputs in = {token_row(x, b.norm.x, t), token_row(gate, b.norm.gate, t),
                           weight_row(weight, b.norm.weight, t), token_row(d_out, b.norm.out, t)};
        float squares = 0;
        float along = 0;
        for (int column = t.first; column < t.width; column += t.apart) {
            const elements e = load_elements(b.norm, in, column);
            UNROLLED (i, 4) {
                squares = fma(e.y.at[i], e.y.at[i], squares);
                along = fma(e.d.at[i], e.y.at[i], along);
            }
        }
        const int row_items = 1 << b.norm.log2_row_items;
        const float r =
            rsqrt(sum_over_row(squares, row_items, parts, sums) / (float)b.norm.width + b.norm.eps);
        along = sum_over_row(along, row_items, parts, sums) / (float)b.norm.width * r * r;
        // In a row of one element the two terms cancel, and only eps is left.
        along = b.norm.width == 1 ? 0.0f : along;
        const float outer = b.norm.width == 1 ? b.norm.eps * r * r * r : r;

        row part = {workspace, b.weight_parts + t.index * b.norm.width, 1, F32, 0};
        for (int column = t.first; column < t.width; column += t.apart) {
            elements e = load_elements(b.norm, in, column);
            part.width = b.weight_parts >= 0 && done ? t.width : 0;
            vec4 d_weight = load_vec4(part, ACT ? F32 : 0, column);
            UNROLLED (i, 4) {
                const float d_y = outer * fma(-along, e.y.at[i], e.d.at[i]);
                e.before.at[i] *= d_y;
                e.through.at[i] *= b.norm.gate_first ? d_y : r;
                d_weight.at[i] = fma(e.d_weight.at[i], r, d_weight.at[i]);
            }
            part.width = b.weight_parts >= 0 ? t.width : 0;
            store_vec4(part, ACT ? F32 : 0, column, d_weight);
            store_vec4(token_row(d_x, b.d_x, t), ACT, column, e.before);
            store_vec4(token_row(d_gate, b.d_gate, t), ACT, column, e.through);
        }
        if (++t.token == b.norm.time) {
            t.token = 0;
            t.width = ++t.row * b.norm.time < b.norm.tokens ? t.width : 0;
        }
    }
    local_barrier();
}
