/* The host's side of kernels/heads.cl and chunks.cl: chooses the forms, sizes the workspace and
 * launches. */
#include "backend_opencl/runtime.h"

enum {
    BREAK_EVEN = 8, /* recurrent steps that cost as much as preparing and walking one chunk */
    MIN_KEYS = 32,
    TILE_FLOATS = 2048, /* of a chunk's k: with q and two partial sums, 32 KiB of local memory */
    WALK_BUFFERS = 9,
    MAX_BUFFERS = 16,
};

typedef struct {
    int64_t keys; /* padded; also the items of a work-group */
    int64_t chunk;
    int64_t shortest;
    int64_t chunk_ids; /* 0: no sequence can be chunked */
    int64_t state_floats;
    int64_t record_floats;
} geometry;

static geometry measure(const job *j, const head_op *op) {
    const int64_t *size = j->size.of;
    geometry g = {
        .keys = double_up(op->k->shape[3], MIN_KEYS),
        .shortest = shortest_chunked(op->algorithm, BREAK_EVEN),
        .state_floats = size[HEADS] * op->k->shape[3] * op->v->shape[3],
    };
    g.chunk = least(TILE_FLOATS / g.keys, LANES);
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
    return greatest(recurrent, walk) * (int64_t)sizeof(float);
}

lr_status plan_heads(const job *j, const head_op *op, plan *p) {
    const geometry g = measure(j, op);
    TRY(opencl_fits((const opencl_device *)j->device, greatest(g.keys, PLAIN_ITEMS),
                    local_bytes(&g)));
    p->name = g.chunk_ids ? "chunked" : "recurrent";
    plan_dense_rows(j, j->act, p);
    plan_sequences(j, g.state_floats, p);
    p->region[RECORDS] =
        plan_reserve(p, g.chunk_ids, j->size.of[HEADS] * g.record_floats * (int64_t)sizeof(float));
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
    };
}

static lr_status find_kernel(const job *j, const head_op *op, const geometry *g, const char *name,
                             cl_kernel *function) {
    const bool chunked = name != op->recurrent;
    recipe r = {.sources = {opencl_sequences_cl, opencl_heads_cl, op->source ? op->source : "",
                            chunked ? opencl_chunks_cl : op->recurrent_source,
                            chunked ? op->chunked_source : NULL}};
    append_text(r.options, sizeof r.options,
                "-DACT=%d -DKEYS=%d -DSTRIPS=%d -DCHUNK=%d -DRECORD=%d", j->act, (int)g->keys,
                chunked ? op->strips : 1, (int)g->chunk, (int)g->record_floats);
    return opencl_kernel((opencl_device *)j->device, &r, name, function);
}

static lr_status prepare_chunks(const job *j, const geometry *g, walk_layout *call,
                                cl_kernel prepare, const arguments *a) {
    const int64_t at_once = call->sequences.window_tokens / g->chunk;
    for (call->first_chunk = 0; call->first_chunk < g->chunk_ids; call->first_chunk += at_once) {
        const int64_t chunks = least(at_once, g->chunk_ids - call->first_chunk);
        TRY(opencl_launch(j->queue, prepare, a, chunks * (call->heads / call->group), PLAIN_ITEMS));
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
    void *buffers[MAX_BUFFERS] = {op->q->data,
                                  op->k->data,
                                  op->v->data,
                                  op->out->data,
                                  op->state_in->data,
                                  op->state_out->data,
                                  j->sequences.slots_in->data,
                                  j->sequences.slots_out->data,
                                  j->workspace.data};
    for (int i = 0; i < own.buffer_count; i++)
        buffers[WALK_BUFFERS + i] = own.buffers[i];
    const arguments a = {call, own.call_bytes, buffers, WALK_BUFFERS + own.buffer_count, 0};
    const int64_t strips = divide_up(call->value_dim, LANES);
    if (op->recurrent) /* the backward pass has done this, once for its two walks */
        TRY(run_schedule(j, &call->sequences));
    if (recurrent)
        TRY(walk_windows(j, &call->sequences, recurrent, &a, call->heads * strips, g.keys, false));
    if (!walk)
        return LR_OK;
    TRY(prepare_chunks(j, &g, call, prepare, &a));
    return walk_windows(j, &call->sequences, walk, &a, call->heads * divide_up(strips, op->strips),
                        g.keys, op->backwards);
}
