#include "backend_opencl/linear_attention/state_pass.h"

EMBEDDED linear_attention_decode_cl[], linear_attention_split_carry_cl[],
    linear_attention_work_list_cl[];

enum {
    BREAK_EVEN = 8, /* decode steps that cost as much as one chunk */
    MIN_KEYS = 32,
    /* Of a chunk's k. With q and two partial sums, that makes 32 KiB of local memory. */
    TILE_FLOATS = 2048,

    SHORTEST_SEGMENT = 128, /* tokens */
    CARRY_LOCAL_BYTES = 32 * 1024,
};

/* Splitting takes two passes, and the first is longer by M's columns, so it must multiply the
 * work-groups by more than this. */
static int64_t most_unsplit(const geometry *g) {
    return 4 * (g->transfer_at + g->transfer) / g->transfer_at;
}

static bool splits(const job *j, const geometry *g) {
    return g->side_by_side && g->side_by_side / max64(j->size.of[SEQUENCES], 1) > most_unsplit(g);
}

static void choose_strips(const recurrence *r, int64_t strips, geometry *g) {
    g->strips = strips;
    g->slices = ceil_div(r->value_dim, strips * LANES);
}

/* A state pass that leaves most of the device idle is split in time if that pays. Otherwise each of
 * its work-groups takes fewer columns. Intel's compute unit is one vector engine, and other
 * vendors' is a multiprocessor. */
static void fill_device(const job *j, const recurrence *r, int strips, geometry *g) {
    const opencl_device *d = device_of(j);
    const int64_t items = d->compute_units * (d->sub_groups ? 128 : 512);
    choose_strips(r, strips, g);
    const int64_t passes = items / max64(j->size.of[HEADS] * g->slices * g->keys, 1);
    g->transfer_at = g->slices * strips * LANES;
    g->transfer = g->program->transfer == BY_MATRIX ? r->key_dim : 0;
    if (g->program->transfer != UNSPLIT && d->local_bytes >= CARRY_LOCAL_BYTES &&
        passes > most_unsplit(g)) {
        g->side_by_side = passes;
        /* So windows are shorter. */
        g->state_floats += j->size.of[HEADS] * g->transfer * g->transfer;
    }
    if (!splits(j, g) && passes > 2 * j->size.of[SEQUENCES])
        choose_strips(r, 1, g);
    /* The work list's small launch half fills the device. With more sequences than that, none is
     * split. */
    if (g->program->transfer != UNSPLIT && j->sequences.offsets->dtype &&
        passes / 2 < j->size.of[SEQUENCES])
        g->few = passes / 2;
}

static geometry measure(const job *j, const recurrence *r, const chunked_program *program,
                        int strips) {
    const int64_t *size = j->size.of;
    geometry g = {
        .program = program,
        .keys = double_up(r->key_dim, MIN_KEYS),
        .shortest = shortest_chunked(r->algorithm, BREAK_EVEN),
        .state_floats = size[HEADS] * r->key_dim * r->value_dim,
    };
    fill_device(j, r, strips, &g);
    g.chunk = min64(TILE_FLOATS / g.keys, LANES);
    g.intra_floats = (program->intra_matrices * g.chunk + program->intra_vectors) * LANES;
    if (job_sequence_bound(j, g.shortest))
        g.chunk_ids = size[BATCH] * size[TIME] / g.chunk + size[SEQUENCES];
    return g;
}

/* Returns the most local memory that any of the kernels declares. */
static int64_t local_bytes(const geometry *g) {
    const int64_t decode = (LANES + 5) * g->keys + 3 * g->keys / LANES;
    const int64_t pass =
        4 * g->chunk * g->keys + g->intra_floats + (int64_t)6 * (LANES + 4) * LANES;
    return max64(decode, pass) * (int64_t)sizeof(float);
}

/* Cuts each sequence's range in a window into segments. Two passes over halves would take as long
 * as one pass over the whole. */
static void cut_segments(const job *j, int64_t window_tokens, geometry *g) {
    const int64_t chunks = max64(ceil_div(min64(j->size.of[TIME], window_tokens), g->chunk), 1);
    const int64_t parts = splits(j, g) ? g->side_by_side / max64(j->size.of[BATCH], 1) : 1;
    const int64_t length = max64(ceil_div(chunks, parts), SHORTEST_SEGMENT / g->chunk);
    g->part_chunks = 2 * length < chunks ? length : chunks;
    g->parts = ceil_div(chunks, g->part_chunks);
}

lr_status plan_state_pass(const job *j, const recurrence *r, const chunked_program *program,
                          int strips, plan *p, geometry *chosen) {
    const geometry g = measure(j, r, program, strips);
    TRY(opencl_fits(device_of(j), max64(g.keys, PLAIN_ITEMS), local_bytes(&g)));
    p->name = g.chunk_ids ? "chunked" : "recurrent";
    plan_dense_rows(j, j->act, p);
    plan_sequences(j, g.state_floats, p);
    p->region[INTRA_RESULTS] =
        plan_reserve(p, g.chunk_ids, j->size.of[HEADS] * g.intra_floats * (int64_t)sizeof(float));
    const int64_t boundaries =
        min64(g.side_by_side, j->size.of[BATCH] * j->size.of[TIME] / SHORTEST_SEGMENT);
    const int64_t boundary_columns = j->size.of[HEADS] * (g.transfer_at + max64(g.transfer, 1));
    p->region[BOUNDARY_STATES] =
        plan_reserve(p, boundaries, boundary_columns * r->key_dim * (int64_t)sizeof(float));
    p->region[WORK_LIST] = plan_reserve(p, j->sequences.offsets->shape[0], 2 * sizeof(int64_t));
    *chosen = g;
    cut_segments(j, make_sequences(j, g.state_floats, p).window_tokens, chosen);
    return LR_OK;
}

attention_call describe_attention(const job *j, const recurrence *r, const plan *p,
                                  const geometry *g) {
    const recurrence_tensors *t = &r->args;
    const pass_layout pass = {
        .q = make_layout(&t->q),
        .k = make_layout(&t->k),
        .v = make_layout(&t->v),
        .out = make_layout(&t->out),
        .state_in = make_layout(&t->state_in),
        .state_out = make_layout(&t->state_out),
        .sequences = make_sequences(j, g->state_floats, p),
        .intra_results = region_floats(j, p, INTRA_RESULTS),
        .shortest = g->shortest,
        .heads = r->heads,
        .group = r->group,
        .key_dim = r->key_dim,
        .value_dim = r->value_dim,
        .work_list = region_floats(j, p, WORK_LIST) / 2,
        .few = g->few,
        .boundaries = region_floats(j, p, BOUNDARY_STATES),
        .chunk = (int32_t)g->chunk,
        .parts = (int32_t)g->parts,
        .part_chunks = (int32_t)g->part_chunks,
        .transfer_at = (int32_t)g->transfer_at,
        .transfer = (int32_t)g->transfer,
        .in_place = t->state_in.dtype && views_equal(&t->state_in, &t->state_out),
    };
    return (attention_call){
        .pass = pass,
        .log_decay = make_layout(&t->log_decay),
        .beta = make_layout(&t->beta),
        .A = make_layout(&t->A),
        .dt_bias = make_layout(&t->dt_bias),
        .D = make_layout(&t->D),
        .z = make_layout(&t->z),
        .scale = r->scale,
        .dt_min = r->dt_min,
        .dt_max = r->dt_max,
        .delta_rule = r->delta_rule,
        .l2norm = r->l2norm,
        .softplus = r->softplus,
    };
}

static lr_status find_decode_kernel(const job *j, const geometry *g, bool delta_rule,
                                    cl_kernel *function) {
    recipe r = {.sources = linear_attention_decode_cl};
    append_text(r.options, sizeof r.options, "-DACT=%d -DKEYS=%d -DSTRIPS=1 -DDELTA_RULE=%d",
                j->act, (int)g->keys, delta_rule);
    return opencl_kernel(device_of(j), &r, "decode", function);
}

static lr_status find_chunked_kernel(const job *j, const geometry *g, const char *name,
                                     cl_kernel *function) {
    recipe r = {.sources = g->program->sources};
    append_text(r.options, sizeof r.options,
                "-DACT=%d -DKEYS=%d -DSTRIPS=%d -DCHUNK=%d -DINTRA_FLOATS=%d", j->act, (int)g->keys,
                (int)g->strips, (int)g->chunk, (int)g->intra_floats);
    return opencl_kernel(device_of(j), &r, name, function);
}

static lr_status launch_intra(const job *j, const geometry *g, pass_layout *call, cl_kernel intra,
                              const arguments *a) {
    const int64_t at_once = call->sequences.window_tokens / g->chunk;
    for (call->first_chunk = 0; call->first_chunk < g->chunk_ids; call->first_chunk += at_once) {
        const int64_t chunks = min64(at_once, g->chunk_ids - call->first_chunk);
        TRY(opencl_launch(j->queue, intra, a, chunks * (call->heads / call->group), PLAIN_ITEMS));
    }
    return LR_OK;
}

static lr_status fill_work_list(const job *j, const arguments *a) {
    const recipe r = {.sources = linear_attention_work_list_cl};
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &r, "fill_work_list", &function));
    return opencl_launch(j->queue, function, a, 1, PLAIN_ITEMS);
}

static lr_status launch_split(const job *j, const geometry *g, pass_layout *call, cl_kernel pass,
                              const arguments *a) {
    const recipe carrying = {.sources = linear_attention_split_carry_cl};
    cl_kernel carry = NULL;
    const arguments of_helper = {call, sizeof *call, &j->workspace.data, 1, 0};

    if (call->parts > 1)
        TRY(opencl_kernel(device_of(j), &carrying,
                          g->transfer ? "carry_by_matrix" : "carry_by_scalar", &carry));
    if (g->few)
        TRY(fill_work_list(j, &of_helper));
    for (int64_t window = 0; window < count_windows(j, &call->sequences); window++) {
        const int64_t heads = enter_window(j, &call->sequences, window) * call->heads;
        call->second_pass = false;
        call->slices = (int32_t)(g->slices + (carry ? ceil_div(g->transfer, LANES) : 0));
        TRY(opencl_launch(j->queue, pass, a, g->few * call->heads * call->slices, g->keys));
        call->sequences.first += g->few;
        TRY(opencl_launch(j->queue, pass, a, heads * call->slices * call->parts, g->keys));
        if (carry) {
            call->slices =
                (int32_t)(g->transfer
                              ? g->slices
                              : ceil_div((int64_t)call->key_dim * call->value_dim, PLAIN_ITEMS));
            TRY(opencl_launch(j->queue, carry, &of_helper, heads * call->slices, PLAIN_ITEMS));
            call->second_pass = true;
            call->slices = (int32_t)g->slices;
            TRY(opencl_launch(j->queue, pass, a, heads * call->slices * call->parts, g->keys));
        }
        TRY(leave_window(j, &call->sequences));
    }
    return LR_OK;
}

lr_status run_state_pass(const job *j, const recurrence_tensors *t, const geometry *g,
                         attention_call *call) {
    pass_layout *pass = &call->pass;
    cl_kernel decode = NULL;
    cl_kernel intra = NULL;
    cl_kernel state_pass = NULL;
    /* The backward pass takes every sequence that has tokens in chunks, and leaves the others to
     * core. */
    if (!j->backward && (j->sequences.offsets->dtype || !g->chunk_ids))
        TRY(find_decode_kernel(j, g, call->delta_rule, &decode));
    if (g->chunk_ids) {
        TRY(find_chunked_kernel(j, g, g->program->intra, &intra));
        TRY(find_chunked_kernel(j, g, g->program->state_pass, &state_pass));
    }

    void *const buffers[] = {
        t->q.data,         t->k.data,       t->v.data,         t->out.data,       t->state_in.data,
        t->state_out.data, SLOT_BUFFERS(j), j->workspace.data, t->log_decay.data, t->beta.data,
        t->A.data,         t->dt_bias.data, t->D.data,         t->z.data};
    const arguments a = {call, sizeof *call, buffers, COUNT_OF(buffers), 0};
    /* The backward pass runs the schedule itself, once for both of its state passes. */
    if (!j->backward)
        TRY(run_schedule(j, &pass->sequences));
    if (decode)
        TRY(launch_windows(j, &pass->sequences, decode, &a,
                           pass->heads * ceil_div(pass->value_dim, LANES), g->keys, false));
    if (!state_pass)
        return LR_OK;
    TRY(launch_intra(j, g, pass, intra, &a));
    if (g->program->transfer != UNSPLIT)
        return launch_split(j, g, pass, state_pass, &a);
    return launch_windows(j, &pass->sequences, state_pass, &a, pass->heads * g->slices, g->keys,
                          call->backwards);
}
