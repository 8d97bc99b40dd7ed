#include "backend_cuda/common/schedule_plan.h"

#include "core/families/invariance.h"

/* Splitting pays only while each segment has multiprocessors to itself. */
void allow_splits(const job *j, schedule *work, block_cost reduction) {
    split_costs *p = &work->costs;
    p->reduction = reduction;
    const int64_t filling = side_by_side(p, p->state_pass[WIDE].slices ? WIDE : NARROW);
    if (filling < 2 || j->size.of[TIME] <= work->chunk_tokens * 2 * MIN_SEGMENT_CHUNKS)
        return;
    const int64_t chunks = j->size.of[BATCH] * ceil_div(j->size.of[TIME], work->chunk_tokens);
    /* Carry propagation is serial, so many short segments would lose what they gain. */
    enum { FEW = 8 };
    const int64_t useful = min64(chunks / MIN_SEGMENT_CHUNKS, max64(chunks / FEW, FEW));
    p->most_summaries = min64(filling * 3 / 2, useful);
}

split_choice choose_split(const split_costs *p, int64_t rows, int64_t chunks) {
    split_choice best = split_candidate(p, rows * chunks, chunks, 0);
    for (int index = 1; index < SPLIT_CANDIDATES; index++) {
        const split_choice own = split_candidate(p, rows * chunks, chunks, index);
        best = own.us < best.us ? own : best;
    }
    return best;
}

void allow_chains(const job *j, schedule *work) {
    const int64_t chains = job_sequence_bound(j, work->shortest);
    const int64_t cuts = min64(capped_product(chains, j->size.of[SNAPSHOTS]), j->size.of[TIME]);
    work->chunk_bound += cuts;
    work->first_follower = (unsigned)min64(chains + work->costs.multiprocessors + 1, INT32_MAX);
    work->most_followers = (unsigned)min64(cuts, INT32_MAX);
}

void plan_schedule(const job *j, const schedule *work, plan *p) {
    p->region[BOUNDS] = plan_reserve(p, job_bounds(j), sizeof(int64_t));
    if (!work->chunk_tokens || !j->sequences.offsets->dtype)
        return;
    const int64_t summaries = work->costs.most_summaries;
    p->region[COUNTS] = plan_reserve(p, 1, sizeof(schedule_counts));
    p->region[FIRST_CHUNK] = plan_reserve(p, j->size.of[SEQUENCES], sizeof(int64_t));
    p->region[CHUNKS] = plan_reserve(p, work->chunk_bound, sizeof(span));
    p->region[REDUCED] = plan_reserve(p, summaries, sizeof(scheduled_segment));
    p->region[SEGMENTS] = plan_reserve(
        p, max64(work->chunk_bound, (int64_t)work->first_follower + work->most_followers),
        sizeof(scheduled_segment));
    p->region[SPLIT_SEQUENCES] = plan_reserve(p, summaries, sizeof(split_sequence));
}

int64_t chunked_time(const job *j, const schedule *work) {
    const bool shortened = work->leaves_remainders && !j->sequences.offsets->dtype;
    return shortened ? invariant_chunked_tokens(j->size.of[TIME]) : j->size.of[TIME];
}

/* With offsets the host cannot see the lengths, so it asks whether one sequence of all the tokens
 * would be split. If not, it rules splitting out and saves those launches. */
void split_rows(const job *j, schedule *work) {
    if (!work->chunk_tokens)
        return;
    const int64_t rows = j->size.of[BATCH];
    work->row_chunks = ceil_div(chunked_time(j, work), work->chunk_tokens);
    if (!j->sequences.offsets->dtype)
        work->chunk_bound = rows * work->row_chunks;
    const split_choice chosen = choose_split(&work->costs, rows, work->row_chunks);
    work->row_segment_chunks = chosen.segment_chunks;
    work->row_parts = ceil_div(work->row_chunks, chosen.segment_chunks);
    const int64_t splits = work->row_parts - 1;
    work->known = (schedule_counts){.segments = rows * work->row_parts,
                                    .summaries = rows * splits,
                                    .split_sequences = splits ? rows : 0,
                                    .shape = chosen.shape};
    if (!splits)
        work->costs.most_summaries = 0;
}

/* Returns the segments that it takes for the split reduction to fill the device. */
static int64_t reductions_side_by_side(const split_costs *p) {
    return p->multiprocessors / (p->heads * p->reduction.slices);
}

/* Cuts each row into at most `parts` segments for the split reduction alone, and returns how many
 * there are. */
static int64_t cut_rows(const job *j, int64_t parts, int64_t fewest_chunks, schedule *work) {
    work->summarises = true;
    work->row_chunks = ceil_div(j->size.of[TIME], work->chunk_tokens);
    work->chunk_bound = j->size.of[BATCH] * work->row_chunks;
    work->row_segment_chunks = max64(ceil_div(work->row_chunks, parts), fewest_chunks);
    return ceil_div(work->row_chunks, work->row_segment_chunks);
}

void split_for_summaries(const job *j, schedule *work) {
    const int64_t rows = j->size.of[BATCH];
    const int64_t filling = reductions_side_by_side(&work->costs);
    const int64_t parts = cut_rows(j, max64(filling / rows, 1), MIN_SEGMENT_CHUNKS, work);
    work->row_parts = parts + 1;
    work->known = (schedule_counts){.summaries = rows * parts, .split_sequences = rows};
    work->costs.most_summaries = max64(filling, rows);
}

/* It needs no more summaries than allow_splits has made room for. */
bool split_for_first_states(const job *j, schedule *work) {
    const split_costs *p = &work->costs;
    const int64_t rows = j->size.of[BATCH];
    if (!p->most_summaries || j->sequences.offsets->dtype)
        return false;
    const int64_t most_parts = min64(reductions_side_by_side(p), p->most_summaries) / rows;
    if (most_parts < 2)
        return false;
    work->row_parts = cut_rows(j, most_parts, 1, work);
    work->known = (schedule_counts){.segments = rows * work->row_parts, .split_sequences = rows};
    return true;
}

static index_view make_index_view(const job *j, const lr_tensor *tensor, int32_t fault_kind) {
    return (index_view){view_start(tensor), tensor->strides[0], device_of(j)->fault, tensor->dtype,
                        fault_kind};
}

sequences place_schedule(const job *j, const int64_t *region, schedule *work) {
    if (work->chunk_tokens) {
        work->counts = workspace_at(j, region[COUNTS]);
        work->first_chunk = workspace_at(j, region[FIRST_CHUNK]);
        work->chunks = workspace_at(j, region[CHUNKS]);
        work->reduced = workspace_at(j, region[REDUCED]);
        work->segments = workspace_at(j, region[SEGMENTS]);
        work->split_sequences = workspace_at(j, region[SPLIT_SEQUENCES]);
    }
    const int64_t offsets = j->sequences.offsets->shape[0];
    int64_t *bounds = offsets ? workspace_at(j, region[BOUNDS]) : NULL;
    return (sequences){
        .count = j->size.of[SEQUENCES],
        .time = j->size.of[TIME],
        .offsets = make_index_view(j, j->sequences.offsets, BAD_OFFSET),
        .slots_in = make_index_view(j, j->sequences.slots_in, BAD_SLOT_IN),
        .slots_out = make_index_view(j, j->sequences.slots_out, BAD_SLOT_OUT),
        .bounds = bounds,
        .ends = bounds ? bounds + (j->round.ends.dtype ? offsets : 1) : NULL,
    };
}

device_tables make_tables(const job *j, int pool) {
    return (device_tables){describe_indices(j, pool), device_of(j)->fault};
}

cudaError_t enqueue_schedule(const job *j, const sequences *s, const schedule *work) {
    if (!s->bounds)
        return cudaSuccess;
    const lr_tensor *ends = &j->round.ends;
    schedule_cuts cuts = {.ends = {view_start(ends), ends->strides[0], 0, ends->dtype}};
    if (work->most_followers)
        cuts.snapshots = make_tables(j, -1);
    const lr_tensor *tensors[MAX_FIELDS];
    const int count = job_token_outputs(j, tensors);
    for (int first = 0; first == 0 || first < count; first += MAX_CLEARED) {
        token_outputs outputs = {.count = (int32_t)min64(count - first, MAX_CLEARED)};
        for (int i = 0; i < outputs.count; i++) {
            const lr_tensor *tensor = tensors[first + i];
            outputs.tensor[i] = make_view(tensor);
            outputs.rows[i] = tensor->shape[2];
            outputs.columns[i] = max64(tensor->shape[3], 1);
        }
        CUDA_TRY(launch_schedule(s, first ? &(schedule){0} : work, &cuts, &outputs, j->queue));
    }
    return cudaSuccess;
}

void plan_bounds(const job *j, plan *p) {
    plan_schedule(j, &(schedule){0}, p);
}

cudaError_t enqueue_sequences(const job *j, const plan *p, sequences *s) {
    schedule none = {0};
    *s = place_schedule(j, p->region, &none);
    return enqueue_schedule(j, s, &none);
}
