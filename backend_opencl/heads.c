/* The host's side of kernels/heads.cl, chunks.cl, legs.cl, roster.cl and seams.cl: chooses the
 * forms, sizes the workspace and launches. */
#include "backend_opencl/runtime.h"

enum {
    BREAK_EVEN = 8, /* recurrent steps that cost as much as preparing and walking one chunk */
    MIN_KEYS = 32,
    TILE_FLOATS = 2048, /* of a chunk's k: with q and two partial sums, 32 KiB of local memory */
    WALK_BUFFERS = 10,
    MAX_BUFFERS = 16,
    SHORTEST_PART = 128, /* tokens */
    JOIN_LOCAL_BYTES = 32 * 1024,
};

typedef struct {
    int64_t keys; /* padded; also the items of a work-group */
    int64_t chunk;
    int64_t shortest;
    int64_t chunk_ids; /* 0: no sequence can be chunked */
    int64_t state_floats;
    int64_t record_floats;
    int64_t strips;      /* of a work-group */
    int64_t slices;      /* of the values' columns, for a chunked walk */
    int64_t transfer_at; /* as in a walk_layout */
    int64_t transfer;
    int64_t side_by_side; /* walks of all heads that fill the device; 0 if too few to split any */
    int64_t few;          /* as in a walk_layout */
} geometry;

/* Splitting takes two passes, and longer with M's columns, so it must multiply the groups by more.
 */
static int64_t most_unsplit(const geometry *g) {
    return 4 * (g->transfer_at + g->transfer) / g->transfer_at;
}

static bool splits(const job *j, const geometry *g) {
    return g->side_by_side && g->side_by_side / max64(j->size.of[SEQUENCES], 1) > most_unsplit(g);
}

static void choose_strips(const head_op *op, int64_t strips, geometry *g) {
    g->strips = strips;
    g->slices = ceil_div(op->v->shape[3], strips * LANES);
}

/* Walks that leave most of the device idle are split in time if that pays, and otherwise take fewer
 * columns each. Intel's compute unit is one vector engine, and other vendors' a multiprocessor. */
static void fill_device(const job *j, const head_op *op, geometry *g) {
    const opencl_device *d = (const opencl_device *)j->device;
    const int64_t items = d->compute_units * (d->sub_groups ? 128 : 512);
    choose_strips(op, op->strips, g);
    const int64_t walks = items / max64(j->size.of[HEADS] * g->slices * g->keys, 1);
    g->transfer_at = g->slices * op->strips * LANES;
    g->transfer = op->transfer == BY_MATRIX ? op->k->shape[3] : 0;
    if (op->transfer != UNSPLIT && d->local_bytes >= JOIN_LOCAL_BYTES && walks > most_unsplit(g)) {
        g->side_by_side = walks;
        g->state_floats += j->size.of[HEADS] * g->transfer * g->transfer; /* shortens windows */
    }
    if (!splits(j, g) && walks > 2 * j->size.of[SEQUENCES])
        choose_strips(op, 1, g);
    /* The roster's small launch half fills the device. With more sequences, none is split. */
    if (op->transfer != UNSPLIT && j->sequences.offsets->dtype && walks / 2 < j->size.of[SEQUENCES])
        g->few = walks / 2;
}

static geometry measure(const job *j, const head_op *op) {
    const int64_t *size = j->size.of;
    geometry g = {
        .keys = double_up(op->k->shape[3], MIN_KEYS),
        .shortest = shortest_chunked(op->algorithm, BREAK_EVEN),
        .state_floats = size[HEADS] * op->k->shape[3] * op->v->shape[3],
    };
    fill_device(j, op, &g);
    g.chunk = min64(TILE_FLOATS / g.keys, LANES);
    g.record_floats = (op->record_matrices * g.chunk + op->record_vectors) * LANES;
    if (job_sequence_bound(j, g.shortest))
        g.chunk_ids = size[BATCH] * size[TIME] / g.chunk + size[SEQUENCES];
    return g;
}

/* The most that any form of any op declares. */
static int64_t local_bytes(const geometry *g) {
    const int64_t recurrent = (LANES + 5) * g->keys + 3 * g->keys / LANES;
    const int64_t walk =
        4 * g->chunk * g->keys + g->record_floats + (int64_t)6 * (LANES + 4) * LANES;
    return max64(recurrent, walk) * (int64_t)sizeof(float);
}

lr_status plan_heads(const job *j, const head_op *op, plan *p) {
    const geometry g = measure(j, op);
    TRY(opencl_fits((const opencl_device *)j->device, max64(g.keys, PLAIN_ITEMS), local_bytes(&g)));
    p->name = g.chunk_ids ? "chunked" : "recurrent";
    plan_dense_rows(j, j->act, p);
    plan_sequences(j, g.state_floats, p);
    p->region[RECORDS] =
        plan_reserve(p, g.chunk_ids, j->size.of[HEADS] * g.record_floats * (int64_t)sizeof(float));
    const int64_t seams =
        min64(g.side_by_side, j->size.of[BATCH] * j->size.of[TIME] / SHORTEST_PART);
    const int64_t seam_columns = j->size.of[HEADS] * (g.transfer_at + max64(g.transfer, 1));
    p->region[HEAD_SEAMS] =
        plan_reserve(p, seams, seam_columns * op->k->shape[3] * (int64_t)sizeof(float));
    p->region[ROSTER] = plan_reserve(p, j->sequences.offsets->shape[0], 2 * sizeof(int64_t));
    return LR_OK;
}

static layout state_layout(const head_op *op, const lr_tensor *pool) {
    layout l = make_layout(pool);
    l.strides[2] = pool->strides[op->keys_last ? 3 : 2];
    l.strides[3] = pool->strides[op->keys_last ? 2 : 3];
    return l;
}

static walk_layout describe_walk(const job *j, const head_op *op, const plan *p,
                                 const geometry *g) {
    return (walk_layout){
        .q = make_layout(op->q),
        .k = make_layout(op->k),
        .v = make_layout(op->v),
        .out = make_layout(op->out),
        .state_in = state_layout(op, op->state_in),
        .state_out = state_layout(op, op->state_out),
        .sequences = make_sequences(j, g->state_floats, p),
        .records = region_floats(j, p, RECORDS),
        .shortest = g->shortest,
        .heads = (int32_t)j->size.of[HEADS],
        .group = (int32_t)(j->size.of[HEADS] / op->k->shape[2]),
        .key_dim = (int32_t)op->k->shape[3],
        .value_dim = (int32_t)op->v->shape[3],
        .roster = region_floats(j, p, ROSTER) / 2,
        .few = g->few,
        .seams = region_floats(j, p, HEAD_SEAMS),
        .chunk = (int32_t)g->chunk,
        .transfer_at = (int32_t)g->transfer_at,
        .transfer = (int32_t)g->transfer,
        .in_place = op->state_in->dtype && views_equal(op->state_in, op->state_out),
    };
}

static lr_status find_kernel(const job *j, const head_op *op, const geometry *g, const char *name,
                             cl_kernel *function) {
    const bool chunked = name != op->recurrent;
    recipe r = {.sources = {opencl_sequences_cl, opencl_heads_cl, op->source ? op->source : "",
                            chunked ? opencl_chunks_cl : op->recurrent_source,
                            chunked && op->transfer != UNSPLIT ? opencl_legs_cl : "",
                            chunked ? op->chunked_source : NULL}};
    append_text(r.options, sizeof r.options,
                "-DACT=%d -DKEYS=%d -DSTRIPS=%d -DCHUNK=%d -DRECORD=%d", j->act, (int)g->keys,
                chunked ? (int)g->strips : 1, (int)g->chunk, (int)g->record_floats);
    return opencl_kernel((opencl_device *)j->device, &r, name, function);
}

static lr_status prepare_chunks(const job *j, const geometry *g, walk_layout *call,
                                cl_kernel prepare, const arguments *a) {
    const int64_t at_once = call->sequences.window_tokens / g->chunk;
    for (call->first_chunk = 0; call->first_chunk < g->chunk_ids; call->first_chunk += at_once) {
        const int64_t chunks = min64(at_once, g->chunk_ids - call->first_chunk);
        TRY(opencl_launch(j->queue, prepare, a, chunks * (call->heads / call->group), PLAIN_ITEMS));
    }
    return LR_OK;
}

static lr_status fill_roster(const job *j, const arguments *a) {
    const recipe r = {.sources = {opencl_sequences_cl, opencl_roster_cl}};
    cl_kernel function;
    TRY(opencl_kernel((opencl_device *)j->device, &r, "fill_roster", &function));
    return opencl_launch(j->queue, function, a, 1, PLAIN_ITEMS);
}

/* Two passes over halves would take as long as one over the whole. */
static void cut_stints(const job *j, const geometry *g, walk_layout *call) {
    const sequences_layout *s = &call->sequences;
    const int64_t chunks = ceil_div(min64(s->time, s->window_tokens), g->chunk);
    const int64_t length =
        max64(ceil_div(chunks, splits(j, g) ? g->side_by_side / j->size.of[BATCH] : 1),
              SHORTEST_PART / g->chunk);
    call->part_chunks = (int32_t)(2 * length < chunks ? length : chunks);
    call->parts = (int32_t)ceil_div(chunks, call->part_chunks);
}

static lr_status walk_in_parts(const job *j, const geometry *g, walk_layout *call, cl_kernel walk,
                               const arguments *a) {
    const recipe joining = {.sources = {opencl_sequences_cl, opencl_seams_cl}};
    cl_kernel join = NULL;
    const arguments of_helper = {call, sizeof *call, &j->workspace.data, 1, 0};
    cut_stints(j, g, call);
    if (call->parts > 1)
        TRY(opencl_kernel((opencl_device *)j->device, &joining,
                          g->transfer ? "join_by_matrix" : "join_by_number", &join));
    if (g->few)
        TRY(fill_roster(j, &of_helper));
    for (int64_t window = 0; window < count_windows(j, &call->sequences); window++) {
        const int64_t heads = enter_window(j, &call->sequences, window) * call->heads;
        call->second_pass = false;
        call->slices = (int32_t)(g->slices + (join ? ceil_div(g->transfer, LANES) : 0));
        TRY(opencl_launch(j->queue, walk, a, g->few * call->heads * call->slices, g->keys));
        call->sequences.first += g->few;
        TRY(opencl_launch(j->queue, walk, a, heads * call->slices * call->parts, g->keys));
        if (join) {
            call->slices =
                (int32_t)(g->transfer
                              ? g->slices
                              : ceil_div((int64_t)call->key_dim * call->value_dim, PLAIN_ITEMS));
            TRY(opencl_launch(j->queue, join, &of_helper, heads * call->slices, PLAIN_ITEMS));
            call->second_pass = true;
            call->slices = (int32_t)g->slices;
            TRY(opencl_launch(j->queue, walk, a, heads * call->slices * call->parts, g->keys));
        }
        TRY(leave_window(j, &call->sequences));
    }
    return LR_OK;
}

lr_status run_heads(const job *j, const head_op *op, const plan *p, walk_layout *call,
                    arguments own) {
    const geometry g = measure(j, op);
    cl_kernel recurrent = NULL;
    cl_kernel prepare = NULL;
    cl_kernel walk = NULL;
    if (op->recurrent && (j->sequences.offsets->dtype || !g.chunk_ids))
        TRY(find_kernel(j, op, &g, op->recurrent, &recurrent));
    if (g.chunk_ids) {
        TRY(find_kernel(j, op, &g, op->prepare, &prepare));
        TRY(find_kernel(j, op, &g, op->walk, &walk));
    }

    *call = describe_walk(j, op, p, &g);
    void *buffers[MAX_BUFFERS] = {op->q->data,     op->k->data,        op->v->data,
                                  op->out->data,   op->state_in->data, op->state_out->data,
                                  SLOT_BUFFERS(j), j->workspace.data};
    for (int i = 0; i < own.buffer_count; i++)
        buffers[WALK_BUFFERS + i] = own.buffers[i];
    const arguments a = {call, own.call_bytes, buffers, WALK_BUFFERS + own.buffer_count, 0};
    const int64_t strips = ceil_div(call->value_dim, LANES);
    if (op->recurrent) /* the backward pass has done this, once for its two walks */
        TRY(run_schedule(j, &call->sequences));
    if (recurrent)
        TRY(walk_windows(j, &call->sequences, recurrent, &a, call->heads * strips, g.keys, false));
    if (!walk)
        return LR_OK;
    TRY(prepare_chunks(j, &g, call, prepare, &a));
    if (op->transfer != UNSPLIT)
        return walk_in_parts(j, &g, call, walk, &a);
    return walk_windows(j, &call->sequences, walk, &a, call->heads * g.slices, g.keys,
                        op->backwards);
}
