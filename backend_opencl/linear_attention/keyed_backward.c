/* The backward pass of a keyed call. */
#include "backend_opencl/common/partial_sums.h"
#include "backend_opencl/linear_attention/finish.h"
#include "backend_opencl/linear_attention/keyed.h"
#include "backend_opencl/linear_attention/tiles.h"

EMBEDDED linear_attention_keyed_intra_cl[], linear_attention_keyed_pass_cl[],
    linear_attention_keyed_gradients_cl[];

enum { STRIPS = STATE_PASS_REGIONS, KEY_PARTS, BY_TOKEN, BY_KEY, PARAMETERS = 3 };

static bool needs_checkpoints(const recurrence *r) {
    return r->wants_keys || r->wants_gates;
}

static bool has_key_parts(const recurrence *r) {
    return r->grads.q.dtype || r->grads.k.dtype;
}

/* Returns the gradient that is summed over each token's keys, which may be absent. */
static lr_tensor token_gradient(const recurrence *r) {
    lr_tensor to = r->delta_rule ? r->grads.beta : r->grads.log_decay;
    to.dtype = to.rank == 3 ? to.dtype : 0;
    to.shape[3] = 1;
    return to;
}

static const lr_tensor *parameter_gradient(const recurrence *r, int which) {
    return which == 0 ? &r->grads.A : which == 1 ? &r->grads.dt_bias : &r->grads.bonus;
}

static int64_t count_slabs(const recurrence *r) {
    return ceil_div(r->key_dim, KEYED_SLAB);
}

static int64_t strip_floats(const recurrence *r, const geometry *g) {
    return (CHECKPOINT_CHUNKS * count_keyed_operands(r) + 2 * g->keys / 16) * tile_floats(g);
}

static lr_status plan_backward(const job *j, bool on_tiles, plan *p) {
    const recurrence r = describe_recurrence(j);
    const int64_t rows = capped_product(j->size.of[BATCH] * j->size.of[TIME], r.heads);
    const int64_t size = sizeof(float);
    geometry g;
    TRY(plan_keyed_chunks(j, &r, on_tiles, p, &g));
    p->skips_empty = true;
    p->region[STRIPS] =
        plan_reserve(p, needs_checkpoints(&r) ? g.chunk_ids : 0,
                     r.heads * ceil_div(r.value_dim, 16) * strip_floats(&r, &g) * size);
    p->region[KEY_PARTS] = plan_reserve(p, has_key_parts(&r) ? rows : 0, 2 * size * r.key_dim);
    p->region[BY_TOKEN] =
        plan_reserve(p, token_gradient(&r).dtype ? rows : 0, count_slabs(&r) * size);
    for (int which = 0; which < PARAMETERS; which++)
        p->region[BY_KEY + which] = plan_reserve(
            p, parameter_gradient(&r, which)->dtype ? g.chunk_ids * CHECKPOINT_CHUNKS + 1 : 0,
            size * r.heads * r.key_dim);
    return LR_OK;
}

lr_status opencl_keyed_plan_backward(const job *j, plan *p) {
    static const trial t = {{linear_attention_keyed_intra_cl, linear_attention_keyed_pass_cl,
                             linear_attention_keyed_gradients_cl},
                            shrink_attention,
                            attention_trial_gives,
                            plan_backward,
                            opencl_keyed_backward};
    return plan_backward(j, attention_takes_tiles(j, &t), p);
}

static keyed_gradients_call describe_gradients(const job *j, const plan *p, const recurrence *r,
                                               const geometry *g) {
    keyed_gradients_call call = {
        .keyed = describe_keyed(j, r, p, g),
        .d_a = make_layout(&r->grads.a),
        .d_b = make_layout(&r->grads.b),
        .d_log_decay =
            r->grads.log_decay.rank == 4 ? make_layout(&r->grads.log_decay) : (layout){0},
        .tokens = j->size.of[BATCH] * j->size.of[TIME],
        .key_parts = has_key_parts(r) ? region_floats(j, p, KEY_PARTS) : -1,
        .by_token = token_gradient(r).dtype ? region_floats(j, p, BY_TOKEN) : -1,
    };
    call.keyed.strips = needs_checkpoints(r) ? region_floats(j, p, STRIPS) : -1;
    call.keyed.strip_floats = strip_floats(r, g);
    for (int which = 0; which < PARAMETERS; which++)
        call.by_key[which] =
            parameter_gradient(r, which)->dtype ? region_floats(j, p, BY_KEY + which) : -1;
    return call;
}

static lr_status launch_gradients(const job *j, const recurrence *r, const geometry *g,
                                  const keyed_gradients_call *call) {
    const int64_t updates = (int64_t)16 * KEYED_CHUNK * KEYED_SLAB * (r->value_dim + KEYED_SLAB);
    const recipe program = keyed_recipe(j, g, linear_attention_keyed_gradients_cl);
    void *const buffers[] = {KEY_BUFFERS(&r->args), r->grads.a.data, r->grads.b.data,
                             r->grads.log_decay.data, j->workspace.data};
    const arguments a = {call, sizeof *call, buffers, COUNT_OF(buffers), LAUNCH_UPDATES / updates};
    cl_kernel function;
    TRY(opencl_kernel(device_of(j), &program, "keyed_gradients", &function));
    return opencl_launch(j->queue, function, &a,
                         g->chunk_ids * CHECKPOINT_CHUNKS * r->heads * count_slabs(r),
                         g->on_tiles ? tile_items(device_of(j), KEYED_SLAB) : KEYED_SLAB);
}

static lr_status run_chunks(const job *j, const recurrence *r, const geometry *g,
                            const keyed_gradients_call *call) {
    const recurrence_tensors backwards = {.v = r->grads.out,
                                          .out = r->grads.v,
                                          .state_in = r->grads.state_out,
                                          .state_out = r->grads.state_in};
    keyed_call from_end = call->keyed;
    from_end.backwards = true;
    TRY(run_keyed_intra(j, &r->args, g, &call->keyed));
    TRY(run_keyed_pass(j, &backwards, g, from_end));
    if (!needs_checkpoints(r))
        return LR_OK;
    TRY(run_keyed_pass(j, &r->args, g, call->keyed));
    TRY(launch_gradients(j, r, g, call));

    const pass_layout *pass = &call->keyed.pass;
    const lr_tensor by_token = token_gradient(r);
    const chunk_call parts = {.sequences = pass->sequences,
                              .q = pass->q,
                              .k = pass->k,
                              .key_parts = call->key_parts,
                              .tokens = call->tokens,
                              .heads = r->heads,
                              .group = r->group,
                              .key_dim = r->key_dim,
                              .shares = r->group};
    TRY(finish_keys(j, r, &parts));
    return sum_token_parts(j, &pass->sequences, &by_token, call->by_token, count_slabs(r),
                           call->tokens);
}

lr_status opencl_keyed_backward(const job *j, const plan *p) {
    const recurrence r = describe_recurrence(j);
    geometry g;
    LOAD_CHOICE(p, g);
    const keyed_gradients_call call = describe_gradients(j, p, &r, &g);
    TRY(run_schedule(j, &call.keyed.pass.sequences));
    if (g.chunk_ids)
        TRY(run_chunks(j, &r, &g, &call));
    for (int which = 0; which < PARAMETERS; which++)
        TRY(sum_matrix_parts(j, parameter_gradient(&r, which), r.key_dim, call.by_key[which],
                             g.chunk_ids * CHECKPOINT_CHUNKS));
    return LR_OK;
}
