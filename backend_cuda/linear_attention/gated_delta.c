/* The gated delta rule on CUDA: chooses the forms, sizes the workspace and launches. */
#include "backend_cuda/linear_attention/gated_delta.h"

#include "backend_cuda/runtime/device.h"

enum { INTRA_RESULTS = SCHEDULE_REGIONS, SUMMARIES };

/* Recurrent steps that cost about as much as preparing and walking one chunk. */
enum { BREAK_EVEN = 12 };

enum { SUMMARY_MULTIPLE = 32 };

/* The chunked form's walks. The last is that on sm_90a, preparing its own chunks. */
typedef enum { ON_SM80, ON_SM90A, FUSED } state_pass_kind;

typedef struct {
    delta_call call; /* its sizes; no addresses yet */
    state_pass_kind kind;
    bool tf32x3;
    int state_pass_shared_bytes;
} layout;

static int stages_that_fit(const cuda_device *d, block_needs needs) {
    return (d->block_shared_bytes - STATIC_SHARED_BYTES - needs.other_bytes) / needs.stage_bytes;
}

/* Gives each shape as many stages as fit, and drops the wide one if it could not overlap loads. */
static void fit_state_pass(const cuda_device *d, layout *l) {
    delta_call *c = &l->call;
    for (int shape = 0; shape < SHAPES; shape++) {
        const block_needs needs = delta_state_pass_needs(c->keys, shape);
        const int stages = (int)min64(stages_that_fit(d, needs), DELTA_MAX_STAGES);
        if (shape == WIDE && stages < 2)
            break;
        c->stages[shape] = stages;
        c->work.costs.state_pass[shape] =
            (block_cost){(int32_t)ceil_div(c->value_dim, needs.columns), needs.chunk_us};
        l->state_pass_shared_bytes =
            (int)max64(l->state_pass_shared_bytes, needs.other_bytes + stages * needs.stage_bytes);
    }
}

static void fit_summaries(const job *j, delta_call *c) {
    const block_needs needs = delta_summary_needs(c->keys);
    if (stages_that_fit((const cuda_device *)j->device, needs) >= DELTA_SUMMARY_STAGES)
        allow_splits(j, &c->work,
                     (block_cost){(int32_t)ceil_div(c->summary_columns + c->keys, needs.columns),
                                  needs.chunk_us});
}

/* A warpgroup takes 64 columns, and a block has one or two. */
static void fit_sm90a(const job *j, bool fused, delta_call *c) {
    /* Up to 128 keys, a chunk's time is mostly latency and the values' bytes. */
    const float depth = c->keys == MAX_TILE_KEYS ? 1.7F : 1;
    block_cost *state_pass = c->work.costs.state_pass;
    state_pass[NARROW] =
        (block_cost){(int32_t)ceil_div(c->value_dim, 64), fused ? 2.6F : 1.1F * depth};
    state_pass[WIDE] =
        (block_cost){(int32_t)ceil_div(c->value_dim, 128), fused ? 2.9F : 2.15F * depth};
    if (!fused)
        allow_splits(
            j, &c->work,
            (block_cost){(int32_t)ceil_div(c->summary_columns + c->keys, 128), 1.15F * depth});
}

static bool is_tf32x3(const job *j) {
    return j->act == LR_F32 || j->size.of[KEY_DIM] > MAX_TILE_KEYS;
}

static layout lay_out_for(const job *j, state_pass_kind kind) {
    const lr_gated_delta_args *a = &j->args.gated_delta;
    const int64_t *size = j->size.of;
    layout l = {.kind = kind,
                .tf32x3 = is_tf32x3(j),
                .call = {
                    .heads = (int32_t)size[HEADS],
                    .group = (int32_t)(size[HEADS] / size[KEY_HEADS]),
                    .key_dim = (int32_t)size[KEY_DIM],
                    .value_dim = (int32_t)size[VALUE_DIM],
                    .keys = (int32_t)double_up(size[KEY_DIM], MIN_TILE_KEYS),
                    .summary_columns = (int32_t)round_up(size[VALUE_DIM], SUMMARY_MULTIPLE),
                    .scale = a->scale,
                    .l2norm = a->qk_l2norm,
                    .sm90a = kind != ON_SM80,
                    .work.shortest = shortest_chunked(a->algorithm, BREAK_EVEN),
                    .work.costs.heads = size[HEADS],
                    .work.costs.multiprocessors = ((const cuda_device *)j->device)->multiprocessors,
                }};
    if (!job_sequence_bound(j, l.call.work.shortest))
        return l;
    l.call.work.chunk_tokens = l.tf32x3 ? TF32X3_CHUNK : TILE_CHUNK;
    l.call.work.chunk_bound = job_chunk_bound(j, l.call.work.chunk_tokens, l.call.work.shortest);
    if (l.call.sm90a) {
        fit_sm90a(j, kind == FUSED, &l.call);
    } else if (!l.tf32x3) {
        fit_state_pass((const cuda_device *)j->device, &l);
        fit_summaries(j, &l.call);
    }
    return l;
}

static layout lay_out_unfused(const job *j) {
    const bool sm90a = ((const cuda_device *)j->device)->sm90a && !is_tf32x3(j);
    return lay_out_for(j, sm90a ? ON_SM90A : ON_SM80);
}

static float expected_us(const job *j, const layout *l) {
    const split_costs *p = &l->call.work.costs;
    const int64_t rows = j->size.of[BATCH];
    const int64_t chunks = ceil_div(j->size.of[TIME], TILE_CHUNK);
    const split_choice best = choose_split(p, rows * chunks, chunks);
    const float state_pass_us =
        total_us(p, best.shape, rows, ceil_div(chunks, best.segment_chunks), best.segment_chunks);
    const float intra_us = 3 + 1.6F * (float)(rows * chunks * p->heads) / (float)p->multiprocessors;
    return state_pass_us + (l->kind == FUSED ? 0 : intra_us);
}

/* The fused walk splits nothing, so it needs lengths that the host can see. */
static layout lay_out(const job *j) {
    const layout l = lay_out_unfused(j);
    if (l.kind == ON_SM80 || l.call.keys == MAX_TILE_KEYS || !l.call.work.chunk_tokens ||
        j->sequences.offsets->dtype)
        return l;
    const layout fused = lay_out_for(j, FUSED);
    return expected_us(j, &fused) < expected_us(j, &l) ? fused : l;
}

static view summaries_view(const delta_call *c) {
    const int64_t head =
        (int64_t)c->keys * (c->summary_columns + max64(c->keys, c->summary_columns));
    return (view){.strides = {c->heads * head, head, 1, c->keys},
                  .rows = c->work.costs.most_summaries,
                  .dtype = LR_F32,
                  .alignment = 16};
}

schedule delta_schedule(const job *j) {
    return lay_out_unfused(j).call.work;
}

void plan_delta_pass(const job *j, plan *p) {
    /* A fused walk uses less, but the workspace has to serve smaller calls too. */
    const layout l = lay_out_unfused(j);
    const schedule *work = &l.call.work;
    p->saved_bytes = saved_checkpoints_bytes(j, work);
    if (j->backward) {
        plan_recurrence_backward(j, p);
        return;
    }
    plan_dense_rows(j, j->act, p);
    plan_schedule(j, work, p);
    p->name = "recurrent";
    if (!work->chunk_tokens)
        return;
    if (!takes_only_steps(j, j->args.gated_delta.algorithm))
        p->name = lay_out(j).kind == FUSED ? "chunked, fused on sm_90a"
                                           : chunked_name(l.tf32x3, l.call.sm90a);
    const view summaries = summaries_view(&l.call);
    const int64_t intra_bytes = l.tf32x3 ? DELTA_TF32X3_INTRA_BYTES : DELTA_INTRA_BYTES;
    p->region[INTRA_RESULTS] = plan_reserve(p, work->chunk_bound, l.call.heads * intra_bytes);
    p->region[SUMMARIES] =
        plan_reserve(p, summaries.rows, summaries.strides[0] * (int64_t)sizeof(float));
}

static cudaError_t enqueue_chunked(const job *j, const layout *l, cudaStream_t stream) {
    const delta_call *c = &l->call;
    if (l->tf32x3)
        return launch_delta_tf32x3(c, job_sequence_bound(j, c->work.shortest), stream);
    if (l->kind == FUSED)
        return launch_delta_fused_sm90a(c, stream);
    CUDA_TRY(launch_delta_intra(c, stream));
    if (c->work.costs.most_summaries) {
        CUDA_TRY(c->sm90a ? launch_delta_state_pass_sm90a(c, true, stream)
                          : launch_delta_reduce(c, stream));
        CUDA_TRY(launch_delta_carry(c, stream));
    }
    return c->sm90a ? launch_delta_state_pass_sm90a(c, false, stream)
                    : launch_delta_state_pass(c, l->state_pass_shared_bytes, stream);
}

cudaError_t enqueue_delta_forms(const job *j, const plan *p, range_check check) {
    const lr_gated_delta_args *a = &j->args.gated_delta;
    layout l = lay_out(j);
    delta_call *c = &l.call;
    if (takes_only_steps(j, a->algorithm))
        c->work = (schedule){.shortest = INT64_MAX, .costs = c->work.costs};
    c->q = make_view(&a->q);
    c->k = make_view(&a->k);
    c->v = make_view(&a->v);
    c->log_decay = make_view(&a->log_decay);
    c->beta = make_view(&a->beta);
    c->out = make_view(&a->out);
    c->state_in = make_view(&a->state_in);
    c->state_out = make_view(&a->state_out);
    c->sequences = place_schedule(j, p, &c->work);

    CUDA_TRY(enqueue_schedule(j, &c->sequences, &c->work));
    if (!check.is_fallback && c->sequences.count && (a->seq_offsets.dtype || !c->work.chunk_tokens))
        CUDA_TRY(launch_delta_recurrent(c, j->queue));
    if (!c->work.chunk_tokens)
        return cudaSuccess;
    CUDA_TRY(guard_forward(j, check, &c->sequences, &c->work));
    c->checkpoints = saved_checkpoints(j);
    c->intra_results = job_region(j, p, INTRA_RESULTS);
    c->summaries = summaries_view(c);
    c->summaries.data = job_region(j, p, SUMMARIES);
    return enqueue_chunked(j, &l, j->queue);
}
