// The convolution's kernel of core/history.h. A thread takes one channel of one sequence.
#include "backend_cuda/common/tables.cuh"
#include "backend_cuda/ops/causal_conv.h"

namespace {

constexpr int THREADS = 256;
constexpr int IN_FLIGHT = 4; // columns

struct Element {
    char *at;
    int32_t dtype; // if 0, it loads as zero
};

// Copies `count` columns, whose Elements `source` and `target` give.
template <class Source, class Target>
DEVICE void copy_columns(int64_t count, Source source, Target target) {
    for (int64_t first = 0; first < count; first += IN_FLIGHT) {
        PendingLoad loaded[IN_FLIGHT];
        UNROLLED (i, IN_FLIGHT)
            loaded[i] =
                request_if(first + i < count, source(first + i).at, source(first + i).dtype);
        UNROLLED (i, IN_FLIGHT)
            if (first + i < count)
                store_float(target(first + i).at, target(first + i).dtype,
                            loaded[i].value(source(first + i).dtype));
    }
}

__global__ void __launch_bounds__(THREADS)
    history_kernel(const __grid_constant__ history_call c, int slabs) {
    const index_tables *t = &c.tables.of;
    const int64_t sequence = block_index() / slabs;
    const int channel = int(block_index() - sequence * slabs) * THREADS + int(threadIdx.x);
    pdl_trigger();
    pdl_wait();
    if (sequence >= t->size.sequences || channel >= c.channels)
        return;
    const token_range own = tokens_of(t, sequence);
    const auto in_pool = [&](const view &pool, int64_t row, int64_t column) {
        return Element{element_at(pool, row, channel, column), row < 0 ? 0 : pool.dtype};
    };
    const auto input = [&](int64_t token) {
        if (token < 0)
            return in_pool(c.lookbacks, sequence, t->size.lookback + token);
        return Element{t->offsets.dtype ? element_at(c.x, 0, own.begin + token, channel)
                                        : element_at(c.x, sequence, token, channel),
                       c.x.dtype};
    };

    int64_t highest = 0;
    int fault = 0;
    const int64_t from = start_row(t, sequence, &fault);
    const int64_t oldest = first_column(t, sequence);
    copy_columns(
        t->size.lookback, [&](int64_t i) { return in_pool(c.state_in, from, oldest + i); },
        [&](int64_t i) { return in_pool(c.lookbacks, sequence, i); });
    __threadfence_block(); // The loads below are opaque to the compiler, and must follow the
                           // stores.
    for (int64_t entry = 0; entry <= t->size.snapshots; entry++) {
        const history_store to =
            read_history_store(t, sequence, entry, own.end - own.begin, &highest, &fault);
        copy_columns(
            to.count, [&](int64_t i) { return input(to.first + i); },
            [&](int64_t i) { return in_pool(c.state_out, to.row, i); });
    }
    report_fault(c.tables, sequence, fault);
}

} // namespace

cudaError_t launch_conv_history(const history_call *c, cudaStream_t stream) {
    const int slabs = int(ceil_div(c->channels, THREADS));
    return launch_dependent(history_kernel, grid_of(c->tables.of.size.sequences * slabs), THREADS,
                            0, stream, *c, slabs);
}
