#include "backend_cuda/linear_attention/variants.h"

enum {
    STATIC_SHARED_BYTES = 512, /* that a state pass has besides what its launch asks for */
    DELTA_SUMMARY_MULTIPLE = 32,
    WARPGROUP_COLUMNS = 64,
};

static int dynamic_shared_bytes(const job *j) {
    return device_of(j)->block_shared_bytes - STATIC_SHARED_BYTES;
}

static bool is_invariant(const recurrence *r) {
    return r->algorithm == LR_ALGORITHM_INVARIANT;
}

static block_cost cost_of(int64_t columns, int block_columns, float chunk_us) {
    return (block_cost){(int32_t)ceil_div(columns, block_columns), chunk_us};
}

/* ---- Block sizes. The times are those of an H100. ---- */

static int stages_that_fit(const job *j, block_needs needs) {
    return (dynamic_shared_bytes(j) - needs.other_bytes) / needs.stage_bytes;
}

/* Gives each block shape as many stages as fit, and drops the wide one if it could not overlap its
 * loads. */
static void fit_delta_sm80(const job *j, const recurrence *r, blocking *b) {
    for (int shape = 0; shape < SHAPES; shape++) {
        const block_needs needs = delta_state_pass_needs(padded_keys(r), shape);
        const int stages = (int)min64(stages_that_fit(j, needs), MAX_STAGES);
        if (shape == WIDE && stages < 2)
            break;
        b->shape_stages[shape] = stages;
        b->work.costs.state_pass[shape] = cost_of(r->value_dim, needs.columns, needs.chunk_us);
        b->shared_bytes =
            (int32_t)max64(b->shared_bytes, needs.other_bytes + stages * needs.stage_bytes);
    }
    const block_needs needs = delta_reduce_needs(padded_keys(r));
    b->stages = (int32_t)min64(stages_that_fit(j, needs), 2);
    allow_splits(j, &b->work,
                 cost_of(b->summary_columns + padded_keys(r), needs.columns, needs.chunk_us));
}

/* A block has one consumer warpgroup or two. */
static void cost_consumers(const recurrence *r, blocking *b, float one_us, float two_us) {
    b->work.costs.state_pass[NARROW] = cost_of(r->value_dim, WARPGROUP_COLUMNS, one_us);
    b->work.costs.state_pass[WIDE] = cost_of(r->value_dim, 2 * WARPGROUP_COLUMNS, two_us);
}

static void fit_delta_sm90a(const job *j, const recurrence *r, blocking *b) {
    /* Up to 128 keys, a chunk's time is mostly latency and the bytes of its values. */
    const float depth = padded_keys(r) == MAX_TILE_KEYS ? 1.7F : 1;
    cost_consumers(r, b, 1.1F * depth, 2.15F * depth);
    allow_splits(
        j, &b->work,
        cost_of(b->summary_columns + padded_keys(r), 2 * WARPGROUP_COLUMNS, 1.15F * depth));
}

static void fit_delta_fused(const job *j, const recurrence *r, blocking *b) {
    (void)j;
    cost_consumers(r, b, 2.6F, 2.9F);
}

static void fit_small_delta(const job *j, const recurrence *r, blocking *b) {
    (void)r;
    b->shared_bytes = dynamic_shared_bytes(j);
}

static void fit_ssd_stages(const job *j, const recurrence *r, blocking *b, int columns) {
    b->columns = columns;
    for (b->stages = MAX_STAGES;; b->stages--) {
        b->shared_bytes =
            ssd_state_pass_shared_bytes(padded_keys(r), columns, b->stages, r->args.z.dtype);
        if (b->stages == 1 || b->shared_bytes <= dynamic_shared_bytes(j))
            return;
    }
}

/* Blocks are wide unless that would waste columns, or leave no room to overlap loads. */
static void fit_ssd(const job *j, const recurrence *r, blocking *b) {
    fit_ssd_stages(j, r, b, SSD_WIDE);
    if (r->value_dim <= SSD_NARROW || b->stages < 2)
        fit_ssd_stages(j, r, b, SSD_NARROW);
    const float chunk_us = 0.4F + 0.005F * (float)padded_keys(r);
    b->summary_columns = (int32_t)round_up(r->value_dim, b->columns);
    b->work.costs.state_pass[NARROW] = cost_of(r->value_dim, b->columns, chunk_us);
    allow_splits(j, &b->work, cost_of(r->value_dim, b->columns, 0.4F * chunk_us));
}

/* The split reduction is that of sm_80, and keeps its sizes. */
static void fit_ssd_sm90a(const job *j, const recurrence *r, blocking *b) {
    fit_ssd(j, r, b);
    b->work.costs.state_pass[NARROW] = cost_of(r->value_dim, WARPGROUP_COLUMNS, 0.9F);
    b->work.costs.reduction.chunk_us *= 2; /* with the pass that finds its gates */
}

void fit_keyed(const job *j, const recurrence *r, blocking *b) {
    enum { MOST_KEYED_STAGES = 4 };
    const attention_call c = describe_call(j, r);
    const keyed_needs needs = measure_keyed(&c);
    b->intra_bytes = needs.intra_bytes;
    b->columns = needs.state_pass.columns;
    b->stages = (int32_t)min64(stages_that_fit(j, needs.state_pass), MOST_KEYED_STAGES);
}

/* ---- The variants ---- */

/* The range check has one verdict for a whole call, through which a sequence would feel others. */
static bool needs_tf32x3(const job *j, const recurrence *r) {
    return j->act == LR_F32 || r->key_dim > MAX_TILE_KEYS || (j->act == LR_F16 && is_invariant(r));
}

static bool has_wgmma(const job *j, const recurrence *r) {
    (void)r;
    return device_of(j)->sm90a;
}

static bool can_fuse_delta(const job *j, const recurrence *r) {
    return r->delta_rule && !r->keyed && has_wgmma(j, r) && !needs_tf32x3(j, r) &&
           !is_invariant(r) && padded_keys(r) < MAX_TILE_KEYS && !r->snapshot_pool.dtype;
}

/* With more tokens or a second wave of blocks, the other kernels make up for their launches. The
 * host cannot see a packed call's lengths, so all its tokens count. */
static bool is_small_delta(const job *j, const recurrence *r) {
    enum { MOST_TOKENS = 512 };
    const int64_t count = j->size.of[SEQUENCES];
    const bool is_round = j->round.ends.dtype || j->round.continues;
    return r->delta_rule && !r->keyed && j->act == LR_BF16 && padded_keys(r) < MAX_TILE_KEYS &&
           !is_invariant(r) && !r->snapshot_pool.dtype && !is_round &&
           j->size.of[TIME] <= MOST_TOKENS && count <= MOST_SMALL_SEQUENCES &&
           count * r->heads * ceil_div(r->value_dim, SMALL_COLUMNS) <=
               device_of(j)->multiprocessors;
}

static bool can_fuse_ssd(const job *j, const recurrence *r) {
    return has_wgmma(j, r) && j->act == LR_BF16 && padded_keys(r) < MAX_TILE_KEYS &&
           !r->args.z.dtype;
}

/* RWKV-7's heads have 64 keys, at which the state pass is bound by memory. */
static bool has_keyed_wgmma(const job *j, const recurrence *r) {
    return has_wgmma(j, r) && j->act == LR_BF16 && padded_keys(r) == SM90A_KEYED_KEYS &&
           !r->args.a.dtype;
}

static cudaError_t launch_ssd_gates_and_reduce(const attention_call *c, cudaStream_t stream) {
    CUDA_TRY(launch_ssd_intra(c, stream));
    return launch_ssd_reduce(c, stream);
}

/* The first row that applies is taken, and the last always applies. */
/* clang-format off */
static const variant delta_variants[] = {
    {"chunked, at f32 accuracy", needs_tf32x3, NULL,
     launch_tf32x3_intra, NULL, launch_tf32x3_state_pass,
     TF32X3_CHUNK, TF32X3_INTRA_BYTES, 0, false},
    {"chunked, on sm_90a", has_wgmma, fit_delta_sm90a,
     launch_delta_intra, launch_delta_reduce_sm90a, launch_delta_state_pass_sm90a,
     TILE_CHUNK, DELTA_INTRA_BYTES, 0, true},
    {"chunked", NULL, fit_delta_sm80,
     launch_delta_intra, launch_delta_reduce, launch_delta_state_pass,
     TILE_CHUNK, DELTA_INTRA_BYTES, 0, false},
};

static const variant ssd_variants[] = {
    {"chunked, at f32 accuracy", needs_tf32x3, NULL,
     launch_tf32x3_intra, NULL, launch_tf32x3_state_pass,
     TF32X3_CHUNK, SSD_TF32X3_INTRA_BYTES, 0, false},
    {"chunked, fused on sm_90a", can_fuse_ssd, fit_ssd_sm90a,
     NULL, launch_ssd_gates_and_reduce, launch_ssd_fused_sm90a,
     TILE_CHUNK, SSD_INTRA_BYTES, 0, true},
    {"chunked", NULL, fit_ssd,
     launch_ssd_intra, launch_ssd_reduce, launch_ssd_state_pass,
     TILE_CHUNK, SSD_INTRA_BYTES, SSD_GRAM_BYTES, false},
};

static const variant keyed_variants[] = {
    {"chunked, by key, on sm_90a", has_keyed_wgmma, fit_keyed,
     launch_keyed_intra, NULL, launch_keyed_state_pass_sm90a,
     KEYED_CHUNK, 0, 0, true},
    {"chunked, by key", NULL, fit_keyed,
     launch_keyed_intra, NULL, launch_keyed_state_pass,
     KEYED_CHUNK, 0, 0, false},
};

static const variant fused_variant =
    {"chunked, fused on sm_90a", can_fuse_delta, fit_delta_fused,
     NULL, NULL, launch_delta_fused_sm90a,
     TILE_CHUNK, 0, 0, true};

const variant small_variant =
    {"chunked, in one launch", is_small_delta, fit_small_delta,
     NULL, NULL, launch_small_delta,
     TILE_CHUNK, 0, 0, false};
/* clang-format on */

static blocking fit_variant(const job *j, const recurrence *r, const variant *v) {
    blocking b = {
        .work.shortest = shortest_chunked(r->algorithm, BREAK_EVEN),
        .work.costs.heads = r->heads,
        .work.costs.multiprocessors = device_of(j)->multiprocessors,
        .summary_columns = (int32_t)round_up(r->value_dim, DELTA_SUMMARY_MULTIPLE),
    };
    if (!job_sequence_bound(j, b.work.shortest))
        return b;
    b.variant = v;
    b.intra_bytes = v->intra_bytes;
    b.work.chunk_tokens = v->chunk_tokens;
    b.work.chunk_bound = job_chunk_bound(j, v->chunk_tokens, b.work.shortest);
    if (v->fit)
        v->fit(j, r, &b);
    if (r->snapshot_pool.dtype)
        allow_chains(j, &b.work);
    if (is_invariant(r)) { /* so nothing is chosen by the call's lengths */
        b.work.leaves_remainders = true;
        b.work.costs.most_summaries = 0;
        b.work.costs.state_pass[WIDE].slices = 0;
    }
    return b;
}

static const variant *first_that_applies(const job *j, const recurrence *r, const variant *v) {
    while (v->applies && !v->applies(j, r))
        v++;
    return v;
}

const variant *choose_keyed(const job *j, const recurrence *r) {
    return first_that_applies(j, r, keyed_variants);
}

blocking choose_general(const job *j, const recurrence *r) {
    const variant *v = r->keyed ? keyed_variants : r->delta_rule ? delta_variants : ssd_variants;
    return fit_variant(j, r, first_that_applies(j, r, v));
}

/* The fused state pass splits nothing, so a packed call is costed as its worst case, which is one
 * sequence of all the tokens. */
static float expected_us(const job *j, const blocking *b) {
    const split_costs *costs = &b->work.costs;
    const int64_t rows = j->size.of[BATCH];
    const int64_t chunks = ceil_div(j->size.of[TIME], TILE_CHUNK);
    const float state_pass_us = choose_split(costs, rows, chunks).us;
    const float intra_us =
        3 + 1.6F * (float)(rows * chunks * costs->heads) / (float)costs->multiprocessors;
    return state_pass_us + (b->variant->intra ? intra_us : 0);
}

blocking fuse_if_faster(const job *j, const recurrence *r, const blocking *general) {
    if (!general->variant)
        return *general;
    if (small_variant.applies(j, r))
        return fit_variant(j, r, &small_variant);
    if (!fused_variant.applies(j, r))
        return *general;
    const blocking fused = fit_variant(j, r, &fused_variant);
    return fused.variant && expected_us(j, &fused) < expected_us(j, general) ? fused : *general;
}
