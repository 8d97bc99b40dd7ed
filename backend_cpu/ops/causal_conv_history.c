/* The convolution's kernel of core/history.h. A task takes some channels of one sequence. */
#include "backend_cpu/ops/passes.h"
#include "backend_cpu/primitives/rows.h"
#include "backend_cpu/runtime/threads.h"
#include "backend_cpu/runtime/view.h"

enum { TASK_CHANNELS = 2048 };

typedef struct {
    const lr_causal_conv_args *args;
    const lr_tensor *lookbacks;
    index_tables tables;
    int64_t slabs;
} history_call;

/* Returns one column of a pool's row, from a channel on. */
static row column_of(const lr_tensor *pool, int64_t pool_row, int64_t channel, int64_t column) {
    return (row){pool_row < 0 ? NULL : element_at(pool, pool_row, channel, column), pool->dtype,
                 pool->strides[1]};
}

static void run_task(const void *shared, int64_t index, int thread) {
    (void)thread;
    const history_call *call = shared;
    const lr_causal_conv_args *a = call->args;
    const index_tables *t = &call->tables;
    const int64_t sequence = index / call->slabs;
    const int64_t first = index % call->slabs * TASK_CHANNELS;
    const int64_t channels = min64(a->x.shape[2] - first, TASK_CHANNELS);
    const token_range own = tokens_of(t, sequence);
    const int64_t batch_row = t->offsets.dtype ? 0 : sequence;
    const int64_t begin = t->offsets.dtype ? own.begin : 0;
    int64_t highest = 0;
    int fault = 0; /* the host's indices have been checked */

    const int64_t from = start_row(t, sequence, &fault);
    for (int64_t i = 0; i < t->size.lookback; i++)
        copy_row(column_of(call->lookbacks, sequence, first, i),
                 column_of(&a->state_in, from, first, first_column(t, sequence) + i), channels);
    for (int64_t entry = 0; entry <= t->size.snapshots; entry++) {
        const history_store to =
            read_history_store(t, sequence, entry, own.end - own.begin, &highest, &fault);
        for (int64_t i = 0, token = to.first; i < to.count; i++, token++)
            copy_row(column_of(&a->state_out, to.row, first, i),
                     token < 0
                         ? column_of(call->lookbacks, sequence, first, t->size.lookback + token)
                         : (row){element_at(&a->x, batch_row, begin + token, first), a->x.dtype,
                                 a->x.strides[2]},
                     channels);
    }
}

lr_status FOR_ISA(causal_conv_history)(const job *j, const lr_tensor *lookbacks) {
    const history_call call = {&j->args.causal_conv, lookbacks, describe_indices(j, -1),
                               ceil_div(j->size.of[CHANNELS], TASK_CHANNELS)};
    parallel_for(j->device->threads, j->size.of[SEQUENCES] * call.slabs, true, run_task, &call);
    return LR_OK;
}
