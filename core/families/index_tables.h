/* The rules by which a sequence reads its slots, its snapshots and its history. The host's checks
 * and the kernels of every backend share them, so this file is C, CUDA and OpenCL C.
 *
 * A function that finds a slot past its pool sets `fault` to one of core/index_fault.h, and
 * returns no row. */
#ifndef CORE_FAMILIES_INDEX_TABLES_H
#define CORE_FAMILIES_INDEX_TABLES_H

#include "core/anywhere.h"
#include "core/index_fault.h"

enum { TABLE_I32 = 4 }; /* LR_I32, whose header OpenCL cannot include */
enum { NO_POOL = -1 };  /* the rows of a pool that is absent */

/* An index tensor [sequences] or [sequences, snapshots]. */
typedef struct {
    IN_MEMORY const void *data;
    int64_t pitch;
    int64_t step;
    int64_t dtype; /* 0 if it is absent */
} index_table;

typedef struct {
    int64_t sequences;
    int64_t time;
    int64_t snapshots;
    int64_t rows_in;
    int64_t rows_out;
    int64_t snapshot_rows;
    int64_t lookback; /* for a convolution, width - 1 */
    int64_t columns;  /* and the columns of its pools */
} index_sizes;

typedef struct {
    index_table offsets;
    index_table slots_in;
    index_table slots_out;
    index_table snapshot_slots;
    index_table snapshot_tokens;
    index_table history_start;
    index_table history_extra;
    index_sizes size;
} index_tables;

ANYWHERE int64_t table_entry(index_table t, int64_t sequence, int64_t i, int64_t if_absent) {
    const int64_t at = sequence * t.pitch + i * t.step;
    if (!t.dtype)
        return if_absent;
    return t.dtype == TABLE_I32 ? ((IN_MEMORY const int32_t *)t.data)[at]
                                : ((IN_MEMORY const int64_t *)t.data)[at];
}

ANYWHERE int64_t clamped(int64_t value, int64_t lowest, int64_t highest) {
    return value < lowest ? lowest : value > highest ? highest : value;
}

/* Tokens [begin, end), numbered through the whole batch. */
typedef struct {
    int64_t begin;
    int64_t end;
} token_range;

/* Bad offsets give tokens that exist, but that other sequences may have too. The sequence after the
 * last is empty. */
ANYWHERE token_range tokens_of(const index_tables *t, int64_t sequence) {
    const int64_t time = t->size.time;
    const int64_t next = sequence + (sequence < t->size.sequences);
    token_range own = {sequence * time, next * time};
    if (t->offsets.dtype) {
        own.begin = clamped(table_entry(t->offsets, sequence, 0, 0), 0, time);
        own.end = clamped(table_entry(t->offsets, next, 0, 0), own.begin, time);
    }
    return own;
}

/* Returns a slot's row of a pool, or -1 if it has none. */
ANYWHERE int64_t row_of_slot(int64_t slot, int64_t rows, int kind, int *fault) {
    if (slot >= rows && rows != NO_POOL)
        *fault = kind;
    return slot >= 0 && slot < rows ? slot : -1;
}

ANYWHERE int64_t start_row(const index_tables *t, int64_t sequence, int *fault) {
    return row_of_slot(table_entry(t->slots_in, sequence, 0, sequence), t->size.rows_in,
                       BAD_SLOT_IN, fault);
}

ANYWHERE int64_t final_row(const index_tables *t, int64_t sequence, int *fault) {
    return row_of_slot(table_entry(t->slots_out, sequence, 0, sequence), t->size.rows_out,
                       BAD_SLOT_OUT, fault);
}

/* The state after some of a sequence's tokens, and where it goes. */
typedef struct {
    int64_t tokens;
    int64_t row; /* -1 if the entry is skipped */
} snapshot;

/* Reads entry i, for each i in turn. `highest` starts as 0, and keeps the highest count so far. */
ANYWHERE snapshot read_snapshot(const index_tables *t, int64_t sequence, int64_t i, int64_t length,
                                int64_t *highest, int *fault) {
    snapshot own = {table_entry(t->snapshot_tokens, sequence, i, i + 1), -1};
    if (own.tokens > *highest && own.tokens <= length)
        own.row = row_of_slot(table_entry(t->snapshot_slots, sequence, i, -1),
                              t->size.snapshot_rows, BAD_SNAPSHOT, fault);
    *highest = own.tokens > *highest ? own.tokens : *highest;
    return own;
}

/* Without snapshot_tokens, returns the row for the state after token i, or -1 if there is none. */
ANYWHERE int64_t draft_row(const index_tables *t, int64_t sequence, int64_t i, int *fault) {
    const int64_t slot =
        i < t->size.snapshots ? table_entry(t->snapshot_slots, sequence, i, -1) : -1;
    return row_of_slot(slot, t->size.snapshot_rows, BAD_SNAPSHOT, fault);
}

/* ---- A convolution's history ---- */

ANYWHERE int64_t first_column(const index_tables *t, int64_t sequence) {
    return clamped(table_entry(t->history_start, sequence, 0, 0), 0,
                   t->size.columns - t->size.lookback);
}

ANYWHERE int64_t extra_columns(const index_tables *t, int64_t sequence, int64_t length) {
    return clamped(table_entry(t->history_extra, sequence, 0, 0), 0,
                   clamped(length, 0, t->size.columns - t->size.lookback));
}

/* Consecutive inputs that go to a row, from its column 0 on. They are numbered from the sequence's
 * first token, and the lookback that it starts from has the negative numbers. */
typedef struct {
    int64_t row;
    int64_t first;
    int64_t count; /* 0 if there is no row */
} history_store;

/* Reads snapshot i as read_snapshot does. After the last, it reads the sequence's final state. */
ANYWHERE history_store read_history_store(const index_tables *t, int64_t sequence, int64_t i,
                                          int64_t length, int64_t *highest, int *fault) {
    snapshot own = {length, -1};
    int64_t count = t->size.lookback;
    if (i < t->size.snapshots) {
        own = read_snapshot(t, sequence, i, length, highest, fault);
    } else {
        own.row = final_row(t, sequence, fault);
        count += extra_columns(t, sequence, length);
    }
    const history_store store = {own.row, own.row < 0 ? 0 : own.tokens - count,
                                 own.row < 0 ? 0 : count};
    return store;
}

#endif
