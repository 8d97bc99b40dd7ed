/* The forward pass of a keyed call, and what the backward pass shares with it. */
#include "backend_opencl/linear_attention/keyed.h"

#include "backend_opencl/linear_attention/tiles.h"

EMBEDDED linear_attention_keyed_intra_cl[], linear_attention_keyed_pass_cl[],
    linear_attention_keyed_decode_cl[];

/* ---- Planning ---- */

static int64_t record_pitch(const recurrence *r, const geometry *g) {
    return g->intra_floats * (g->on_tiles && has_keyed_operand(r, READER_A) ? 2 : 1);
}

static int64_t count_chunks(const geometry *g) {
    return g->chunk_ids * (g->chunk / KEYED_CHUNK);
}

lr_status plan_keyed_chunks(const job *j, const recurrence *r, bool on_tiles, plan *p,
                            geometry *g) {
    enum { MOST_LOCAL_BYTES = 48 << 10 }; /* in FMAs. The trial has run the other kernels. */
    const int64_t *size = j->size.of;
    *g = (geometry){
        .on_tiles = on_tiles,
        .keys = double_up(r->key_dim, KEYED_SLAB),
        .chunk = j->backward ? CHECKPOINT_CHUNKS * KEYED_CHUNK : KEYED_CHUNK,
        .shortest = j->backward ? 1 : shortest_in_chunks(r),
        .invariant = !j->backward && r->algorithm == LR_ALGORITHM_INVARIANT,
        .state_floats = size[HEADS] * r->key_dim * r->value_dim,
        .columns = on_tiles ? tile_columns(device_of(j), r) : LANES,
    };
    g->items = on_tiles ? tile_items(device_of(j), g->columns) *
                              KEYED_KEY_GROUPS(device_of(j)->tiles.body, g->keys)
                        : g->keys;
    g->slices = ceil_div(r->value_dim, g->columns);
    g->intra_floats =
        g->keys + RECORD_FLOATS +
        (count_keyed_operands(r) * g->keys / 16 + (j->backward ? 8 : 4)) * tile_floats(g);
    if (job_sequence_bound(j, g->shortest))
        g->chunk_ids = size[BATCH] * size[TIME] / g->chunk + size[SEQUENCES];
    TRY(opencl_fits(device_of(j), max64(g->keys, PLAIN_ITEMS), MOST_LOCAL_BYTES));
    p->grows_with_sequences = true;
    p->name = !g->chunk_ids ? "recurrent"
              : on_tiles    ? "chunked, by key, on matrix units"
                            : "chunked, by key";
    plan_dense_rows(j, j->act, p);
    plan_sequences(j, g->state_floats, p);
    p->region[INTRA_RESULTS] =
        plan_reserve(p, count_chunks(g), r->heads * record_pitch(r, g) * (int64_t)sizeof(float));
    g->carried =
        plan_reserve(p, g->invariant && g->chunk_ids ? size[SEQUENCES] : 0, carried_state_bytes(r));
    STORE_CHOICE(p, *g);
    return LR_OK;
}

static lr_status plan_forward(const job *j, bool on_tiles, plan *p) {
    const recurrence r = describe_recurrence(j);
    geometry g;
    return plan_keyed_chunks(j, &r, on_tiles, p, &g);
}

lr_status opencl_keyed_plan_forward(const job *j, plan *p) {
    static const trial t = {{linear_attention_keyed_intra_cl, linear_attention_keyed_pass_cl},
                            shrink_attention,
                            attention_trial_gives,
                            plan_forward,
                            opencl_keyed_forward};
    return plan_forward(j, attention_takes_tiles(j, &t), p);
}

/* ---- Running ---- */

static int32_t vec4_decay(const recurrence_tensors *t) {
    if (!has_vec4s(&t->q, LR_BF16) || !has_vec4s(&t->k, LR_BF16) || !has_vec4s(&t->a, LR_BF16) ||
        !has_vec4s(&t->b, LR_BF16))
        return 0;
    return has_vec4s(&t->log_decay, LR_BF16)  ? LR_BF16
           : has_vec4s(&t->log_decay, LR_F32) ? LR_F32
                                              : 0;
}

keyed_call describe_keyed(const job *j, const recurrence *r, const plan *p, const geometry *g) {
    const attention_call usual = describe_attention(j, r, p, g);
    return (keyed_call){
        .pass = usual.pass,
        .a = make_layout(&r->args.a),
        .b = make_layout(&r->args.b),
        .log_decay = usual.log_decay,
        .beta = usual.beta,
        .A = usual.A,
        .dt_bias = usual.dt_bias,
        .bonus = make_layout(&r->args.bonus),
        .options = usual.options,
        .scale = r->scale,
        .l2norm = r->l2norm,
        .recalls = has_keyed_operand(r, READER_A),
        .writes_v = has_keyed_operand(r, WRITER_K),
        .keys = (int32_t)g->keys,
        .trains = j->backward,
        .draft_count = usual.draft_count,
        .vec4_decay = vec4_decay(&r->args),
        .record_floats = g->intra_floats,
        .record_pitch = record_pitch(r, g),
        .strips = -1,
        .drafts = usual.stores.drafts,
    };
}

recipe keyed_recipe(const job *j, const geometry *g, const char *const *sources) {
    return g->on_tiles ? tile_recipe(device_of(j), sources) : (recipe){.sources = sources};
}

lr_status run_keyed_intra(const job *j, const recurrence_tensors *t, const geometry *g,
                          const keyed_call *call) {
    enum { UPDATES_A_KEY = 4096 };
    recipe r = {.sources = linear_attention_keyed_intra_cl};
    append_text(r.options, sizeof r.options, "-DTILE_TYPE=%d", g->on_tiles ? LR_BF16 : LR_F32);
    void *const buffers[] = {KEY_BUFFERS(t), j->workspace.data};
    const arguments a = {call, sizeof *call, buffers, COUNT_OF(buffers),
                         LAUNCH_UPDATES / UPDATES_A_KEY / g->keys};
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &r, "keyed_intra", &function));
    return opencl_launch(j->queue, function, &a, count_chunks(g) * call->pass.heads,
                         KEYED_INTRA_ITEMS);
}

#define STATE_BUFFERS(j, t)                                                                        \
    (t)->v.data, (t)->out.data, (t)->state_in.data, (t)->state_out.data, SLOT_BUFFERS(j),          \
        (j)->workspace.data

static void take_operands(keyed_call *call, const recurrence_tensors *t) {
    call->pass.v = make_layout(&t->v);
    call->pass.out = make_layout(&t->out);
    call->pass.state_in = make_layout(&t->state_in);
    call->pass.state_out = make_layout(&t->state_out);
}

lr_status run_keyed_pass(const job *j, const recurrence_tensors *t, const geometry *g,
                         keyed_call call) {
    recipe r = keyed_recipe(j, g, linear_attention_keyed_pass_cl);
    append_text(r.options, sizeof r.options, " -DKEYS=%d -DCOLUMNS=%d", (int)g->keys,
                (int)g->columns);
    if (g->on_tiles)
        append_text(r.options, sizeof r.options, " -DRECALLS=%d -DREADS_V=%d -DWRITES_V=%d",
                    call.recalls, call.writes_v || !call.backwards,
                    call.writes_v || call.backwards);
    void *const buffers[] = {STATE_BUFFERS(j, t)};
    const arguments a = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &r, "keyed_pass", &function));
    take_operands(&call, t);
    return launch_windows(j, &call.pass.sequences, function, &a, call.pass.heads * g->slices,
                          g->items, call.backwards);
}

static lr_status launch_decode(const job *j, const recurrence_tensors *t, const geometry *g,
                               keyed_call call) {
    const lr_tensor *drafts = j->sequences.snapshot_slots;
    recipe r = {.sources = linear_attention_keyed_decode_cl};
    append_text(r.options, sizeof r.options, "-DACT=0 -DKEYS=%d -DCOLUMNS=%d -DDRAFTS=%d",
                (int)g->keys, LANES, drafts->dtype != 0);
    void *const buffers[] = {KEY_BUFFERS(t), STATE_BUFFERS(j, t), drafts->data,
                             job_snapshot_pool(j, &t->state_out).data};
    const arguments a = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &r, "keyed_decode", &function));
    take_operands(&call, t);
    return launch_windows(j, &call.pass.sequences, function, &a,
                          call.pass.heads * ceil_div(call.pass.value_dim, LANES), g->keys, false);
}

/* With the algorithm `invariant`, the chunks leave their states in the workspace, and the decode
 * kernel takes them from there. */
lr_status opencl_keyed_forward(const job *j, const plan *p) {
    const recurrence r = describe_recurrence(j);
    geometry g;
    LOAD_CHOICE(p, g);
    keyed_call chunks = describe_keyed(j, &r, p, &g);
    keyed_call remainders = chunks;
    recurrence_tensors before = r.args;
    recurrence_tensors after = r.args;
    TRY(run_schedule(j, &chunks.pass.sequences));
    if (j->sequences.offsets->dtype || !g.chunk_ids)
        TRY(launch_decode(j, &r.args, &g, chunks));
    if (!g.chunk_ids)
        return LR_OK;
    if (g.invariant) {
        before.state_out = after.state_in = carried_states(j, &r, g.carried);
        divide_at_remainders(&chunks.pass, &remainders.pass);
    }
    TRY(run_keyed_intra(j, &before, &g, &chunks));
    TRY(run_keyed_pass(j, &before, &g, chunks));
    return g.invariant ? launch_decode(j, &after, &g, remainders) : LR_OK;
}
