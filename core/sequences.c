/* A job's index fields, and which of them govern each of its pools. */
#include "core/backend.h"

_Static_assert((int)TABLE_I32 == (int)LR_I32, "kernels know the type of an index table");

static const lr_tensor absent;

static const lr_tensor *with_purpose(const job *j, int32_t purpose, const lr_tensor *otherwise) {
    for (int i = 0; i < j->op->field_count; i++)
        if (j->op->fields[i].purpose == purpose)
            return job_tensor(j, i);
    return otherwise;
}

void link_sequences(job *j) {
    j->sequences = (sequence_fields){
        .offsets = with_purpose(j, LR_PURPOSE_SEQ_OFFSETS, NULL),
        .slots_in = with_purpose(j, LR_PURPOSE_SLOTS_IN, &absent),
        .slots_out = with_purpose(j, LR_PURPOSE_SLOTS_OUT, &absent),
        .snapshot_slots = with_purpose(j, LR_PURPOSE_SNAPSHOT_SLOTS, &absent),
        .snapshot_tokens = with_purpose(j, LR_PURPOSE_SNAPSHOT_TOKENS, &absent),
        .history_start = with_purpose(j, LR_PURPOSE_HISTORY_START, &absent),
        .history_extra = with_purpose(j, LR_PURPOSE_HISTORY_EXTRA, &absent),
        .conv_slots_in = with_purpose(j, LR_PURPOSE_CONV_SLOTS_IN, &absent),
        .conv_slots_out = with_purpose(j, LR_PURPOSE_CONV_SLOTS_OUT, &absent),
    };
}

sequence_fields pool_sequences(const job *j, int index) {
    sequence_fields s = j->sequences;
    if (!is_history(&j->op->fields[index]))
        return s;
    if (s.conv_slots_in->dtype)
        s.slots_in = s.conv_slots_in;
    if (s.conv_slots_out->dtype) {
        s.slots_out = s.conv_slots_out;
        s.snapshot_slots = s.snapshot_tokens = &absent;
    }
    return s;
}

static index_table table_of(const lr_tensor *view) {
    return (index_table){view_start(view), view->strides[0], view->strides[1], view->dtype};
}

static int last_pool(const job *j) {
    int index = j->op->field_count - 1;
    while (j->op->fields[index].purpose != LR_PURPOSE_STATE_OUT)
        index--;
    return index;
}

static int64_t rows_of(const lr_tensor *pool) {
    return pool->dtype ? pool->shape[0] : NO_POOL;
}

index_tables describe_indices(const job *j, int pool) {
    pool = pool < 0 ? last_pool(j) : pool;
    const sequence_fields s = pool_sequences(j, pool);
    const lr_tensor snapshot_pool = job_snapshot_pool(j, job_tensor(j, pool));
    return (index_tables){
        .offsets = table_of(s.offsets),
        .slots_in = table_of(s.slots_in),
        .slots_out = table_of(s.slots_out),
        .snapshot_slots = table_of(s.snapshot_slots),
        .snapshot_tokens = table_of(s.snapshot_tokens),
        .history_start = table_of(s.history_start),
        .history_extra = table_of(s.history_extra),
        .size = {.sequences = j->size.of[SEQUENCES],
                 .time = j->size.of[TIME],
                 .snapshots = s.snapshot_slots->shape[1],
                 .rows_in = rows_of(job_tensor(j, pool - 1)),
                 .rows_out = rows_of(job_tensor(j, pool)),
                 .snapshot_rows = rows_of(&snapshot_pool),
                 .lookback = j->size.of[TAPS] - 1,
                 .columns = j->size.of[HISTORY]},
    };
}

lr_tensor job_snapshot_pool(const job *j, const lr_tensor *state_out) {
    if (!j->sequences.snapshot_slots->dtype)
        return absent;
    return j->round.snapshot_pool.dtype ? j->round.snapshot_pool : *state_out;
}
