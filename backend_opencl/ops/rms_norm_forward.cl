// The gated norm's forward pass. A row's items hold it in registers between the sum and the
// scaling, so each tensor is read or written once. A row that is too wide for that is taken in
// slices, and all but the last are read twice.
#include "backend_opencl/ops/rms_norm.cl"

// The vec4s that an item holds of each slice. The sum takes them in one order however many there
// are, and so keeps its bits.
#define HELD (!ACT && SUB_GROUPS ? 1 : NORM_VEC4S)

INLINE int column_of(task t, int slice, int q) {
    return t.first + (slice * HELD + q) * t.apart;
}

// Computes y, which is x times the gate's factor, for one slice, and returns `squares` plus those
// that the norm takes.
INLINE float load_slice(vec4 y[HELD], norm_call c, task t, int slice, global void *x,
                        global void *gate, float squares) {
    vec4 z[HELD];
    UNROLLED (q, HELD) {
        y[q] = load_vec4(token_row(x, c.x, t), ACT, column_of(t, slice, q));
        z[q] = load_vec4(token_row(gate, c.gate, t), ACT, column_of(t, slice, q));
    }
    UNROLLED (e, 4 * HELD) {
        const float plain = y[e / 4].at[e % 4];
        const float gated =
            c.gate.dtype ? plain * activate(GATE_SIGMOID, z[e / 4].at[e % 4]) : plain;
        const float normalised = c.gate_first ? gated : plain;
        squares = fma(normalised, normalised, squares);
        y[e / 4].at[e % 4] = gated;
    }
    return squares;
}

// This kernel uses no sub-groups. Without a fixed size for them, though, Intel's CPU runtime would
// vectorise one build and not another, and its scalar and vector rsqrt differ in the last bit.
SUB_GROUP_KERNEL(PLAIN_ITEMS)
void norm_forward(const norm_call c, global void *x, global void *gate, global void *weight,
                  global void *out, long first_group) {
    local float parts[PLAIN_ITEMS];
    local float sums[PLAIN_ITEMS];
    const task t = find_task(c, first_group, 1);
    const int slices = c.slices * (NORM_VEC4S / HELD);
    vec4 y[HELD];
    float squares = 0;
    int slice = 0;
    do
        squares = load_slice(y, c, t, slice, x, gate, squares);
    while (++slice < slices);
    const float sum = sum_over_row(squares, 1 << c.log2_row_items, parts, sums);
    const float scale = rsqrt(sum / (float)c.width + c.eps);

    const row weights = weight_row(weight, c.weight, t);
    while (slice-- > 0) {
        if (slice + 1 < slices)
            load_slice(y, c, t, slice, x, gate, 0);
        UNROLLED (q, HELD) {
            const vec4 w = load_vec4(weights, WEIGHT, column_of(t, slice, q));
            UNROLLED (i, 4)
                y[q].at[i] = y[q].at[i] * scale * (c.weight.dtype ? w.at[i] : 1.0f);
        }
        UNROLLED (q, HELD)
            store_vec4(token_row(out, c.out, t), OUT, column_of(t, slice, q), y[q]);
    }
    local_barrier();
}
