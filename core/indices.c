#include "core/indices.h"

#include "core/host.h"
#include "core/validate.h"

#include <inttypes.h>
#include <stdlib.h>

/* A state that a sequence stores. */
typedef struct {
    int64_t row;
    int64_t sequence;
    int64_t tokens; /* after which it does */
    int64_t entry;  /* among its snapshots, or negative for its final state */
} store;

/* The check of one pair of pools, in a job whose indices are on the host. */
typedef struct {
    const job *job;
    int pool; /* the field of state_out */
    sequence_fields fields;
    index_tables tables;
    store *stores;
    size_t count;
} pool_check;

typedef struct {
    char text[80];
} entry_name;

static entry_name name_of_store(const pool_check *c, const store *s) {
    entry_name name = {""};
    const lr_tensor *table = s->entry < 0 ? c->fields.slots_out : c->fields.snapshot_slots;
    append_text(name.text, sizeof name.text, "%s[%" PRId64, name_of_tensor(c->job, table),
                s->sequence);
    if (s->entry >= 0)
        append_text(name.text, sizeof name.text, ", %" PRId64, s->entry);
    append_text(name.text, sizeof name.text, "]");
    return name;
}

static lr_status check_offsets(const job *j) {
    const lr_tensor *offsets = j->sequences.offsets;
    const int64_t time = j->size.of[TIME];
    for (int64_t i = 0, low = 0; i < offsets->shape[0]; low = host_index(offsets, i++))
        if (host_index(offsets, i) < low || host_index(offsets, i) > time)
            return FAIL(LR_ERROR_INVALID,
                        "seq_offsets[%" PRId64 "] is %" PRId64 ", but must be from %" PRId64
                        "%s to %" PRId64 " (time)",
                        i, host_index(offsets, i), low, i ? " (the offset before it)" : "", time);
    return LR_OK;
}

static lr_status check_starts(const pool_check *c) {
    for (int64_t i = 0; i < c->tables.size.sequences; i++) {
        int fault = 0;
        start_row(&c->tables, i, &fault);
        if (fault)
            return FAIL(
                LR_ERROR_INVALID, "%s[%" PRId64 "] is %" PRId64 ", but %s has %" PRId64 " slots",
                name_of_tensor(c->job, c->fields.slots_in), i, host_index(c->fields.slots_in, i),
                c->job->op->fields[c->pool - 1].name, c->tables.size.rows_in);
    }
    return LR_OK;
}

static lr_status add_store(pool_check *c, store s, int fault) {
    const index_tables *t = &c->tables;
    if (fault)
        return FAIL(LR_ERROR_INVALID, "%s is %" PRId64 ", but %s has %" PRId64 " slots",
                    name_of_store(c, &s).text,
                    s.entry < 0 ? table_entry(t->slots_out, s.sequence, 0, 0)
                                : table_entry(t->snapshot_slots, s.sequence, s.entry, 0),
                    c->job->op->fields[c->pool].name, t->size.rows_out);
    if (s.row >= 0)
        c->stores[c->count++] = s;
    return LR_OK;
}

static lr_status list_stores(pool_check *c, int64_t sequence) {
    const token_range own = tokens_of(&c->tables, sequence);
    const int64_t length = own.end - own.begin;
    int64_t highest = 0;
    int fault = 0;
    for (int64_t i = 0; i < c->tables.size.snapshots; i++) {
        const snapshot s = read_snapshot(&c->tables, sequence, i, length, &highest, &fault);
        TRY(add_store(c, (store){s.row, sequence, s.tokens, i}, fault));
    }
    const int64_t row = final_row(&c->tables, sequence, &fault);
    return add_store(c, (store){row, sequence, length, -1}, fault);
}

static int by_row(const void *a, const void *b) {
    const int64_t left = ((const store *)a)->row;
    const int64_t right = ((const store *)b)->row;
    return (left > right) - (left < right);
}

/* A sequence may name one row both for its final state and for a snapshot of that same state. */
static lr_status check_conflicts(const pool_check *c) {
    qsort(c->stores, c->count, sizeof(store), by_row);
    for (size_t i = 1; i < c->count; i++) {
        const store *a = &c->stores[i - 1];
        const store *b = &c->stores[i];
        const bool in_order =
            a->sequence != b->sequence ? a->sequence < b->sequence : a->entry < b->entry;
        if (a->row == b->row && (a->sequence != b->sequence || a->tokens != b->tokens))
            return FAIL(LR_ERROR_INVALID, "%s and %s are both %" PRId64,
                        name_of_store(c, in_order ? a : b).text,
                        name_of_store(c, in_order ? b : a).text, a->row);
    }
    const bool in_place = views_equal(job_tensor(c->job, c->pool), job_tensor(c->job, c->pool - 1));
    for (int64_t i = 0; in_place && i < c->tables.size.sequences; i++) {
        const store key = {.row = table_entry(c->tables.slots_in, i, 0, i)};
        const store *writer = bsearch(&key, c->stores, c->count, sizeof(store), by_row);
        if (writer && writer->sequence != i)
            return FAIL(LR_ERROR_INVALID,
                        "%s[%" PRId64 "] is %" PRId64 ", which %s overwrites in place",
                        name_of_tensor(c->job, c->fields.slots_in), i, key.row,
                        name_of_store(c, writer).text);
    }
    return LR_OK;
}

static lr_status check_on_host(const job *j, store *stores) {
    TRY(check_offsets(j));
    for (int i = 0; i < j->op->field_count; i++) {
        if (j->op->fields[i].purpose != LR_PURPOSE_STATE_OUT)
            continue;
        pool_check c = {j, i, pool_sequences(j, i), describe_indices(j, i), stores, 0};
        TRY(check_starts(&c));
        for (int64_t sequence = 0; sequence < j->size.of[SEQUENCES]; sequence++)
            TRY(list_stores(&c, sequence));
        TRY(check_conflicts(&c));
    }
    return LR_OK;
}

/* Replaces each index tensor on a device by a copy in `values`. */
static lr_status read_back(lr_context *context, const lr_call *call, job *j, int64_t *values) {
    link_sequences(j);
    EACH_TENSOR (f, j->op) {
        lr_tensor *view = tensor_in(&j->args, f);
        if (f->type != LR_TYPE_INDEX || !view->dtype || view->memory == LR_MEMORY_HOST)
            continue;
        lr_tensor host;
        TRY(lr_tensor_wrap(values, LR_MEMORY_HOST, LR_I64, view->rank, view->shape, &host));
        TRY(lr_tensor_copy(context, &host, view, call));
        values += lr_tensor_elements(view);
        *view = host;
    }
    return LR_OK;
}

static bool is_checked(const lr_context *context, const job *j, const lr_call *call) {
    const backend *b = context->backend;
    return b->memory == LR_MEMORY_HOST ||
           ((context->check_indices || call->flags & LR_CHECK_INDICES) &&
            !(b->capturing && b->capturing(j->device, j->queue)));
}

lr_status check_indices(lr_context *context, const job *j, const lr_call *call) {
    int64_t indices = 0;
    for (int i = 0; i < j->op->field_count; i++)
        if (j->op->fields[i].type == LR_TYPE_INDEX)
            indices += lr_tensor_elements(job_tensor(j, i));
    if (!indices || !is_checked(context, j, call))
        return LR_OK;
    const int64_t sequences = j->size.of[SEQUENCES];
    int64_t *values = calloc((size_t)indices, sizeof *values);
    store *stores =
        calloc((size_t)capped_product(sequences, j->size.of[SNAPSHOTS] + 1) + 1, sizeof *stores);
    job host = *j;
    lr_status status =
        values && stores
            ? read_back(context, call, &host, values)
            : FAIL(LR_ERROR_MEMORY, "no memory to check %" PRId64 " sequences", sequences);
    if (status == LR_OK)
        status = check_on_host(&host, stores);
    free(values);
    free(stores);
    return status;
}
