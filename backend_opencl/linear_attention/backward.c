/* The backward pass of linear attention, unless it is keyed. Two state passes store checkpoints of
 * the state and of its gradient at every long chunk, and then all chunks find their gradients at
 * once. */
#include "backend_opencl/common/partial_sums.h"
#include "backend_opencl/linear_attention/finish.h"
#include "backend_opencl/linear_attention/keyed.h"
#include "backend_opencl/linear_attention/passes.h"
#include "backend_opencl/linear_attention/state_pass.h"
#include "backend_opencl/linear_attention/tiles.h"

EMBEDDED linear_attention_backward_state_cl[], linear_attention_backward_gradients_cl[],
    linear_attention_backward_finish_cl[], linear_attention_backward_epilogue_cl[],
    linear_attention_tiles_intra_cl[], linear_attention_tiles_state_cl[],
    linear_attention_tiles_gradients_cl[];

enum {
    GATES = STATE_PASS_REGIONS,
    NORMS,
    STATES,
    D_STATES,
    E,
    W,
    TRIANGLES,
    TERMS,
    KEY_PARTS,
    HEAD_SUMS,
    SKIP_SUMS,
    UNGATED
};

static const chunked_program backward_program = {
    linear_attention_backward_state_cl, "backward_intra", "backward_state_pass", 2, 4, UNSPLIT};

typedef struct {
    geometry passes; /* of both directions */
    /* The plan of the forward pass that finds ssd's output before its gate: */
    geometry ungated;
    int64_t ungated_region[STATE_PASS_REGIONS];
} backward_choice;

static bool needs_checkpoints(const recurrence *r) {
    return r->wants_keys || r->wants_gates;
}

static int64_t count_tokens(const job *j) {
    return j->size.of[BATCH] * j->size.of[TIME];
}

/* core/families/segments.h explains the ids. */
static int64_t long_chunk_ids(const job *j) {
    return count_tokens(j) ? count_tokens(j) / LONG_CHUNK + j->size.of[SEQUENCES] : 0;
}

/* Returns the type of the checkpoints. f16 would not have the range. */
static int32_t kept_type(const job *j) {
    return j->act == LR_BF16 ? LR_BF16 : LR_F32;
}

/* Returns a state's keys or columns in a checkpoint, which matrix units pad to whole tiles. */
static int64_t kept_size(bool on_tiles, int64_t size) {
    return round_up(size, on_tiles ? 16 : 1);
}

static int32_t count_slabs(const recurrence *r, bool on_tiles) {
    return on_tiles ? 1 : (int32_t)ceil_div(r->key_dim, LONG_CHUNK);
}

static bool is_on_tiles(const plan *p) {
    backward_choice choice;
    LOAD_CHOICE(p, choice);
    return choice.passes.on_tiles;
}

/* The state pass takes a gradient of the activation type. If that comes through ssd's gate or from
 * a wider type, f16 may not hold it, so all activations are then staged as f32. */
static job with_enough_range(const job *j) {
    const recurrence r = describe_recurrence(j);
    job wide = *j;
    if (j->act == LR_F16 && (r.args.z.dtype || (r.grads.out.dtype && r.grads.out.dtype != LR_F16)))
        wide.act = LR_F32;
    return wide;
}

static lr_status plan_backward(const job *j, bool on_tiles, plan *p) {
    recurrence r = describe_recurrence(j);
    const job forward = forward_of(j, r.algorithm);
    const bool one_strip = device_of(j)->sub_groups || r.delta_rule || r.value_dim <= LANES;
    const int64_t ids = long_chunk_ids(j);
    const int64_t kept_ids = needs_checkpoints(&r) ? ids : 0;
    const int64_t kept_tokens = needs_checkpoints(&r) ? count_tokens(j) : 0;
    const int64_t columns = (int64_t)r.heads * r.value_dim;
    const int64_t kept_bytes = columns * float_bytes(kept_type(j));
    const int64_t state_bytes = r.heads * kept_size(on_tiles, r.key_dim) *
                                kept_size(on_tiles, r.value_dim) * float_bytes(kept_type(j));
    const int64_t shares = r.heads / r.group * ceil_div(r.group, SHARE_HEADS);
    const int64_t size = sizeof(float);
    backward_choice choice = {0};
    r.algorithm = LR_ALGORITHM_CHUNKED;
    TRY(plan_state_pass(j, &r, &backward_program, one_strip ? 1 : 2, on_tiles, p, &choice.passes));
    p->name = on_tiles ? "chunked, on matrix units" : "chunked";
    p->skips_empty = true;
    p->region[GATES] = plan_reserve(p, count_tokens(j), 2 * size * r.heads);
    p->region[NORMS] = plan_reserve(p, count_tokens(j), 2 * size * r.heads / r.group);
    p->region[STATES] = plan_reserve(p, kept_ids, state_bytes);
    p->region[D_STATES] = plan_reserve(p, kept_ids, state_bytes);
    p->region[E] = plan_reserve(p, r.delta_rule ? kept_tokens : 0, kept_bytes);
    p->region[W] = plan_reserve(p, kept_tokens, kept_bytes);
    p->region[TRIANGLES] = plan_reserve(p, kept_ids, shares * LONG_CHUNK * LONG_CHUNK * size);
    p->region[TERMS] = plan_reserve(
        p, kept_ids, r.heads * (2 + (int64_t)3 * count_slabs(&r, on_tiles)) * LONG_CHUNK * size);
    p->region[KEY_PARTS] = plan_reserve(p, kept_tokens, 2 * shares * r.key_dim * size);
    p->region[HEAD_SUMS] = plan_reserve(p, kept_ids, 2 * size * r.heads);
    p->region[SKIP_SUMS] = plan_reserve(p, r.grads.D.dtype ? ids + 1 : 0, columns * size);

    /* For dz the forward pass runs first, so it shares the room of those arrays. */
    if (r.grads.z.dtype) {
        plan own = {0};
        TRY(opencl_attention_plan_forward(&forward, &own));
        LOAD_CHOICE(&own, choice.ungated);
        memcpy(choice.ungated_region, own.region, sizeof choice.ungated_region);
        p->workspace_bytes = max64(p->workspace_bytes, own.workspace_bytes);
    }
    STORE_CHOICE(p, choice);
    p->region[UNGATED] = plan_reserve(p, lr_tensor_elements(&r.args.z), float_bytes(j->act));
    return LR_OK;
}

static lr_status find_ungated(const job *j, const plan *p, const lr_tensor *ungated) {
    backward_choice choice;
    LOAD_CHOICE(p, choice);
    plan own = {0};
    STORE_CHOICE(&own, choice.ungated);
    memcpy(own.region, choice.ungated_region, sizeof choice.ungated_region);
    job forward = forward_of(j, j->args.ssd.algorithm);
    forward.args.ssd.out = *ungated;
    return opencl_attention_forward(&forward, &own);
}

static checkpoints find_checkpoints(const job *j, const plan *p, const recurrence *r,
                                    bool backwards) {
    if (!needs_checkpoints(r))
        return (checkpoints){0};
    const lr_tensor states = workspace_tensor(
        j, region_floats(j, p, backwards ? D_STATES : STATES), kept_type(j), 4,
        (int64_t[]){long_chunk_ids(j), r->heads, kept_size(is_on_tiles(p), r->key_dim),
                    kept_size(is_on_tiles(p), r->value_dim)});
    const lr_tensor tokens = workspace_tensor(j, region_floats(j, p, backwards ? W : E),
                                              kept_type(j), 4, r->args.v.shape);
    return (checkpoints){make_layout(&states), make_layout(&tokens)};
}

static chunk_call describe_chunks(const job *j, const plan *p, const recurrence *r) {
    chunk_call c = {
        .sequences = make_sequences(j, 0, p),
        .q = make_layout(&r->args.q),
        .k = make_layout(&r->args.k),
        .d_out = make_layout(&r->grads.out),
        .forwards = find_checkpoints(j, p, r, false),
        .backwards = find_checkpoints(j, p, r, true),
        .gates = region_floats(j, p, GATES),
        .norms = region_floats(j, p, NORMS),
        .triangles = region_floats(j, p, TRIANGLES),
        .terms = region_floats(j, p, TERMS),
        .key_parts = region_floats(j, p, KEY_PARTS),
        .tokens = count_tokens(j),
        .heads = r->heads,
        .group = r->group,
        .key_dim = r->key_dim,
        .value_dim = r->value_dim,
        .shares = (int32_t)ceil_div(r->group, SHARE_HEADS),
        .slabs = count_slabs(r, is_on_tiles(p)),
        .delta_rule = r->delta_rule,
        .first_side = !r->wants_gates && !r->grads.q.dtype,
        .sides = r->wants_gates || (r->grads.q.dtype && r->grads.k.dtype) ? 2 : 1,
    };
    if (!r->delta_rule)
        c.forwards.tokens = make_layout(&r->args.v);
    return c;
}

/* Launches a kernel over long chunks, whose work-groups each do `updates` FMAs. */
static lr_status launch_recipe(const job *j, const recipe *r, const char *name, arguments a,
                               int64_t groups, int64_t items, int64_t updates) {
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), r, name, &function));
    a.most_groups = max64(LAUNCH_UPDATES / updates, 1);
    return opencl_launch(j->queue, function, &a, groups, items);
}

static lr_status launch(const job *j, const char *const *sources, const char *name, arguments a,
                        int64_t groups, int64_t updates) {
    return launch_recipe(j, &(recipe){.sources = sources}, name, a, groups, PLAIN_ITEMS, updates);
}

static lr_status undo_gate(const job *j, const plan *p, const recurrence *r,
                           const lr_tensor *ungated) {
    const epilogue_call call = {describe_chunks(j, p, r),
                                make_layout(&r->args.z),
                                make_layout(ungated),
                                make_layout(&r->grads.z),
                                r->grads.D.dtype ? region_floats(j, p, SKIP_SUMS) : -1,
                                long_chunk_ids(j)};
    void *const buffers[] = {r->args.v.data, r->args.z.data, r->grads.out.data, r->grads.z.data,
                             j->workspace.data};
    return launch(j, linear_attention_backward_epilogue_cl, "backward_epilogue",
                  (arguments){&call, sizeof call, buffers, COUNT_OF(buffers), 0},
                  ceil_div(call.ids * r->heads * r->value_dim, PLAIN_ITEMS),
                  (int64_t)LONG_CHUNK * LONG_CHUNK * PLAIN_ITEMS);
}

/* Forwards the state pass takes S and only stores checkpoints. Backwards it takes dS, with dO in
 * the place of v and dv in the place of out. */
static lr_status pass_state(const job *j, const plan *p, const recurrence *r, bool backwards) {
    backward_choice choice;
    LOAD_CHOICE(p, choice);
    recurrence own = *r;
    if (backwards) {
        own.args.v = r->grads.out;
        own.args.out = r->grads.v;
        own.args.state_in = r->grads.state_out;
        own.args.state_out = r->grads.state_in;
    }
    attention_call call = describe_attention(j, &own, p, &choice.passes);
    call.stores.kept = find_checkpoints(j, p, r, backwards);
    call.gates = region_floats(j, p, GATES);
    call.norms = region_floats(j, p, NORMS);
    call.backwards = backwards;
    return run_state_pass(j, &own, &choice.passes, &call);
}

static void *buffer_of_e(const job *j, const recurrence *r) {
    return r->delta_rule ? j->workspace.data : r->args.v.data;
}

static int64_t chunk_updates(const recurrence *r) {
    return (int64_t)2 * SHARE_HEADS * LONG_CHUNK * LONG_CHUNK * (r->value_dim + r->key_dim);
}

static lr_status multiply_chunks(const job *j, const recurrence *r, const chunk_call *c,
                                 bool on_tiles) {
    void *const buffers[] = {r->args.q.data, r->args.k.data, r->grads.out.data, buffer_of_e(j, r),
                             j->workspace.data};
    const arguments a = {c, sizeof *c, buffers, COUNT_OF(buffers), 0};
    const int64_t tasks = long_chunk_ids(j) * (c->heads / c->group) * c->shares;
    recipe program = {.sources = linear_attention_backward_gradients_cl};
    if (on_tiles) {
        program = tile_recipe(device_of(j), linear_attention_tiles_gradients_cl);
        append_text(program.options, sizeof program.options, " -DKEYS=%d", tile_keys(r->key_dim));
    }
    const int64_t items = on_tiles ? 2 * tile_items(device_of(j), LONG_CHUNK) : PLAIN_ITEMS;
    TRY(launch_recipe(j, &program, on_tiles ? "tiles_triangles" : "backward_triangles", a,
                      tasks * (1 + c->delta_rule), items, chunk_updates(r)));
    return launch_recipe(j, &program, on_tiles ? "tiles_keys" : "backward_keys", a,
                         tasks * c->sides * c->slabs, items, chunk_updates(r));
}

static lr_status finish_gates(const job *j, const plan *p, const recurrence *r,
                              const chunk_call *c) {
    const finish_gates_call call = {*c,
                                    make_layout(&r->args.log_decay),
                                    make_layout(&r->args.beta),
                                    make_layout(&r->args.A),
                                    make_layout(&r->args.dt_bias),
                                    make_layout(&r->grads.log_decay),
                                    make_layout(&r->grads.beta),
                                    region_floats(j, p, HEAD_SUMS),
                                    describe_gates(r)};
    void *const buffers[] = {buffer_of_e(j, r),  r->args.log_decay.data, r->args.beta.data,
                             r->args.A.data,     r->args.dt_bias.data,   r->grads.log_decay.data,
                             r->grads.beta.data, j->workspace.data};
    return launch(j, linear_attention_backward_finish_cl, "finish_gates",
                  (arguments){&call, sizeof call, buffers, COUNT_OF(buffers), 0},
                  long_chunk_ids(j) * c->heads, chunk_updates(r));
}

static lr_status run_chunks(const job *j, const plan *p, recurrence *r, const lr_tensor *ungated) {
    if (r->args.z.dtype || r->grads.D.dtype)
        TRY(undo_gate(j, p, r, ungated));
    if (r->args.z.dtype)
        r->grads.out = *ungated;
    if (needs_checkpoints(r) || r->grads.v.dtype || r->grads.state_in.dtype)
        TRY(pass_state(j, p, r, true));
    if (!needs_checkpoints(r))
        return LR_OK;
    const chunk_call c = describe_chunks(j, p, r);
    TRY(pass_state(j, p, r, false));
    TRY(multiply_chunks(j, r, &c, is_on_tiles(p)));
    TRY(finish_keys(j, r, &c));
    return r->wants_gates ? finish_gates(j, p, r, &c) : LR_OK;
}

static lr_status run_backward(const job *j, const plan *p) {
    recurrence r = describe_recurrence(j);
    const int64_t ids = long_chunk_ids(j);
    const lr_tensor ungated =
        workspace_tensor(j, region_floats(j, p, UNGATED), j->act, 4, r.args.v.shape);
    const sequences_layout sequences = make_sequences(j, 0, p);
    if (ids && r.grads.z.dtype)
        TRY(find_ungated(j, p, &ungated));
    TRY(run_schedule(j, &sequences));
    if (ids)
        TRY(run_chunks(j, p, &r, &ungated));
    const int64_t sums = region_floats(j, p, HEAD_SUMS);
    TRY(sum_parameter_parts(j, &r.grads.A, sums, ids, (int64_t)2 * r.heads));
    TRY(sum_parameter_parts(j, &r.grads.dt_bias, sums + r.heads, ids, (int64_t)2 * r.heads));
    return sum_matrix_parts(j, &r.grads.D, r.value_dim, region_floats(j, p, SKIP_SUMS), ids);
}

lr_status opencl_attention_plan_backward(const job *j, plan *p) {
    static const trial t = {{linear_attention_tiles_intra_cl, linear_attention_tiles_state_cl,
                             linear_attention_tiles_gradients_cl},
                            shrink_attention,
                            attention_trial_gives,
                            plan_backward,
                            run_backward};
    if (is_keyed(j))
        return opencl_keyed_plan_backward(j, p);
    const job wide = with_enough_range(j);
    return plan_backward(&wide, attention_takes_tiles(&wide, &t), p);
}

lr_status opencl_attention_backward(const job *j, const plan *p) {
    const job wide = with_enough_range(j);
    return is_keyed(j) ? opencl_keyed_backward(j, p) : run_backward(&wide, p);
}
