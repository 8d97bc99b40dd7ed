#include "backend_opencl/linear_attention/state_pass.h"

#include "backend_opencl/linear_attention/tiles.h"

EMBEDDED linear_attention_decode_cl[], linear_attention_split_carry_cl[],
    linear_attention_work_list_cl[], linear_attention_tiles_intra_cl[],
    linear_attention_tiles_state_cl[];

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
        .options = describe_gates(r),
        .scale = r->scale,
        .delta_rule = r->delta_rule,
        .l2norm = r->l2norm,
        .draft_count = (int32_t)j->sequences.snapshot_slots->shape[1],
        .stores.drafts = {make_layout(j->sequences.snapshot_slots), make_layout(&r->snapshot_pool)},
        .keeps_gates = j->backward,
    };
}

static lr_status find_decode_kernel(const job *j, const geometry *g, bool delta_rule,
                                    cl_kernel *function) {
    recipe r = {.sources = linear_attention_decode_cl};
    append_text(r.options, sizeof r.options,
                "-DACT=%d -DKEYS=%d -DCOLUMNS=%d -DDELTA_RULE=%d -DDRAFTS=%d", j->act, (int)g->keys,
                LANES, delta_rule, j->sequences.snapshot_slots->dtype != 0);
    return opencl_kernel(device_of(j), &r, "decode", function);
}

static lr_status find_fma_kernels(const job *j, const geometry *g, cl_kernel *intra,
                                  cl_kernel *state_pass) {
    recipe r = {.sources = g->program->sources};
    append_text(r.options, sizeof r.options,
                "-DACT=%d -DKEYS=%d -DCOLUMNS=%d -DCHUNK=%d -DINTRA_FLOATS=%d", j->act,
                (int)g->keys, (int)g->columns, (int)g->chunk, (int)g->intra_floats);
    TRY(opencl_kernel(device_of(j), &r, g->program->intra, intra));
    return opencl_kernel(device_of(j), &r, g->program->state_pass, state_pass);
}

/* One intra-chunk pass serves both directions, and the backward direction runs first. */
static lr_status find_tile_kernels(const job *j, const geometry *g, const attention_call *call,
                                   cl_kernel *intra, cl_kernel *state_pass) {
    opencl_device *d = device_of(j);
    const int pass = !j->backward ? WITH_OUTPUTS : call->backwards ? BACKWARDS : WITH_CHECKPOINTS;
    recipe r = tile_recipe(d, linear_attention_tiles_intra_cl);
    append_text(r.options, sizeof r.options, " -DKEYS=%d -DDELTA_RULE=%d",
                tile_keys(call->pass.key_dim), call->delta_rule);
    if (pass != WITH_CHECKPOINTS)
        TRY(opencl_kernel(d, &r, "tiles_intra", intra));
    r.sources = linear_attention_tiles_state_cl;
    append_text(r.options, sizeof r.options, " -DCOLUMNS=%d -DPASS=%d", (int)g->columns, pass);
    return opencl_kernel(d, &r, "tiles_state_pass", state_pass);
}

static lr_status launch_intra(const job *j, const geometry *g, pass_layout *call, cl_kernel intra,
                              const arguments *a) {
    const int64_t at_once = call->sequences.window_tokens / g->chunk;
    for (call->first_chunk = 0; call->first_chunk < g->chunk_ids; call->first_chunk += at_once) {
        const int64_t chunks = min64(at_once, g->chunk_ids - call->first_chunk);
        TRY(opencl_launch(j->queue, intra, a, chunks * (call->heads / call->group),
                          g->intra_items));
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
        call->slices = (int32_t)(g->slices + (carry ? ceil_div(g->transfer, g->columns) : 0));
        TRY(opencl_launch(j->queue, pass, a, g->few * call->heads * call->slices, g->items));
        call->sequences.first += g->few;
        TRY(opencl_launch(j->queue, pass, a, heads * call->slices * call->parts, g->items));
        if (carry) {
            call->slices =
                (int32_t)(g->transfer
                              ? ceil_div(call->value_dim, LANES)
                              : ceil_div((int64_t)call->key_dim * call->value_dim, PLAIN_ITEMS));
            TRY(opencl_launch(j->queue, carry, &of_helper, heads * call->slices, PLAIN_ITEMS));
            call->second_pass = true;
            call->slices = (int32_t)g->slices;
            TRY(opencl_launch(j->queue, pass, a, heads * call->slices * call->parts, g->items));
        }
        TRY(leave_window(j, &call->sequences));
    }
    return LR_OK;
}

/* Only the decode kernel takes the last two. */
enum { OPERAND_BUFFERS = 16 };
typedef struct {
    void *of[OPERAND_BUFFERS + 2];
} buffer_list;

static buffer_list list_buffers(const job *j, const recurrence_tensors *t) {
    return (buffer_list){{t->q.data, t->k.data, t->v.data, t->out.data, t->state_in.data,
                          t->state_out.data, SLOT_BUFFERS(j), j->workspace.data, t->log_decay.data,
                          t->beta.data, t->A.data, t->dt_bias.data, t->D.data, t->z.data,
                          j->sequences.snapshot_slots->data,
                          job_snapshot_pool(j, &t->state_out).data}};
}

static lr_status launch_decode(const job *j, const recurrence_tensors *t, const geometry *g,
                               attention_call *call, cl_kernel decode) {
    const buffer_list buffers = list_buffers(j, t);
    const arguments a = {call, sizeof *call, buffers.of, COUNT_OF(buffers.of), 0};
    const int64_t groups = call->pass.heads * ceil_div(call->pass.value_dim, LANES);
    return launch_windows(j, &call->pass.sequences, decode, &a, groups, g->keys, false);
}

static lr_status launch_chunks(const job *j, const recurrence_tensors *t, const geometry *g,
                               attention_call *call, cl_kernel intra, cl_kernel state_pass) {
    pass_layout *pass = &call->pass;
    const buffer_list buffers = list_buffers(j, t);
    const arguments a = {call, sizeof *call, buffers.of, OPERAND_BUFFERS, 0};
    if (intra)
        TRY(launch_intra(j, g, pass, intra, &a));
    if (g->program->transfer != UNSPLIT)
        return launch_split(j, g, pass, state_pass, &a);
    return launch_windows(j, &pass->sequences, state_pass, &a, pass->heads * g->slices, g->items,
                          call->backwards);
}

/* The chunks leave their states in the workspace, and the decode kernel takes them from there. */
static lr_status launch_invariant(const job *j, const recurrence *r, const geometry *g,
                                  const attention_call *call, cl_kernel intra, cl_kernel state_pass,
                                  cl_kernel decode) {
    recurrence_tensors before = r->args;
    recurrence_tensors after = r->args;
    attention_call chunks = *call;
    attention_call remainders = *call;
    before.state_out = after.state_in = carried_states(j, r, g->carried);
    chunks.pass.state_out = remainders.pass.state_in = make_layout(&after.state_in);
    divide_at_remainders(&chunks.pass, &remainders.pass);
    TRY(launch_chunks(j, &before, g, &chunks, intra, state_pass));
    return launch_decode(j, &after, g, &remainders, decode);
}

lr_status run_state_pass(const job *j, const recurrence *r, const geometry *g,
                         attention_call *call) {
    cl_kernel decode = NULL;
    cl_kernel intra = NULL;
    cl_kernel state_pass = NULL;
    /* The backward pass takes every sequence that has tokens in chunks, and leaves the others to
     * core. */
    const bool has_short = !j->backward && (j->sequences.offsets->dtype || !g->chunk_ids);
    if (has_short || g->invariant)
        TRY(find_decode_kernel(j, g, call->delta_rule, &decode));
    if (g->chunk_ids)
        TRY(g->on_tiles ? find_tile_kernels(j, g, call, &intra, &state_pass)
                        : find_fma_kernels(j, g, &intra, &state_pass));

    /* The backward pass runs the schedule itself, once for both of its state passes. */
    if (!j->backward)
        TRY(run_schedule(j, &call->pass.sequences));
    if (has_short)
        TRY(launch_decode(j, &r->args, g, call, decode));
    if (!state_pass)
        return LR_OK;
    return g->invariant ? launch_invariant(j, r, g, call, intra, state_pass, decode)
                        : launch_chunks(j, &r->args, g, call, intra, state_pass);
}
