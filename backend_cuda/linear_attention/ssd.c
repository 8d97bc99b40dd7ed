/* The Mamba-2 scan on CUDA: chooses the forms, sizes the workspace and launches. */
#include "backend_cuda/linear_attention/ssd.h"

#include "backend_cuda/runtime/device.h"

enum { GRAMS = SCHEDULE_REGIONS, INTRA_RESULTS, SUMMARIES, SUMMARY_DECAYS };

/* Recurrent steps that cost about as much as preparing and walking one chunk. */
enum { BREAK_EVEN = 12 };

static bool is_tf32x3(const job *j) {
    return j->act == LR_F32 || j->size.of[STATE_DIM] > MAX_TILE_KEYS;
}

static void fit_stages(const cuda_device *d, ssd_call *c, int columns) {
    c->columns = columns;
    c->stages = SSD_MAX_STAGES;
    while (c->stages > 1 &&
           ssd_state_pass_shared_bytes(c) + STATIC_SHARED_BYTES > d->block_shared_bytes)
        c->stages--;
}

/* Blocks are wide unless that would waste columns, or leave no room to overlap loads. */
static void fit_state_pass(const job *j, ssd_call *c) {
    const cuda_device *d = (const cuda_device *)j->device;
    fit_stages(d, c, SSD_WIDE);
    if (c->head_dim <= SSD_NARROW || c->stages < 2)
        fit_stages(d, c, SSD_NARROW);
    const int32_t slices = (int32_t)ceil_div(c->head_dim, c->columns);
    const float chunk_us = 0.4F + 0.005F * (float)c->keys; /* on an H100 */
    c->summary_columns = slices * c->columns;
    c->work.costs.state_pass[NARROW] = (block_cost){slices, chunk_us};
    allow_splits(j, &c->work, (block_cost){slices, 0.4F * chunk_us});
}

static view keys_first(const lr_tensor *pool) {
    view v = make_view(pool);
    v.strides[2] = pool->strides[3];
    v.strides[3] = pool->strides[2];
    return v;
}

/* All but what lies in the workspace. */
static ssd_call describe_call(const job *j) {
    const lr_ssd_args *a = &j->args.ssd;
    const int64_t *size = j->size.of;
    ssd_call c = {
        .x = make_view(&a->x),
        .dt = make_view(&a->dt),
        .A = make_view(&a->A),
        .B = make_view(&a->B),
        .C = make_view(&a->C),
        .D = make_view(&a->D),
        .z = make_view(&a->z),
        .dt_bias = make_view(&a->dt_bias),
        .out = make_view(&a->out),
        .state_in = keys_first(&a->state_in),
        .state_out = keys_first(&a->state_out),
        .work.shortest = shortest_chunked(a->algorithm, BREAK_EVEN),
        .work.costs.heads = size[HEADS],
        .work.costs.multiprocessors = ((const cuda_device *)j->device)->multiprocessors,
        .heads = (int32_t)size[HEADS],
        .group = (int32_t)(size[HEADS] / size[GROUPS]),
        .head_dim = (int32_t)size[HEAD_DIM],
        .state_dim = (int32_t)size[STATE_DIM],
        .keys = (int32_t)double_up(size[STATE_DIM], MIN_TILE_KEYS),
        .dt_min = a->dt_min,
        .dt_max = a->dt_max,
        .softplus = a->dt_softplus,
    };
    if (!job_sequence_bound(j, c.work.shortest))
        return c;
    c.work.chunk_tokens = is_tf32x3(j) ? TF32X3_CHUNK : TILE_CHUNK;
    c.work.chunk_bound = job_chunk_bound(j, c.work.chunk_tokens, c.work.shortest);
    if (!is_tf32x3(j))
        fit_state_pass(j, &c);
    const int64_t head = (int64_t)2 * c.keys * c.summary_columns;
    c.summaries = (view){.strides = {c.heads * head, head, 1, c.keys},
                         .rows = c.work.costs.most_summaries,
                         .dtype = LR_F32,
                         .alignment = 16};
    return c;
}

schedule ssd_schedule(const job *j) {
    return describe_call(j).work;
}

void plan_ssd_pass(const job *j, plan *p) {
    const ssd_call c = describe_call(j);
    p->saved_bytes = saved_checkpoints_bytes(j, &c.work);
    if (j->backward) {
        plan_recurrence_backward(j, p);
        return;
    }
    const int64_t chunks = c.work.chunk_bound;
    const int64_t intra_bytes = is_tf32x3(j) ? SSD_TF32X3_INTRA_BYTES : SSD_INTRA_BYTES;
    p->name = !chunks || takes_only_steps(j, j->args.ssd.algorithm)
                  ? "recurrent"
                  : chunked_name(is_tf32x3(j), false);
    plan_dense_rows(j, j->act, p);
    plan_schedule(j, &c.work, p);
    p->region[GRAMS] =
        plan_reserve(p, is_tf32x3(j) ? 0 : chunks, j->size.of[GROUPS] * SSD_GRAM_BYTES);
    p->region[INTRA_RESULTS] = plan_reserve(p, chunks, c.heads * intra_bytes);
    p->region[SUMMARIES] =
        plan_reserve(p, c.summaries.rows * c.summaries.strides[0], sizeof(float));
    p->region[SUMMARY_DECAYS] = plan_reserve(p, c.summaries.rows * c.heads, sizeof(float));
}

static cudaError_t enqueue_chunked(const job *j, const plan *p, ssd_call *c) {
    c->checkpoints = saved_checkpoints(j);
    c->grams = job_region(j, p, GRAMS);
    c->intra_results = job_region(j, p, INTRA_RESULTS);
    c->summaries.data = job_region(j, p, SUMMARIES);
    c->summary_decays = job_region(j, p, SUMMARY_DECAYS);
    if (is_tf32x3(j))
        return launch_ssd_tf32x3(c, job_sequence_bound(j, c->work.shortest), j->queue);
    CUDA_TRY(launch_ssd_intra(c, j->queue));
    if (c->work.costs.most_summaries) {
        CUDA_TRY(launch_ssd_reduce(c, j->queue));
        CUDA_TRY(launch_ssd_carry(c, j->queue));
    }
    return launch_ssd_state_pass(c, j->queue);
}

cudaError_t enqueue_ssd_forms(const job *j, const plan *p, range_check check) {
    ssd_call c = describe_call(j);
    if (takes_only_steps(j, j->args.ssd.algorithm))
        c.work = (schedule){.shortest = INT64_MAX, .costs = c.work.costs};
    c.sequences = place_schedule(j, p, &c.work);
    CUDA_TRY(enqueue_schedule(j, &c.sequences, &c.work));
    if (!check.is_fallback && c.sequences.count && (c.sequences.bounds || !c.work.chunk_tokens))
        CUDA_TRY(launch_ssd_recurrent(&c, j->queue));
    if (!c.work.chunk_tokens)
        return cudaSuccess;
    CUDA_TRY(guard_forward(j, check, &c.sequences, &c.work));
    return enqueue_chunked(j, p, &c);
}
