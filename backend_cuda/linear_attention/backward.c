/* The backward pass of gated_delta and ssd on CUDA: sizes the workspace and launches. */
#include "backend_cuda/linear_attention/call.h"

#include "backend_cuda/linear_attention/gated_delta.h"
#include "backend_cuda/linear_attention/ssd.h"
#include "backend_cuda/runtime/device.h"

enum {
    GATES = SCHEDULE_REGIONS,
    INTRA_RESULTS,
    LOW_TERMS,
    D_STATES,
    W,
    SUMMARIES,
    SUMMARY_DECAYS,
    GATE_TERMS,
    HEAD_SUMS,
    SKIP_SUMS,
    KEY_PARTS,
    CHECKPOINTS,
    UNGATED,
    NARROWED,
};

enum {
    STRIP = 16,     /* columns */
    MOST_WAVES = 2, /* of `gradients`, up to which sharing out a group's heads evens them out */
};

/* The 16-bit kernels have limits of range and accuracy that the recurrent algorithm has not. Where
 * they do not serve, the activations are staged as f32. */
bool is_tf32x3_backward(const job *j, const recurrence *r) {
    return j->act == LR_F32 || r->key_dim > MAX_TILE_KEYS || r->algorithm == LR_ALGORITHM_RECURRENT;
}

/* The bytes of a history's two arrays, which the walk backwards has too. */
typedef struct {
    int64_t strips;
    int64_t states;
    int64_t tokens;
} checkpoints_size;

static checkpoints_size measure_checkpoints(const job *j, const recurrence *r) {
    const bool tf32x3 = is_tf32x3_backward(j, r);
    const int64_t columns =
        round_up(r->value_dim, tf32x3 ? RECURRENCE_TF32X3_SLICE : RECURRENCE_SLICE);
    const int64_t rows =
        capped_product(job_chunk_bound(j, TILE_CHUNK, 1), r->heads * columns * (tf32x3 ? 4 : 2));
    return (checkpoints_size){columns / STRIP,
                              capped_product(rows, double_up(r->key_dim, MIN_TILE_KEYS)),
                              capped_product(rows, TILE_CHUNK)};
}

static int64_t checkpoints_bytes(const job *j, const recurrence *r) {
    const checkpoints_size size = measure_checkpoints(j, r);
    return size.states + (r->delta_rule ? size.tokens : 0);
}

static checkpoint_arrays checkpoints_in(const job *j, const recurrence *r, char *bytes) {
    const checkpoints_size size = measure_checkpoints(j, r);
    return (checkpoint_arrays){bytes, bytes && r->delta_rule ? bytes + size.states : NULL,
                               size.strips};
}

int64_t saved_checkpoints_bytes(const job *j, const schedule *work) {
    const bool takes_all =
        work->chunk_tokens == TILE_CHUNK && (work->shortest == 1 || !j->sequences.offsets->dtype);
    if (!takes_all)
        return 0;
    const recurrence r = describe_recurrence(j);
    return checkpoints_bytes(j, &r);
}

checkpoint_arrays saved_checkpoints(const job *j) {
    const recurrence r = describe_recurrence(j);
    return checkpoints_in(j, &r, view_start(&j->saved));
}

/* It numbers the chunks as the backward pass does. */
static job chunked_forward(const job *j, const recurrence *r) {
    job forward = forward_of(j);
    *(r->delta_rule ? &forward.args.gated_delta.algorithm : &forward.args.ssd.algorithm) =
        LR_ALGORITHM_CHUNKED;
    forward.act = is_tf32x3_backward(j, r) ? LR_F32 : j->act;
    return forward;
}

static plan plan_forward(const job *forward) {
    plan p = {0};
    (forward->op->id == OP_ssd ? plan_ssd_pass : plan_delta_pass)(forward, &p);
    return p;
}

static schedule find_schedule(const job *j, const recurrence *r) {
    const job forward = chunked_forward(j, r);
    const int64_t chunks = job_chunk_bound(j, TILE_CHUNK, 1);
    if (is_tf32x3_backward(j, r))
        return (schedule){.chunk_tokens = chunks ? TILE_CHUNK : 0,
                          .shortest = 1,
                          .chunk_bound = chunks,
                          .costs.multiprocessors =
                              ((const cuda_device *)j->device)->multiprocessors};
    return r->delta_rule ? delta_schedule(&forward) : ssd_schedule(&forward);
}

/* A block of `gradients` spends about a head's time on what it does once. */
static int32_t count_shares(int64_t blocks, int64_t group, int64_t multiprocessors) {
    int64_t best = 1;
    int64_t best_time = INT64_MAX;
    for (int64_t shares = 1; shares <= group && shares * blocks <= MOST_WAVES * multiprocessors;
         shares++) {
        const int64_t time =
            ceil_div(shares * blocks, multiprocessors) * (ceil_div(group, shares) + 1);
        if (time < best_time) {
            best = shares;
            best_time = time;
        }
    }
    return (int32_t)best;
}

static recurrence_views make_views(const recurrence_tensors *t) {
    return (recurrence_views){
        make_view(&t->q),         make_view(&t->k),        make_view(&t->v),
        make_view(&t->out),       make_view(&t->state_in), make_view(&t->state_out),
        make_view(&t->log_decay), make_view(&t->beta),     make_view(&t->A),
        make_view(&t->dt_bias),   make_view(&t->D),        make_view(&t->z)};
}

/* Whether the l2 norm is left to `finish`, which has whole rows and takes more care. */
static bool finishes_norm(const recurrence_call *c) {
    return c->l2norm && (c->slabs > 1 || c->key_dim == 1);
}

static bool needs_checkpoints(const recurrence *r) {
    return r->wants_keys || r->wants_gates;
}

recurrence_call describe_recurrence_call(const job *j, const recurrence *r) {
    const cuda_device *d = (const cuda_device *)j->device;
    recurrence_call c = {
        .args = make_views(&r->args),
        .grads = make_views(&r->grads),
        .work = find_schedule(j, r),
        .batch = j->size.of[BATCH],
        .heads = r->heads,
        .group = r->group,
        .key_dim = r->key_dim,
        .value_dim = r->value_dim,
        .keys = (int32_t)double_up(r->key_dim, MIN_TILE_KEYS),
        .summary_columns = (int32_t)round_up(r->value_dim, RECURRENCE_STATE_PASS_COLUMNS),
        .slabs = (int32_t)ceil_div(r->key_dim, is_tf32x3_backward(j, r) ? RECURRENCE_TF32X3_SLAB
                                                                        : RECURRENCE_SLAB),
        .shared_bytes = d->block_shared_bytes,
        .scale = r->scale,
        .dt_min = r->dt_min,
        .dt_max = r->dt_max,
        .tf32x3 = is_tf32x3_backward(j, r),
        .delta_rule = r->delta_rule,
        .l2norm = r->l2norm,
        .softplus = r->softplus,
        .sums_skips = r->grads.D.dtype && !r->args.z.dtype && needs_checkpoints(r),
        .sm90a_gradients = d->sm90a && !is_tf32x3_backward(j, r),
    };
    c.sm90a_state_pass = c.sm90a_gradients && c.keys == SM90A_KEYS;
    const int64_t blocks = capped_product(c.work.chunk_bound, (int64_t)c.heads / c.group * c.slabs);
    c.shares = blocks ? count_shares(blocks, c.group, d->multiprocessors) : 1;
    c.in_parts = c.shares > 1 || finishes_norm(&c);
    const int64_t head = c.keys * (c.summary_columns + max64(c.keys, c.summary_columns));
    c.summaries = (view){.strides = {c.heads * head, head, 1, c.keys},
                         .rows = c.work.costs.most_summaries,
                         .dtype = LR_F32,
                         .alignment = 16};
    return c;
}

/* Of dq, and as many of dk. Shares fall as a call grows, so this is the most that a smaller has. */
static int64_t key_part_floats(const job *j, const recurrence_call *c) {
    const int64_t rows = j->size.of[BATCH] * j->size.of[TIME] * (c->heads / c->group);
    const int64_t most_shared =
        (int64_t)MOST_WAVES * TILE_CHUNK * ((const cuda_device *)j->device)->multiprocessors;
    return c->key_dim * max64(finishes_norm(c) ? rows : 0,
                              c->group > 1 ? min64(rows * c->group, most_shared) : 0);
}

/* A gradient of the output that f16 may not hold stays f32, for the range check and the fallback.
 */
static bool narrows_gradient(const job *j, const recurrence *r) {
    return !is_tf32x3_backward(j, r) && j->act == LR_F16 && r->grads.out.dtype &&
           r->grads.out.dtype != LR_F16;
}

void plan_recurrence_backward(const job *j, plan *p) {
    const recurrence r = describe_recurrence(j);
    const recurrence_call c = describe_recurrence_call(j, &r);
    const job forward = chunked_forward(j, &r);
    const checkpoints_size size = measure_checkpoints(j, &r);
    const int64_t heads = capped_product(c.work.chunk_bound, c.heads);
    p->name = chunked_name(is_tf32x3_backward(j, &r), c.sm90a_gradients);
    p->skips_empty = true;
    plan_dense_rows(j, forward.act, p);
    plan_schedule(j, &c.work, p);
    p->region[GATES] = plan_reserve(p, heads, RECURRENCE_GATES_BYTES);
    p->region[INTRA_RESULTS] = plan_reserve(
        p, heads,
        is_tf32x3_backward(j, &r) ? TILE_CHUNK / TF32X3_CHUNK * RECURRENCE_TF32X3_INTRA_BYTES
                                  : RECURRENCE_INTRA_BYTES);
    p->region[LOW_TERMS] = plan_reserve(p, r.delta_rule && !is_tf32x3_backward(j, &r) ? heads : 0,
                                        RECURRENCE_LOW_TERMS_BYTES);
    p->region[D_STATES] = plan_reserve(p, needs_checkpoints(&r), size.states);
    p->region[W] = plan_reserve(p, needs_checkpoints(&r) && r.delta_rule, size.tokens);
    p->region[SUMMARIES] =
        plan_reserve(p, c.summaries.rows * c.summaries.strides[0], sizeof(float));
    p->region[SUMMARY_DECAYS] = plan_reserve(p, c.summaries.rows * c.heads, sizeof(float));
    p->region[GATE_TERMS] = plan_reserve(p, heads, (int64_t)c.slabs * RECURRENCE_TERMS_BYTES);
    p->region[HEAD_SUMS] = plan_reserve(p, heads, 2 * sizeof(float));
    p->region[SKIP_SUMS] = plan_reserve(p, r.grads.D.dtype ? heads + c.heads : 0,
                                        c.value_dim * (int64_t)sizeof(float));
    p->region[KEY_PARTS] =
        plan_reserve(p, r.wants_keys ? key_part_floats(j, &c) : 0, 2 * sizeof(float));

    /* The forward pass runs first, in the room of all those. */
    p->workspace_bytes = max64(p->workspace_bytes, plan_forward(&forward).workspace_bytes);
    p->region[CHECKPOINTS] =
        plan_reserve(p, needs_checkpoints(&r) && !p->saved_bytes, checkpoints_bytes(j, &r));
    p->region[UNGATED] = plan_reserve(p, lr_tensor_elements(&r.args.z), float_size(forward.act));
    p->region[NARROWED] = plan_reserve(
        p, narrows_gradient(j, &r) ? lr_tensor_elements(&r.args.v) : 0, float_size(LR_F16));
}

static lr_tensor dense_at(void *data, int32_t dtype, const int64_t *shape) {
    lr_tensor tensor = view_dense(LR_MEMORY_CUDA, dtype, 4, shape);
    tensor.data = data;
    return tensor;
}

static cudaError_t recompute(const job *j, const plan *p, const recurrence *r, range_check check,
                             recurrence_call *c) {
    job forward = chunked_forward(j, r);
    const lr_tensor ungated = dense_at(job_region(j, p, UNGATED), forward.act, r->args.v.shape);
    c->checkpoints = checkpoints_in(
        j, r, p->saved_bytes ? view_start(&j->saved) : job_region(j, p, CHECKPOINTS));
    if (r->args.z.dtype)
        c->args.out = make_view(&ungated);
    if (r->grads.z.dtype)
        forward.args.ssd.out = ungated;
    if (needs_checkpoints(r) && !is_tf32x3_backward(j, r) && (j->recomputes || !p->saved_bytes))
        forward.saved.data = c->checkpoints.states;
    if (!forward.saved.data && !r->grads.z.dtype)
        return cudaSuccess;
    const plan own = plan_forward(&forward);
    return (r->delta_rule ? enqueue_delta_forms : enqueue_ssd_forms)(
        &forward, &own, check.is_fallback ? check : (range_check){0});
}

static void place_arrays(const job *j, const plan *p, const recurrence *r, recurrence_call *c) {
    c->gates = job_region(j, p, GATES);
    c->intra_results = job_region(j, p, INTRA_RESULTS);
    c->low_terms = job_region(j, p, LOW_TERMS);
    c->d_states = needs_checkpoints(r) ? job_region(j, p, D_STATES) : NULL;
    c->w = needs_checkpoints(r) && r->delta_rule ? job_region(j, p, W) : NULL;
    c->summaries.data = job_region(j, p, SUMMARIES);
    c->summary_decays = job_region(j, p, SUMMARY_DECAYS);
    c->gate_terms = job_region(j, p, GATE_TERMS);
    c->head_sums = job_region(j, p, HEAD_SUMS);
    c->skip_sums = job_region(j, p, SKIP_SUMS);
    const int64_t *shape = r->args.k.shape;
    for (int i = 0; i < 2; i++) {
        const lr_tensor parts =
            dense_at((float *)job_region(j, p, KEY_PARTS) + i * key_part_floats(j, c), LR_F32,
                     (int64_t[]){c->shares * shape[0], shape[1], shape[2], shape[3]});
        c->key_parts[i] = i ? c->grads.k : c->grads.q;
        if (c->in_parts && c->key_parts[i].data)
            c->key_parts[i] = make_view(&parts);
    }
}

/* The summaries are in the order of the walk, so the forward pass's chains serve. */
static cudaError_t enqueue_carry(const recurrence_call *c, cudaStream_t stream) {
    if (c->delta_rule)
        return launch_delta_carry(&(delta_call){.sequences = c->sequences,
                                                .work = c->work,
                                                .summaries = c->summaries,
                                                .heads = c->heads,
                                                .keys = c->keys,
                                                .summary_columns = c->summary_columns},
                                  stream);
    return launch_ssd_carry(&(ssd_call){.sequences = c->sequences,
                                        .work = c->work,
                                        .summaries = c->summaries,
                                        .summary_decays = c->summary_decays,
                                        .heads = c->heads,
                                        .keys = c->keys,
                                        .summary_columns = c->summary_columns},
                            stream);
}

static cudaError_t enqueue_state_pass(const recurrence_call *c, cudaStream_t stream) {
    if (c->tf32x3)
        return launch_recurrence_tf32x3(c, stream);
    cudaError_t (*const state_pass)(const recurrence_call *, bool, cudaStream_t) =
        c->sm90a_state_pass ? launch_recurrence_state_pass_sm90a : launch_recurrence_state_pass;
    CUDA_TRY(launch_recurrence_intra(c, stream));
    if (c->work.costs.most_summaries) {
        CUDA_TRY((c->delta_rule ? state_pass : launch_recurrence_state_pass)(c, true, stream));
        CUDA_TRY(enqueue_carry(c, stream));
    }
    return state_pass(c, false, stream);
}

static cudaError_t enqueue_chunks(const recurrence *r, recurrence_call *c, cudaStream_t stream) {
    if (r->args.z.dtype || (r->grads.D.dtype && !c->sums_skips))
        CUDA_TRY(launch_ssd_gate_backward(c, stream));
    if (r->args.z.dtype)
        c->grads.out = c->args.out;
    if (needs_checkpoints(r) || r->grads.v.dtype || r->grads.state_in.dtype)
        CUDA_TRY(enqueue_state_pass(c, stream));
    if (needs_checkpoints(r))
        CUDA_TRY(c->sm90a_gradients ? launch_recurrence_gradients_sm90a(c, stream)
                                    : launch_recurrence_gradients(c, stream));
    if (r->wants_keys && c->in_parts)
        CUDA_TRY(launch_finish_keys(c, stream));
    return r->wants_gates ? launch_finish_gates(c, stream) : cudaSuccess;
}

/* A D without columns takes two folds, as one would have too few blocks for so many parts. */
static cudaError_t sum_parameters(const recurrence *r, const recurrence_call *c,
                                  cudaStream_t stream) {
    const int64_t chunks = c->work.chunk_bound;
    const int64_t columns = (int64_t)c->heads * c->value_dim;
    float *by_column = c->skip_sums + chunks * columns;
    const bool shared = r->grads.D.rank == 1;
    partial_sums sums[] = {
        parameter_partials(&r->grads.A, c->head_sums, chunks, c->heads),
        parameter_partials(&r->grads.dt_bias, c->head_sums + chunks * c->heads, chunks, c->heads),
        matrix_partials(shared ? (view){(char *)by_column, {1, c->heads}, .dtype = LR_F32}
                               : c->grads.D,
                        c->heads, c->value_dim, c->skip_sums, chunks),
        parameter_partials(&r->grads.D, by_column, c->value_dim, c->heads),
    };
    for (int i = 0; i < COUNT_OF(sums) - !shared; i++) {
        sums[i].condition = c->work.condition;
        CUDA_TRY(launch_partial_sums(&sums[i], stream));
    }
    return cudaSuccess;
}

static cudaError_t narrow_gradient(const job *j, const plan *p, const recurrence *r,
                                   recurrence_call *c) {
    const lr_tensor narrowed = dense_at(job_region(j, p, NARROWED), LR_F16, r->args.v.shape);
    c->grads.out = make_view(&narrowed);
    return launch_copy(&narrowed, &r->grads.out, j->queue);
}

cudaError_t enqueue_recurrence_backward(const job *j, const plan *p, range_check check) {
    const recurrence r = describe_recurrence(j);
    recurrence_call c = describe_recurrence_call(j, &r);
    if (check.is_fallback)
        c.work.condition = (condition){check.exceeded, true};
    if (c.work.chunk_bound)
        CUDA_TRY(recompute(j, p, &r, check, &c));
    place_arrays(j, p, &r, &c);
    c.sequences = place_schedule(j, p, &c.work);
    CUDA_TRY(enqueue_schedule(j, &c.sequences, &c.work));
    if (c.work.chunk_bound) {
        recurrence_call changed = c;
        if (narrows_gradient(j, &r))
            CUDA_TRY(narrow_gradient(j, p, &r, &changed));
        CUDA_TRY(enqueue_chunks(&r, &changed, j->queue));
        CUDA_TRY(enqueue_range_check(j, check, &c));
    }
    return sum_parameters(&r, &c, j->queue);
}
