/* The backward pass of a keyed call. keyed.cuh lists its kernels. It recomputes what it needs of
 * the forward pass beside its own state pass, and so has no use for `saved`. */
#include "backend_cuda/common/partial_sums.h"
#include "backend_cuda/linear_attention/backward.h"

enum { RECORDS = SCHEDULE_REGIONS, STRIPS, KEY_PARTS, BY_TOKEN, BY_HEAD, BY_KEY = BY_HEAD + 2 };
enum { STRIP_COLUMNS = 16 };

static bool needs_checkpoints(const recurrence *r) {
    return r->wants_keys || r->wants_gates;
}

/* The finish kernel adds up a group's heads, and takes dq and dk through their norms. */
static bool has_key_parts(const recurrence *r) {
    return (r->grads.q.dtype || r->grads.k.dtype) && (r->l2norm || r->group > 1);
}

static int64_t count_slabs(const recurrence *r) {
    return ceil_div(r->key_dim, KEYED_SLAB);
}

/* The gradients that each array of keyed_sums is for, or NULL. */
typedef struct {
    const lr_tensor *by_token;
    const lr_tensor *by_head[2];
    const lr_tensor *by_key[2];
} summed_gradients;

static const lr_tensor *with_rank(const lr_tensor *gradient, int rank) {
    return gradient->dtype && gradient->rank == rank ? gradient : NULL;
}

static summed_gradients list_sums(const recurrence *r) {
    const recurrence_tensors *g = &r->grads;
    return (summed_gradients){with_rank(r->delta_rule ? &g->beta : &g->log_decay, 3),
                              {with_rank(&g->A, 1), with_rank(&g->dt_bias, 1)},
                              {with_rank(&g->dt_bias, 2), with_rank(&g->bonus, 2)}};
}

lr_status plan_keyed_backward(const job *j, plan *p) {
    const recurrence r = describe_recurrence(j);
    const attention_call c = describe_call(j, &r);
    const keyed_needs needs = measure_keyed(&c);
    const summed_gradients sums = list_sums(&r);
    const int64_t checkpoints = job_chunk_bound(j, CHECKPOINT_CHUNKS * KEYED_CHUNK, 1);
    const int64_t heads = capped_product(checkpoints, r.heads);
    const int64_t rows = capped_product(j->size.of[BATCH] * j->size.of[TIME], r.heads);
    const int64_t size = sizeof(float);
    blocking b = {.work = {.chunk_tokens = checkpoints ? CHECKPOINT_CHUNKS * KEYED_CHUNK : 0,
                           .shortest = 1,
                           .chunk_bound = checkpoints,
                           .costs.multiprocessors = device_of(j)->multiprocessors}};
    fit_keyed(j, &r, &b);
    p->name = choose_keyed(j, &r)->name;
    p->skips_empty = !j->sequences.offsets->dtype;
    plan_dense_rows(j, j->act, p);
    plan_schedule(j, &b.work, p);
    p->region[RECORDS] = plan_reserve(p, heads, CHECKPOINT_CHUNKS * needs.intra_bytes);
    p->region[STRIPS] = plan_reserve(p, needs_checkpoints(&r) ? heads : 0,
                                     ceil_div(r.value_dim, STRIP_COLUMNS) * needs.strip_bytes);
    p->region[KEY_PARTS] = plan_reserve(p, has_key_parts(&r) ? rows : 0, 2 * size * r.key_dim);
    p->region[BY_TOKEN] = plan_reserve(p, sums.by_token ? rows : 0, count_slabs(&r) * size);
    for (int n = 0; n < 2; n++) {
        p->region[BY_HEAD + n] =
            plan_reserve(p, sums.by_head[n] ? heads : 0, count_slabs(&r) * size);
        p->region[BY_KEY + n] = plan_reserve(p, sums.by_key[n] ? heads : 0, size * r.key_dim);
    }
    split_rows(j, &b.work);
    STORE_CHOICE(p, b);
    return LR_OK;
}

static void place_key_parts(const job *j, const plan *p, const recurrence *r, attention_call *c) {
    const int64_t *shape = r->args.k.shape;
    lr_tensor parts = view_dense(LR_MEMORY_CUDA, LR_F32, 4,
                                 (int64_t[]){r->group * shape[0], shape[1], shape[2], shape[3]});
    c->shares = r->group;
    for (int i = 0; i < 2; i++) {
        parts.data = (float *)job_region(j, p, KEY_PARTS) + i * lr_tensor_elements(&parts);
        c->key_parts[i] = i ? c->grads.k : c->grads.q;
        if (has_key_parts(r) && c->key_parts[i].data)
            c->key_parts[i] = make_view(&parts);
    }
}

static attention_call describe_keyed_call(const job *j, const plan *p, const recurrence *r) {
    const summed_gradients sums = list_sums(r);
    blocking b;
    LOAD_CHOICE(p, b);
    attention_call c = describe_call(j, r);
    c.work = b.work;
    c.sequences = place_schedule(j, p->region, &c.work);
    c.sequence_bound = job_sequence_bound(j, 1);
    c.stages = b.stages;
    c.columns = b.columns;
    c.slabs = (int32_t)count_slabs(r);
    c.intra_results = job_region(j, p, RECORDS);
    c.checkpoints.states = needs_checkpoints(r) ? job_region(j, p, STRIPS) : NULL;
    c.checkpoints.strips = ceil_div(r->value_dim, STRIP_COLUMNS);
    c.sums.by_token = sums.by_token ? job_region(j, p, BY_TOKEN) : NULL;
    for (int n = 0; n < 2; n++) {
        c.sums.by_head[n] = sums.by_head[n] ? job_region(j, p, BY_HEAD + n) : NULL;
        c.sums.by_key[n] = sums.by_key[n] ? job_region(j, p, BY_KEY + n) : NULL;
    }
    place_key_parts(j, p, r, &c);
    return c;
}

static cudaError_t add_partial_sums(const recurrence *r, const attention_call *c,
                                    cudaStream_t stream) {
    const summed_gradients to = list_sums(r);
    const int64_t tokens = c->batch * c->sequences.time;
    const int64_t checkpoints = c->work.chunk_bound;
    partial_sums sums[MOST_PARTIAL_SUMS] = {0};
    if (to.by_token) {
        sums[0] = token_partials(&c->sequences, tokens, make_view(to.by_token), c->sums.by_token,
                                 c->slabs, tokens);
        sums[0].groups = c->heads;
    }
    for (int n = 0; n < 2; n++) {
        if (to.by_head[n])
            sums[1 + n] = parameter_partials(to.by_head[n], c->sums.by_head[n],
                                             checkpoints * c->slabs, c->heads);
        if (to.by_key[n])
            sums[3 + n] = matrix_partials(make_view(to.by_key[n]), c->heads, c->key_dim,
                                          c->sums.by_key[n], checkpoints);
    }
    return launch_partial_sums(sums, COUNT_OF(sums), stream);
}

cudaError_t enqueue_keyed_backward(const job *j, const plan *p) {
    const recurrence r = describe_recurrence(j);
    const attention_call c = describe_keyed_call(j, p, &r);
    CUDA_TRY(enqueue_schedule(j, &c.sequences, &c.work));
    if (c.work.chunk_bound) {
        CUDA_TRY(launch_keyed_intra(&c, j->queue));
        CUDA_TRY(choose_keyed(j, &r)->state_pass(&c, j->queue));
        if (needs_checkpoints(&r))
            CUDA_TRY(launch_keyed_gradients(&c, j->queue));
        if (has_key_parts(&r))
            CUDA_TRY(launch_finish_keys(&c, j->queue));
    }
    CUDA_TRY(launch_pass_empty(&c, j->queue));
    return add_partial_sums(&r, &c, j->queue);
}
