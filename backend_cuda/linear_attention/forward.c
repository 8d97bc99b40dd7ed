#include "backend_cuda/linear_attention/forward.h"

#include "backend_cuda/linear_attention/checkpoints.h"
#include "backend_cuda/linear_attention/passes.h"

enum { GRAMS = SCHEDULE_REGIONS, INTRA_RESULTS, SUMMARIES, SUMMARY_DECAYS, CARRIED };

view summaries_view(const recurrence *r, const schedule *work, int32_t summary_columns) {
    const int64_t keys = padded_keys(r);
    const int64_t head =
        keys * (summary_columns + max64(r->delta_rule ? keys : 0, summary_columns));
    return (view){.strides = {r->heads * head, head, 1, keys},
                  .rows = work->costs.most_summaries,
                  .dtype = LR_F32,
                  .alignment = 16};
}

static void reserve_chunks(const recurrence *r, const blocking *b, plan *p) {
    const int64_t chunks = b->work.chunk_bound;
    const view summaries = summaries_view(r, &b->work, b->summary_columns);
    p->region[GRAMS] =
        plan_reserve(p, chunks, (int64_t)r->heads / r->group * b->variant->gram_bytes);
    p->region[INTRA_RESULTS] = plan_reserve(p, chunks, (int64_t)r->heads * b->intra_bytes);
    p->region[SUMMARIES] = plan_reserve(p, summaries.rows * summaries.strides[0], sizeof(float));
    p->region[SUMMARY_DECAYS] =
        plan_reserve(p, r->delta_rule ? 0 : summaries.rows * r->heads, sizeof(float));
}

/* A decode step does without the chunked form's launches, which would usually have nothing to do.
 */
bool only_decodes(const job *j, const recurrence *r) {
    return r->algorithm == LR_ALGORITHM_AUTO && j->sequences.offsets->dtype && is_decode_step(j);
}

/* With `saved`, every sequence has chunks. Core withholds it from a call that has more sequences
 * than one round of its backward pass. */
static int64_t chunks_with_saved(const job *j) {
    return j->size.of[TIME] / TILE_CHUNK + min64(job_sequence_bound(j, 1), round_sequences(j));
}

forward_plan plan_forward(const job *j, plan *p) {
    const recurrence r = describe_recurrence(j);
    const blocking general = choose_general(j, &r);
    blocking room = general;
    p->saved_bytes = saved_checkpoint_bytes(j, &r, &general.work);
    if (p->saved_bytes && j->sequences.offsets->dtype)
        room.work.chunk_bound = max64(room.work.chunk_bound, chunks_with_saved(j));
    plan_dense_rows(j, j->act, p);
    plan_schedule(j, &room.work, p);
    if (general.variant)
        reserve_chunks(&r, &room, p);
    if (general.work.leaves_remainders)
        p->region[CARRIED] = plan_reserve(p, j->size.of[SEQUENCES], carried_state_bytes(&r));

    forward_plan f = {.blocks = {.work = {.shortest = INT64_MAX, .costs = general.work.costs}},
                      .may_take_tiles = general.work.chunk_tokens == TILE_CHUNK};
    if (!only_decodes(j, &r))
        f.blocks = fuse_if_faster(j, &r, &general);
    if (f.blocks.work.most_followers)
        f.blocks.work.costs.most_summaries = 0;
    split_rows(j, &f.blocks.work);
    p->name = f.blocks.variant ? f.blocks.variant->name : "recurrent";
    memcpy(f.region, p->region, sizeof f.region);
    return f;
}

/* A chain is never split in time, so a call that gains by splitting is faster in rounds. The range
 * check of f16, the 3xTF32 kernels, the keyed ones and those for the most keys know no chains. */
bool attention_can_chain(const job *j) {
    enum { FEWEST_BLOCK_COLUMNS = 16 };
    const recurrence r = describe_recurrence(j);
    if (r.algorithm == LR_ALGORITHM_RECURRENT)
        return true;
    blocking b = choose_general(j, &r);
    split_rows(j, &b.work);
    const int64_t segments = capped_product(j->size.of[SEQUENCES], j->size.of[SNAPSHOTS] + 1);
    const int64_t tiles = capped_product(segments + b.work.costs.multiprocessors + 1,
                                         r.heads * ceil_div(r.value_dim, FEWEST_BLOCK_COLUMNS));
    return j->act == LR_BF16 && !r.keyed && padded_keys(&r) < MAX_TILE_KEYS &&
           r.algorithm != LR_ALGORITHM_INVARIANT && !b.work.costs.most_summaries &&
           tiles < INT32_MAX;
}

cudaError_t enqueue_split(const attention_call *c, attention_launcher *reduce,
                          cudaStream_t stream) {
    if (!c->work.costs.most_summaries)
        return cudaSuccess;
    CUDA_TRY(reduce(c, stream));
    return (c->delta_rule ? launch_delta_carry : launch_ssd_carry)(c, stream);
}

static void place_chunks(const job *j, const recurrence *r, const forward_plan *f,
                         attention_call *c) {
    const blocking *b = &f->blocks;
    c->sm90a_state_pass = b->variant->sm90a;
    c->summary_columns = b->summary_columns;
    memcpy(c->shape_stages, b->shape_stages, sizeof c->shape_stages);
    c->stages = b->stages;
    c->columns = b->columns;
    c->shared_bytes = b->shared_bytes;
    c->sequence_bound = job_sequence_bound(j, b->work.shortest);
    c->checkpoints = checkpoints_in(j, r, view_start(&j->saved));
    c->grams = workspace_at(j, f->region[GRAMS]);
    c->intra_results = workspace_at(j, f->region[INTRA_RESULTS]);
    c->summaries = summaries_view(r, &b->work, b->summary_columns);
    c->summaries.data = workspace_at(j, f->region[SUMMARIES]);
    c->summary_decays = workspace_at(j, f->region[SUMMARY_DECAYS]);
}

static cudaError_t enqueue_chunks(const attention_call *c, const variant *v, cudaStream_t stream) {
    if (v->intra)
        CUDA_TRY(v->intra(c, stream));
    CUDA_TRY(enqueue_split(c, v->reduce, stream));
    return v->state_pass(c, stream);
}

static cudaError_t enqueue_decode(const attention_call *c, const snapshot_call *snapshots,
                                  cudaStream_t stream) {
    if (c->keyed)
        return launch_keyed_decode(c, snapshots, stream);
    if (!snapshots && suits_batch_decode(c))
        return launch_batch_decode(c, stream);
    return launch_decode(c, snapshots, stream);
}

/* The chunked kernels leave their states in the workspace, and the decode kernel takes them from
 * there through the remainders. */
static cudaError_t enqueue_with_remainders(const job *j, const recurrence *r, const forward_plan *f,
                                           attention_call *c) {
    if (c->sequences.bounds)
        CUDA_TRY(enqueue_decode(c, NULL, j->queue));
    const lr_tensor carried = carried_states(j, r, f->region[CARRIED]);
    attention_call rest = *c;
    rest.remainders = true;
    rest.args.state_in = c->args.state_out = make_view(&carried);
    rest.sequences.slots_in.data = c->sequences.slots_out.data = NULL;
    c->sequences.time = chunked_time(j, &c->work);
    CUDA_TRY(enqueue_chunks(c, f->blocks.variant, j->queue));
    return enqueue_decode(&rest, NULL, j->queue);
}

/* The decode kernel comes last, since it also takes what the chains leave of long sequences. */
static cudaError_t enqueue_with_snapshots(const job *j, const recurrence *r, const forward_plan *f,
                                          attention_call *c) {
    const snapshot_call snapshots = {make_tables(j, -1), make_view(&r->snapshot_pool)};
    if (f->blocks.variant) {
        place_chunks(j, r, f, c);
        CUDA_TRY(enqueue_chunks(c, f->blocks.variant, j->queue));
    }
    return c->sequences.count ? enqueue_decode(c, &snapshots, j->queue) : cudaSuccess;
}

cudaError_t enqueue_forward(const job *j, const forward_plan *f, range_check check) {
    const recurrence r = describe_recurrence(j);
    const variant *v = f->blocks.variant;
    attention_call c = describe_call(j, &r);
    c.work = f->blocks.work;
    c.sequences = place_schedule(j, f->region, &c.work);
    if (v == &small_variant) {
        place_chunks(j, &r, f, &c);
        return v->state_pass(&c, j->queue);
    }
    c.work.lists_short = v && c.sequences.bounds && j->saved.dtype;
    if (c.work.lists_short)
        c.work.chunk_bound = chunks_with_saved(j);
    CUDA_TRY(enqueue_schedule(j, &c.sequences, &c.work));
    if (r.snapshot_pool.dtype)
        return enqueue_with_snapshots(j, &r, f, &c);
    if (!v)
        return c.sequences.count ? enqueue_decode(&c, NULL, j->queue) : cudaSuccess;

    const bool has_short =
        c.sequences.bounds && !check.is_fallback && (c.work.shortest > 1 || c.args.state_out.dtype);
    place_chunks(j, &r, f, &c);
    if (c.work.leaves_remainders)
        return enqueue_with_remainders(j, &r, f, &c);
    CUDA_TRY(launch_range_check(&c, check, false, j->queue));
    c.work.condition = (condition){check.exceeded, check.is_fallback};
    c.decodes_beside = has_short && !c.work.lists_short && !check.exceeded;
    CUDA_TRY(enqueue_chunks(&c, v, j->queue));
    return has_short ? enqueue_decode(&c, NULL, j->queue) : cudaSuccess;
}

/* ---- Summaries of whole rows, by the kernels that split sequences in time ---- */

/* gated_linear's M is a matrix, which ssd's kernels do not write. */
bool attention_can_summarise(const job *j) {
    enum { MOST_BLOCKS = 65535 }; /* along the grids' axes of heads and of summaries */
    const recurrence r = describe_recurrence(j);
    const blocking b = choose_general(j, &r);
    return j->act == LR_BF16 && b.work.costs.reduction.slices && !r.unit_beta &&
           r.heads <= MOST_BLOCKS && j->size.of[BATCH] <= MOST_BLOCKS;
}

lr_status plan_attention_summary(const job *j, plan *p) {
    const recurrence r = describe_recurrence(j);
    forward_plan f = {.blocks = choose_general(j, &r)};
    split_for_summaries(j, &f.blocks.work);
    p->name = "split reduction";
    plan_dense_rows(j, j->act, p);
    reserve_chunks(&r, &f.blocks, p);
    memcpy(f.region, p->region, sizeof f.region);
    STORE_CHOICE(p, f);
    return LR_OK;
}

cudaError_t enqueue_attention_summary(const job *j, const plan *p) {
    const recurrence r = describe_recurrence(j);
    forward_plan f;
    LOAD_CHOICE(p, f);
    attention_call c = describe_call(j, &r);
    c.work = f.blocks.work;
    c.sequences = place_schedule(j, f.region, &c.work);
    place_chunks(j, &r, &f, &c);
    if (f.blocks.variant->intra)
        CUDA_TRY(f.blocks.variant->intra(&c, j->queue));
    return enqueue_split(&c, f.blocks.variant->reduce, j->queue);
}
