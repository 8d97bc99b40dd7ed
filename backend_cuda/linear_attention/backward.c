#include "backend_cuda/linear_attention/backward.h"

#include "backend_cuda/common/copy.h"
#include "backend_cuda/common/partial_sums.h"
#include "backend_cuda/linear_attention/checkpoints.h"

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

typedef struct backward_variant {
    const char *name;
    attention_launcher *intra;
    attention_launcher *reduce;
    attention_launcher *state_pass;
    attention_launcher *gradients;
    bool sm90a_state_pass;
} backward_variant;

static const backward_variant *choose_variant(const job *j, const recurrence *r) {
    enum { TF32X3, SM80, SM90A_GRADIENTS, SM90A_SSD, SM90A_DELTA };
    /* clang-format off */
    static const backward_variant variants[] = {
        [TF32X3] = {"chunked, at f32 accuracy", launch_backward_tf32x3_intra, NULL,
                    launch_backward_tf32x3_state_pass, launch_backward_gradients, false},
        [SM80] = {"chunked", launch_backward_intra, launch_backward_reduce,
                  launch_backward_state_pass, launch_backward_gradients, false},
        [SM90A_GRADIENTS] = {"chunked, on sm_90a", launch_backward_intra, launch_backward_reduce,
                             launch_backward_state_pass, launch_backward_gradients_sm90a, false},
        [SM90A_SSD] = {"chunked, on sm_90a", launch_backward_intra, launch_backward_reduce,
                       launch_backward_state_pass_sm90a, launch_backward_gradients_sm90a, true},
        [SM90A_DELTA] = {"chunked, on sm_90a", launch_backward_intra, launch_backward_reduce_sm90a,
                         launch_backward_state_pass_sm90a, launch_backward_gradients_sm90a, true},
    };
    /* clang-format on */
    if (is_tf32x3_backward(j, r))
        return &variants[TF32X3];
    if (!device_of(j)->sm90a)
        return &variants[SM80];
    if (padded_keys(r) != SM90A_BACKWARD_KEYS)
        return &variants[SM90A_GRADIENTS];
    return &variants[r->delta_rule ? SM90A_DELTA : SM90A_SSD];
}

/* ---- Planning ---- */

/* Up to this many waves of the gradient kernel, dividing a group's heads evens the waves out. */
enum { MOST_WAVES = 2 };

/* Returns the forward job whose chunks are numbered as the backward pass's are. */
static job chunked_forward(const job *j, const recurrence *r) {
    job forward = forward_of(j, LR_ALGORITHM_CHUNKED);
    forward.act = is_tf32x3_backward(j, r) ? LR_F32 : j->act;
    return forward;
}

/* It is planned with the caller's gate, so that it takes the kernels that would fill `saved`. */
static job planned_forward(const job *j, const recurrence *r) {
    job forward = chunked_forward(j, r);
    if (r->args.z.dtype)
        forward.args.ssd.z = r->args.z;
    return forward;
}

/* The 16-bit kernels split time by the forward pass's rule. The 3xTF32 ones do not split it. */
static schedule choose_schedule(const job *j, const recurrence *r, const job *forward) {
    if (!is_tf32x3_backward(j, r)) {
        const recurrence forwards = describe_recurrence(forward);
        return choose_general(forward, &forwards).work;
    }
    const int64_t chunks = job_chunk_bound(j, TILE_CHUNK, 1);
    return (schedule){.chunk_tokens = chunks ? TILE_CHUNK : 0,
                      .shortest = 1,
                      .chunk_bound = chunks,
                      .costs.multiprocessors = device_of(j)->multiprocessors};
}

/* Chooses how many blocks of the gradient kernel divide a group's heads. Each block spends about
 * one head's time on the work that it does only once. */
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

/* Returns whether the l2 norm's gradient is left to the finish kernel. That one sees whole rows,
 * and handles the cancellation in a row of one element. */
static bool finishes_norm(const recurrence *r, const backward_plan *b) {
    return r->l2norm && (b->slabs > 1 || r->key_dim == 1);
}

/* Without a gate, D's gradient comes from the gradient kernel. */
static bool sums_skips(const recurrence *r) {
    return r->grads.D.dtype && !r->args.z.dtype;
}

static bool needs_checkpoints(const recurrence *r) {
    return r->wants_keys || r->wants_gates || sums_skips(r);
}

/* Returns the floats in the parts of dq, which are as many as those of dk. The number of shares
 * falls as a call grows, so this is the most that any smaller call needs. */
static int64_t key_part_floats(const job *j, const recurrence *r, const backward_plan *b) {
    const int64_t rows = j->size.of[BATCH] * j->size.of[TIME] * (r->heads / r->group);
    const int64_t most_shared = (int64_t)MOST_WAVES * TILE_CHUNK * device_of(j)->multiprocessors;
    return r->key_dim * max64(finishes_norm(r, b) ? rows : 0,
                              r->group > 1 ? min64(rows * r->group, most_shared) : 0);
}

/* A grads.out that f16 may not hold stays f32 for the range check and the fallback, so the f16
 * kernels need a narrowed copy. */
static bool narrows_gradient(const job *j, const recurrence *r) {
    return !is_tf32x3_backward(j, r) && j->act == LR_F16 && r->grads.out.dtype &&
           r->grads.out.dtype != LR_F16;
}

static int32_t summary_columns(const recurrence *r) {
    return (int32_t)round_up(r->value_dim, BACKWARD_STATE_PASS_COLUMNS);
}

static bool has_bf16_pieces(const lr_tensor *tensor) {
    return tensor->dtype == LR_BF16 && make_view(tensor).alignment == 16;
}

static bool can_fuse(const job *j, const recurrence *r, const backward_plan *b) {
    return r->delta_rule && b->variant->sm90a_state_pass && b->shares == 1 && j->act == LR_BF16 &&
           r->value_dim == FUSED_BACKWARD_COLUMNS && r->wants_keys && has_bf16_pieces(&r->args.v) &&
           (!r->grads.v.dtype || has_bf16_pieces(&r->grads.v));
}

/* The fused kernel saves a quarter of the time, but a block of it takes a sequence for a whole
 * group of heads. Returns the groups if such blocks can fill the device, and otherwise 0. With
 * packed sequences they only may, and the schedule kernel decides by the lengths. */
static int64_t count_fused_groups(const job *j, const recurrence *r, const backward_plan *b) {
    const int64_t groups = r->heads / r->group;
    const int64_t count = min64(job_sequence_bound(j, 1), INT16_MAX); /* which fills any device */
    if (!can_fuse(j, r, b))
        return 0;
    if (j->sequences.offsets->dtype && count * groups > b->work.costs.multiprocessors)
        return groups;
    return groups_fill_device(&b->work.costs, groups, count, 1) ? groups : 0;
}

/* Context parallel asks for this. The split reduction and carry propagation then suffice. */
static bool wants_only_first_states(const job *j, const recurrence *r) {
    return r->delta_rule && j->act == LR_BF16 && r->grads.state_in.dtype && !r->grads.v.dtype &&
           !needs_checkpoints(r);
}

static void reserve_arrays(const job *j, const recurrence *r, const backward_plan *b, plan *p) {
    const bool tf32x3 = is_tf32x3_backward(j, r);
    const checkpoint_sizes size = measure_checkpoints(j, r);
    const view summaries = summaries_view(r, &b->work, summary_columns(r));
    const int64_t heads = capped_product(b->work.chunk_bound, r->heads);
    p->region[GATES] = plan_reserve(p, heads, BACKWARD_GATES_BYTES);
    p->region[INTRA_RESULTS] = plan_reserve(
        p, heads, tf32x3 ? TILE_CHUNK / TF32X3_CHUNK * TF32X3_INTRA_BYTES : BACKWARD_INTRA_BYTES);
    p->region[LOW_TERMS] =
        plan_reserve(p, r->delta_rule && !tf32x3 ? heads : 0, BACKWARD_LOW_TERMS_BYTES);
    p->region[D_STATES] = plan_reserve(p, needs_checkpoints(r), size.state_bytes);
    p->region[W] = plan_reserve(p, needs_checkpoints(r), size.token_bytes);
    p->region[SUMMARIES] = plan_reserve(p, summaries.rows * summaries.strides[0], sizeof(float));
    p->region[SUMMARY_DECAYS] = plan_reserve(p, summaries.rows * r->heads, sizeof(float));
    p->region[GATE_TERMS] = plan_reserve(p, heads, (int64_t)b->slabs * BACKWARD_TERMS_BYTES);
    p->region[HEAD_SUMS] = plan_reserve(p, heads, 2 * sizeof(float));
    p->region[SKIP_SUMS] = plan_reserve(p, r->grads.D.dtype ? heads + r->heads : 0,
                                        r->value_dim * (int64_t)sizeof(float));
    p->region[KEY_PARTS] =
        plan_reserve(p, r->wants_keys ? key_part_floats(j, r, b) : 0, 2 * sizeof(float));
}

backward_plan plan_backward(const job *j, plan *p) {
    const recurrence r = describe_recurrence(j);
    const job forward = planned_forward(j, &r);
    const blocking as_called = choose_general(j, &r);
    p->saved_bytes = saved_checkpoint_bytes(j, &r, &as_called.work);
    backward_plan b = {
        .variant = choose_variant(j, &r),
        .work = choose_schedule(j, &r, &forward),
        .slabs = (int32_t)ceil_div(r.key_dim, is_tf32x3_backward(j, &r) ? BACKWARD_TF32X3_SLAB
                                                                        : BACKWARD_SLAB),
        .uses_saved = p->saved_bytes,
    };
    const int64_t blocks = capped_product(b.work.chunk_bound, (int64_t)r.heads / r.group * b.slabs);
    b.shares = blocks ? count_shares(blocks, r.group, device_of(j)->multiprocessors) : 1;
    b.work.groups = count_fused_groups(j, &r, &b);
    p->skips_empty = !j->sequences.offsets->dtype;
    plan_dense_rows(j, forward.act, p);
    plan_schedule(j, &b.work, p);
    reserve_arrays(j, &r, &b, p);
    p->name = !b.work.groups                ? b.variant->name
              : j->sequences.offsets->dtype ? "chunked, on sm_90a, fused if the lengths suit"
                                            : "chunked, fused on sm_90a";
    if (wants_only_first_states(j, &r) && split_for_first_states(j, &b.work))
        p->name = "split reduction";
    else
        split_rows(j, &b.work);

    /* The forward pass runs first, so it shares the room of those arrays. What it writes for the
     * backward pass comes after them. */
    plan recompute = {0};
    b.recompute = plan_forward(&forward, &recompute);
    p->workspace_bytes = max64(p->workspace_bytes, recompute.workspace_bytes);
    const checkpoint_sizes size = measure_checkpoints(j, &r);
    p->region[CHECKPOINTS] = plan_reserve(p, needs_checkpoints(&r) && !b.uses_saved,
                                          size.state_bytes + size.token_bytes);
    p->region[UNGATED] = plan_reserve(p, lr_tensor_elements(&r.args.z), float_bytes(forward.act));
    p->region[NARROWED] = plan_reserve(
        p, narrows_gradient(j, &r) ? lr_tensor_elements(&r.args.v) : 0, float_bytes(LR_F16));
    memcpy(b.region, p->region, sizeof b.region);
    return b;
}

/* ---- Running ---- */

static lr_tensor dense_at(void *data, int32_t dtype, const int64_t *shape) {
    lr_tensor tensor = view_dense(LR_MEMORY_CUDA, dtype, 4, shape);
    tensor.data = data;
    return tensor;
}

/* Runs the forward pass for whatever the backward pass lacks: checkpoints, or the output before
 * ssd's gate. The 3xTF32 state pass makes its own checkpoints. */
static cudaError_t recompute(const job *j, const backward_plan *b, const recurrence *r,
                             range_check check, attention_call *c) {
    job forward = chunked_forward(j, r);
    const lr_tensor ungated =
        dense_at(workspace_at(j, b->region[UNGATED]), forward.act, r->args.v.shape);
    c->checkpoints = checkpoints_in(
        j, r, b->uses_saved ? view_start(&j->saved) : workspace_at(j, b->region[CHECKPOINTS]));
    if (r->args.z.dtype)
        c->args.out = make_view(&ungated);
    if (r->grads.z.dtype)
        forward.args.ssd.out = ungated;
    if (needs_checkpoints(r) && !c->tf32x3 &&
        (j->recomputes || !b->uses_saved || only_decodes(j, r)))
        forward.saved.data = c->checkpoints.states;
    if (!forward.saved.data && !r->grads.z.dtype)
        return cudaSuccess;
    return enqueue_forward(&forward, &b->recompute, check.is_fallback ? check : (range_check){0});
}

static attention_call describe_backward_call(const job *j, const backward_plan *b,
                                             const recurrence *r) {
    attention_call c = describe_call(j, r);
    c.work = b->work;
    c.sequences = place_schedule(j, b->region, &c.work);
    c.sm90a_state_pass = b->variant->sm90a_state_pass;
    c.summary_columns = summary_columns(r);
    c.shared_bytes = device_of(j)->block_shared_bytes;
    c.slabs = b->slabs;
    c.shares = b->shares;
    c.tf32x3 = is_tf32x3_backward(j, r);
    c.in_parts = b->shares > 1 || finishes_norm(r, b);
    c.sums_skips = sums_skips(r);

    c.gates = workspace_at(j, b->region[GATES]);
    c.intra_results = workspace_at(j, b->region[INTRA_RESULTS]);
    c.low_terms = workspace_at(j, b->region[LOW_TERMS]);
    c.d_states = needs_checkpoints(r) ? workspace_at(j, b->region[D_STATES]) : NULL;
    c.w = needs_checkpoints(r) && r->delta_rule ? workspace_at(j, b->region[W]) : NULL;
    c.summaries = summaries_view(r, &b->work, c.summary_columns);
    c.summaries.data = workspace_at(j, b->region[SUMMARIES]);
    c.summary_decays = workspace_at(j, b->region[SUMMARY_DECAYS]);
    c.gate_terms = workspace_at(j, b->region[GATE_TERMS]);
    c.head_sums = workspace_at(j, b->region[HEAD_SUMS]);
    c.skip_sums = workspace_at(j, b->region[SKIP_SUMS]);

    const int64_t *shape = r->args.k.shape;
    float *key_parts = workspace_at(j, b->region[KEY_PARTS]);
    for (int i = 0; i < 2; i++) {
        const lr_tensor parts =
            dense_at(key_parts + i * key_part_floats(j, r, b), LR_F32,
                     (int64_t[]){c.shares * shape[0], shape[1], shape[2], shape[3]});
        c.key_parts[i] = i ? c.grads.k : c.grads.q;
        if (c.in_parts && c.key_parts[i].data)
            c.key_parts[i] = make_view(&parts);
    }
    return c;
}

/* The state pass and the gradients. Packed sequences that may be fused launch both ways, of which
 * one does nothing. Only bf16 is fused, so the call has no other condition. */
static cudaError_t enqueue_gradients(const job *j, const backward_variant *v, const recurrence *r,
                                     attention_call c) {
    if (c.work.groups && !c.sequences.bounds)
        return launch_backward_fused_sm90a(&c, j->queue);
    if (c.work.groups) {
        c.work.condition = (condition){&c.work.counts->filled, true};
        CUDA_TRY(launch_backward_fused_sm90a(&c, j->queue));
        c.work.condition.wanted = false;
    }
    CUDA_TRY(v->state_pass(&c, j->queue));
    return needs_checkpoints(r) ? v->gradients(&c, j->queue) : cudaSuccess;
}

/* Takes a copy of the call, since some of these kernels replace grads.out. */
static cudaError_t enqueue_chunks(const job *j, const backward_plan *b, const recurrence *r,
                                  attention_call c) {
    const backward_variant *v = b->variant;
    if (narrows_gradient(j, r)) {
        const lr_tensor narrowed =
            dense_at(workspace_at(j, b->region[NARROWED]), LR_F16, r->args.v.shape);
        c.grads.out = make_view(&narrowed);
        CUDA_TRY(launch_copy(&narrowed, &r->grads.out, j->queue));
    }
    if (r->args.z.dtype) {
        CUDA_TRY(launch_backward_epilogue(&c, j->queue));
        c.grads.out = c.args.out;
    }
    if (needs_checkpoints(r) || r->grads.v.dtype || r->grads.state_in.dtype) {
        CUDA_TRY(v->intra(&c, j->queue));
        CUDA_TRY(enqueue_split(&c, v->reduce, j->queue));
        if (!c.work.summarises)
            CUDA_TRY(enqueue_gradients(j, v, r, c));
    }
    if (r->wants_keys && c.in_parts)
        CUDA_TRY(launch_finish_keys(&c, j->queue));
    return r->wants_gates ? launch_finish_gates(&c, j->queue) : cudaSuccess;
}

/* A D without columns is summed in two launches, as one would have too few blocks for so many
 * parts. */
static cudaError_t sum_parameters(const recurrence *r, const attention_call *c,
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
    };
    for (int i = 0; i < COUNT_OF(sums); i++)
        sums[i].condition = c->work.condition;
    CUDA_TRY(launch_partial_sums(sums, COUNT_OF(sums), stream));
    partial_sums over_columns = parameter_partials(&r->grads.D, by_column, c->value_dim, c->heads);
    over_columns.condition = c->work.condition;
    return shared ? launch_partial_sums(&over_columns, 1, stream) : cudaSuccess;
}

cudaError_t enqueue_backward(const job *j, const backward_plan *b, range_check check) {
    const recurrence r = describe_recurrence(j);
    attention_call c = describe_backward_call(j, b, &r);
    if (check.is_fallback)
        c.work.condition = (condition){check.exceeded, true};
    if (c.work.chunk_bound)
        CUDA_TRY(recompute(j, b, &r, check, &c));
    CUDA_TRY(enqueue_schedule(j, &c.sequences, &c.work));
    if (c.work.chunk_bound) {
        CUDA_TRY(enqueue_chunks(j, b, &r, c));
        CUDA_TRY(launch_range_check(&c, check, r.wants_gates, j->queue));
    }
    if (!check.is_fallback)
        CUDA_TRY(launch_pass_empty(&c, j->queue));
    return sum_parameters(&r, &c, j->queue);
}
