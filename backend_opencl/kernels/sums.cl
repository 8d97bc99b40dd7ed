// The two small kernels that join what work-groups have found apart. An item takes one element.

#define AT_ONCE 8 // loads that are in flight together

// Takes the seams of a linear recurrence in order, and writes the true value over each summary.
PLAIN_KERNEL void chain(const chain_call c, global float *workspace, long first_group) {
    long sequence = first_group * PLAIN_ITEMS + (long)get_global_id(0);
    const long element = take_digit(&sequence, c.width);
    if (sequence >= c.segments.sequences.count)
        return;
    const span tokens = sequence_span(c.segments.sequences, workspace, sequence);
    const long seams = parts_of(c.segments, tokens.length) - 1;
    const long first = tokens.number / c.segments.length + (c.backward ? seams - 1 : 0);
    const long step = (c.backward ? -2 : 2) * c.width;
    global float *at = workspace + c.seams + first * 2 * c.width + element;
    float value = 0;
    for (long done = 0; done < seams; done += AT_ONCE) {
        float added[AT_ONCE];
        float factor[AT_ONCE];
        UNROLLED (i, AT_ONCE) {
            added[i] = at[min(done + i, seams - 1) * step];
            factor[i] = at[min(done + i, seams - 1) * step + c.width];
        }
        UNROLLED (i, AT_ONCE) {
            value = done + i ? fma(factor[i], value, added[i]) : added[i];
            if (done + i < seams)
                at[(done + i) * step] = value;
        }
    }
}

// Adds up partial gradients in a fixed order, which is how they need no float atomics.
PLAIN_KERNEL void fold(const fold_call c, global void *to, const global float *workspace,
                       long first_group) {
    long rest = first_group + (long)get_group_id(0);
    const long row = take_digit(&rest, c.rows);
    const long group = take_digit(&rest, c.groups);
    long i = rest * PLAIN_ITEMS + (long)get_local_id(0);
    const global long *bounds = (const global long *)workspace;
    if (c.first < 0 ? i >= c.length : i < bounds[c.first] || i >= bounds[c.end])
        return;
    const global float *parts =
        workspace + c.parts + group * c.count * c.pitch + row * c.length + i;
    float sum = 0;
    long part = 0;
    for (; part + AT_ONCE <= c.count; part += AT_ONCE)
        UNROLLED (more, AT_ONCE)
            sum += parts[(part + more) * c.pitch];
    for (; part < c.count; part++)
        sum += parts[part * c.pitch];
    const long token = take_digit(&i, c.time);
    store_float(to, (int)c.to.dtype, position(c.to, i, token, group) + row * c.to.strides[3], sum);
}
