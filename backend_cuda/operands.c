/* Turns a job's tensors and workspace into what kernels take. */
#include "backend_cuda/runtime.h"

view make_view(const lr_tensor *tensor) {
    view v = {.data = view_start(tensor), .rows = tensor->shape[0], .dtype = tensor->dtype};
    for (int axis = 0; axis < tensor->rank; axis++)
        v.strides[axis] = tensor->strides[axis];
    if (view_has_dense_rows(tensor))
        v.alignment = view_alignment(tensor, tensor->rank - 1);
    else if (tensor->rank > 1 && tensor->strides[tensor->rank - 2] == 1)
        v.alignment = view_alignment(tensor, tensor->rank - 2);
    return v;
}

void plan_schedule(const job *j, const schedule *work, plan *p) {
    p->region[BOUNDS] = plan_reserve(p, j->sequences.offsets->shape[0], sizeof(int64_t));
    if (!work->chunk_tokens || !j->sequences.offsets->dtype)
        return;
    const int64_t summaries = work->pacing.most_summaries;
    p->region[COUNTS] = plan_reserve(p, 1, sizeof(schedule_counts));
    p->region[FIRST_CHUNK] = plan_reserve(p, j->size.of[SEQUENCES], sizeof(int64_t));
    p->region[CHUNKS] = plan_reserve(p, work->chunk_bound, sizeof(span));
    p->region[SUMMARISED] = plan_reserve(p, summaries, sizeof(segment));
    p->region[SEGMENTS] =
        plan_reserve(p, job_sequence_bound(j, work->shortest) + summaries, sizeof(segment));
    p->region[CHAINS] = plan_reserve(p, summaries, sizeof(chain));
}

/* With offsets the host can only ask whether it would split one sequence of all the tokens. If not,
 * it rules splitting out and saves those launches. */
static void pace_rows(const job *j, schedule *work) {
    const int64_t rows = j->size.of[BATCH];
    work->row_chunks = divide_up(j->size.of[TIME], work->chunk_tokens);
    const pace chosen = choose_pace(&work->pacing, rows * work->row_chunks, work->row_chunks);
    work->row_segment_chunks = chosen.segment_chunks;
    work->row_parts = divide_up(work->row_chunks, chosen.segment_chunks);
    const int64_t splits = work->row_parts - 1;
    work->known = (schedule_counts){.segments = rows * work->row_parts,
                                    .summaries = rows * splits,
                                    .chains = splits ? rows : 0,
                                    .shape = chosen.shape};
    if (!splits)
        work->pacing.most_summaries = 0;
}

sequences place_schedule(const job *j, const plan *p, schedule *work) {
    if (work->chunk_tokens) {
        pace_rows(j, work);
        work->counts = job_region(j, p, COUNTS);
        work->first_chunk = job_region(j, p, FIRST_CHUNK);
        work->chunks = job_region(j, p, CHUNKS);
        work->summarised = job_region(j, p, SUMMARISED);
        work->segments = job_region(j, p, SEGMENTS);
        work->chains = job_region(j, p, CHAINS);
    }
    return (sequences){
        .count = j->size.of[SEQUENCES],
        .time = j->size.of[TIME],
        .offsets = make_view(j->sequences.offsets),
        .slots_in = make_view(j->sequences.slots_in),
        .slots_out = make_view(j->sequences.slots_out),
        .bounds = j->sequences.offsets->dtype ? job_region(j, p, BOUNDS) : NULL,
    };
}
