/* The gated delta rule on OpenCL: chooses the forms, sizes the workspace and launches. */
#include "backend_opencl/runtime.h"

enum { RECORDS = SEQUENCE_REGIONS };

enum {
    BREAK_EVEN = 8, /* recurrent steps that cost as much as preparing and walking one chunk */
    MIN_KEYS = 32,
    TILE_FLOATS = 2048, /* of a chunk's k: with q and their partial sums, 32 KiB of local memory */
};

typedef struct {
    int64_t keys; /* key_dim, padded; also the items of a work-group */
    int64_t chunk;
    int64_t shortest;
    int64_t chunk_ids; /* 0: no sequence can be chunked */
    int64_t state_floats;
} geometry;

static geometry measure(const job *j) {
    const int64_t *size = j->size.of;
    geometry g = {
        .keys = double_up(size[KEY_DIM], MIN_KEYS),
        .shortest = shortest_chunked(j->args.gated_delta.algorithm, BREAK_EVEN),
        .state_floats = size[HEADS] * size[KEY_DIM] * size[VALUE_DIM],
    };
    g.chunk = least(TILE_FLOATS / g.keys, LANES);
    if (job_sequence_bound(j, g.shortest))
        g.chunk_ids = size[BATCH] * size[TIME] / g.chunk + size[SEQUENCES];
    return g;
}

/* The most that either form declares. */
static int64_t local_bytes(const geometry *g) {
    const int64_t recurrent = (LANES + 5) * g->keys + 3 * g->keys / LANES;
    const int64_t walk =
        4 * g->chunk * g->keys + DELTA_RECORD_FLOATS(g->chunk) + (2 * LANES + 4) * LANES;
    return greatest(recurrent, walk) * (int64_t)sizeof(float);
}

lr_status opencl_gated_delta_plan(const job *j, plan *p) {
    const geometry g = measure(j);
    const int64_t record_bytes = DELTA_RECORD_FLOATS(g.chunk) * (int64_t)sizeof(float);
    TRY(opencl_fits((const opencl_device *)j->device, greatest(g.keys, PLAIN_ITEMS),
                    local_bytes(&g)));
    p->name = g.chunk_ids ? "chunked" : "recurrent";
    plan_dense_rows(j, p);
    plan_sequences(j, g.state_floats, p);
    p->region[RECORDS] = plan_reserve(p, g.chunk_ids, j->size.of[HEADS] * record_bytes);
    return LR_OK;
}

static delta_call describe_call(const job *j, const plan *p, const geometry *g) {
    const lr_gated_delta_args *a = &j->args.gated_delta;
    return (delta_call){
        .q = make_layout(&a->q),
        .k = make_layout(&a->k),
        .v = make_layout(&a->v),
        .log_decay = make_layout(&a->log_decay),
        .beta = make_layout(&a->beta),
        .out = make_layout(&a->out),
        .state_in = make_layout(&a->state_in),
        .state_out = make_layout(&a->state_out),
        .sequences = make_sequences(j, g->state_floats, p),
        .records = region_floats(j, p, RECORDS),
        .shortest = g->shortest,
        .heads = (int32_t)j->size.of[HEADS],
        .group = (int32_t)(j->size.of[HEADS] / j->size.of[KEY_HEADS]),
        .key_dim = (int32_t)j->size.of[KEY_DIM],
        .value_dim = (int32_t)j->size.of[VALUE_DIM],
        .scale = a->scale,
        .l2norm = a->qk_l2norm,
    };
}

static lr_status find_kernel(const job *j, const geometry *g, const char *source, const char *name,
                             cl_kernel *function) {
    recipe r = {.sources = {opencl_sequences_cl, opencl_gated_delta_cl, source}};
    append_text(r.options, sizeof r.options, "-DACT=%d -DKEYS=%d -DCHUNK=%d", j->act, (int)g->keys,
                (int)g->chunk);
    return opencl_kernel((opencl_device *)j->device, &r, name, function);
}

static lr_status prepare_chunks(const job *j, const geometry *g, delta_call *call,
                                cl_kernel prepare, const arguments *a) {
    const int64_t at_once = call->sequences.window_tokens / g->chunk;
    for (call->first_chunk = 0; call->first_chunk < g->chunk_ids; call->first_chunk += at_once) {
        const int64_t chunks = least(at_once, g->chunk_ids - call->first_chunk);
        TRY(opencl_launch(j->queue, prepare, a, chunks * j->size.of[KEY_HEADS], PLAIN_ITEMS));
    }
    return LR_OK;
}

lr_status opencl_gated_delta_forward(const job *j, const plan *p) {
    const lr_gated_delta_args *t = &j->args.gated_delta;
    const geometry g = measure(j);
    cl_kernel recurrent = NULL;
    cl_kernel prepare = NULL;
    cl_kernel walk = NULL;
    if (t->seq_offsets.dtype || !g.chunk_ids)
        TRY(find_kernel(j, &g, opencl_gated_delta_recurrent_cl, "delta_recurrent", &recurrent));
    if (g.chunk_ids) {
        TRY(find_kernel(j, &g, opencl_gated_delta_chunked_cl, "delta_prepare", &prepare));
        TRY(find_kernel(j, &g, opencl_gated_delta_chunked_cl, "delta_walk", &walk));
    }

    delta_call call = describe_call(j, p, &g);
    void *const buffers[] = {t->q.data,         t->k.data,         t->v.data,
                             t->log_decay.data, t->beta.data,      t->out.data,
                             t->state_in.data,  t->state_out.data, t->slots_in.data,
                             t->slots_out.data, j->workspace.data};
    const arguments a = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    const int64_t groups_each = call.heads * divide_up(call.value_dim, LANES);
    TRY(run_schedule(j, &call.sequences));
    if (recurrent)
        TRY(walk_windows(j, &call.sequences, recurrent, &a, groups_each, g.keys));
    if (!walk)
        return LR_OK;
    TRY(prepare_chunks(j, &g, &call, prepare, &a));
    return walk_windows(j, &call.sequences, walk, &a, groups_each, g.keys);
}
