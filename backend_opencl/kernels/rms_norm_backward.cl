// The gated norm, backwards. With y what is normalised, r its factor and d the gradient of r y:
//
//     dy = r (d - y r^2 mean(d y))
//
// A crew takes a run of tokens of one group. It passes over each row twice, for the sums and for
// the gradients, and the second time finds it in the cache. There it also keeps its part of the
// weight's gradient.

typedef struct {
    row x;
    row gate;
    row weight;
    row d_out;
} inputs;

typedef struct {
    quad y;
    quad d;
    quad d_weight; // over r
    quad before;   // the factor on x
    quad through;  // what takes dy to dgate with gate_first, and otherwise r
} elements;

INLINE elements load_elements(norm_call c, inputs in, int column) {
    const quad x = load_quad(in.x, ACT, column);
    const quad z = load_quad(in.gate, ACT, column);
    const quad w = load_quad(in.weight, WEIGHT, column);
    const quad d_out = load_quad(in.d_out, OUT, column);
    elements e;
    UNROLLED (i, 4) {
        const float weight = c.weight.dtype ? w.at[i] : 1.0f;
        const float factor = c.gate.dtype ? silu(z.at[i]) : 1.0f;
        const float d_weighted = c.gate_first ? d_out.at[i] : d_out.at[i] * factor;
        e.before.at[i] = c.gate_first ? factor : 1.0f;
        e.y.at[i] = x.at[i] * e.before.at[i];
        e.d.at[i] = d_weighted * weight;
        e.d_weight.at[i] = d_weighted * e.y.at[i];
        e.through.at[i] =
            x.at[i] * silu_slope(z.at[i]) * (c.gate_first ? 1.0f : d_out.at[i] * weight);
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
        const int crew = 1 << b.norm.log2_crew;
        const float r =
            rsqrt(sum_over_crew(squares, crew, parts, sums) / (float)b.norm.width + b.norm.eps);
        along = sum_over_crew(along, crew, parts, sums) / (float)b.norm.width * r * r;
        // In a row of one element the two terms cancel, and only eps is left.
        along = b.norm.width == 1 ? 0.0f : along;
        const float outer = b.norm.width == 1 ? b.norm.eps * r * r * r : r;

        row part = {workspace, b.weight_parts + t.index * b.norm.width, 1, F32, 0};
        for (int column = t.first; column < t.width; column += t.apart) {
            elements e = load_elements(b.norm, in, column);
            part.width = b.weight_parts >= 0 && done ? t.width : 0;
            quad d_weight = load_quad(part, ACT ? F32 : 0, column);
            UNROLLED (i, 4) {
                const float d_y = outer * fma(-along, e.y.at[i], e.d.at[i]);
                e.before.at[i] *= d_y;
                e.through.at[i] *= b.norm.gate_first ? d_y : r;
                d_weight.at[i] = fma(e.d_weight.at[i], r, d_weight.at[i]);
            }
            part.width = b.weight_parts >= 0 ? t.width : 0;
            store_quad(part, ACT ? F32 : 0, column, d_weight);
            store_quad(token_row(d_x, b.d_x, t), ACT, column, e.before);
            store_quad(token_row(d_gate, b.d_gate, t), ACT, column, e.through);
        }
        if (++t.token == b.norm.time) {
            t.token = 0;
            t.width = ++t.row * b.norm.time < b.norm.tokens ? t.width : 0;
        }
    }
    meet();
}
