// The convolution's kernel of core/history.h. A work-item takes one channel of one sequence.
#include "backend_opencl/common/tables.cl"
#include "backend_opencl/ops/calls.h"

PLAIN_KERNEL void conv_history(const history_call c, TABLE_PARAMETERS, const global void *x,
                               const global void *state_in, global void *state_out,
                               global float *lookbacks, long first_group) {
    const index_tables t = READ_TABLES(c.tables);
    long sequence = first_group + (long)get_group_id(0);
    const long channel = take_digit(&sequence, c.slabs) * PLAIN_ITEMS + (long)get_local_id(0);
    if (channel >= c.channels)
        return;
    const token_range own = tokens_of(&t, sequence);
    const long first_input = t.offsets.dtype ? position(c.x, 0, own.begin, channel)
                                             : position(c.x, sequence, 0, channel);
    global float *lookback = lookbacks + position(c.lookbacks, sequence, channel, 0);
    long highest = 0;
    int fault = 0;

    const long from = start_row(&t, sequence, &fault);
    const long oldest = position(c.state_in, from, channel, first_column(&t, sequence));
    for (long i = 0; i < t.size.lookback; i++)
        lookback[i * c.lookbacks.strides[2]] =
            from < 0 ? 0.0f
                     : load_float(state_in, c.state_in.dtype, oldest + i * c.state_in.strides[2]);
    for (long entry = 0; entry <= t.size.snapshots; entry++) {
        const history_store to =
            read_history_store(&t, sequence, entry, own.end - own.begin, &highest, &fault);
        for (long i = 0, token = to.first; i < to.count; i++, token++)
            store_float(state_out, c.state_out.dtype, position(c.state_out, to.row, channel, i),
                        token < 0 ? lookback[(t.size.lookback + token) * c.lookbacks.strides[2]]
                                  : load_float(x, c.x.dtype, first_input + token * c.x.strides[1]));
    }
    if (fault)
        record_fault(faults, sequence, fault);
}
