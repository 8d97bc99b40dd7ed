/* Turns a job's tensors and workspace into what kernels take. */
#include "backend_cuda/runtime/device.h"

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

run_view make_run_view(const lr_tensor *tensor) {
    if (!lr_tensor_elements(tensor))
        return (run_view){0};
    const int64_t size = float_size(tensor->dtype);
    run_view s = {
        .data = view_start(tensor),
        .row_bytes = tensor->strides[0] * size,
        .token_bytes = tensor->strides[1] * size,
        .channel_bytes = tensor->strides[2] * size,
        .dtype = tensor->dtype,
        .by_time = tensor->strides[1] == 1 && tensor->strides[2] != 1,
        .size_shift = __builtin_ctzll(size),
    };
    s.line_pitch = s.by_time ? s.channel_bytes : s.token_bytes;
    s.element_pitch = s.by_time ? s.token_bytes : s.channel_bytes;
    s.line_shift = s.size_shift + __builtin_ctz(s.by_time ? RUN : RUN_CHANNELS);
    s.run_pitch = RUN * s.token_bytes;
    const int alignment = s.element_pitch == size ? view_alignment(tensor, s.by_time ? 1 : 2) : 0;
    s.unit = alignment >= 4 * size ? alignment : 0;
    s.pass_pitch = (RUN_CHANNELS * s.unit >> s.line_shift) * s.line_pitch;
    s.skews = s.by_time && size == 2 && (uintptr_t)s.data % 16 == 0 && s.row_bytes >= 0 &&
              s.channel_bytes >= 0;
    return s;
}

partial_sums token_partials(const sequences *s, int64_t tokens, view to, const float *parts,
                            int64_t count, int64_t part_pitch) {
    return (partial_sums){
        .to = to,
        .parts = parts,
        .count = count,
        .part_pitch = part_pitch,
        .length = tokens,
        .time = s->time,
        .groups = 1,
        .rows = 1,
        .first = s->bounds,
        .end = s->bounds ? s->bounds + s->count : NULL,
    };
}

partial_sums parameter_partials(const lr_tensor *gradient, const float *parts, int64_t count,
                                int64_t part_pitch) {
    return (partial_sums){
        .to = {.data = view_start(gradient),
               .strides = {0, gradient->strides[0], 0, gradient->strides[1]},
               .dtype = gradient->dtype},
        .parts = parts,
        .count = count,
        .part_pitch = part_pitch,
        .length = gradient->shape[0],
        .time = gradient->shape[0],
        .groups = 1,
        .rows = (int32_t)max64(gradient->shape[1], 1),
    };
}

partial_sums matrix_partials(view to, int64_t rows, int64_t columns, const float *parts,
                             int64_t count) {
    return (partial_sums){.to = to,
                          .parts = parts,
                          .count = count,
                          .part_pitch = rows * columns,
                          .length = rows * columns,
                          .time = columns,
                          .groups = 1,
                          .rows = 1};
}

const char *chunked_name(bool tf32x3, bool sm90a) {
    return tf32x3 ? "chunked, at f32 accuracy" : sm90a ? "chunked, on sm_90a" : "chunked";
}

/* Splitting pays only while each segment has multiprocessors to itself. */
void allow_splits(const job *j, schedule *work, block_cost summary) {
    split_costs *p = &work->costs;
    const int64_t slices = p->state_pass[p->state_pass[WIDE].slices ? WIDE : NARROW].slices;
    const int64_t side_by_side = p->multiprocessors / (p->heads * slices);
    if (side_by_side < 2 || j->size.of[TIME] <= work->chunk_tokens * 2 * MIN_SEGMENT_CHUNKS)
        return;
    p->summary = summary;
    p->most_summaries = min64(side_by_side * 3 / 2, work->chunk_bound / MIN_SEGMENT_CHUNKS);
}

bool takes_only_steps(const job *j, int32_t algorithm) {
    return algorithm == LR_ALGORITHM_AUTO && j->sequences.offsets->dtype && is_decode_step(j);
}

void plan_schedule(const job *j, const schedule *work, plan *p) {
    p->region[BOUNDS] = plan_reserve(p, j->sequences.offsets->shape[0], sizeof(int64_t));
    if (!work->chunk_tokens || !j->sequences.offsets->dtype)
        return;
    const int64_t summaries = work->costs.most_summaries;
    p->region[COUNTS] = plan_reserve(p, 1, sizeof(schedule_counts));
    p->region[FIRST_CHUNK] = plan_reserve(p, j->size.of[SEQUENCES], sizeof(int64_t));
    p->region[CHUNKS] = plan_reserve(p, work->chunk_bound, sizeof(span));
    p->region[REDUCED] = plan_reserve(p, summaries, sizeof(scheduled_segment));
    p->region[SEGMENTS] = plan_reserve(p, job_sequence_bound(j, work->shortest) + summaries,
                                       sizeof(scheduled_segment));
    p->region[SPLIT_SEQUENCES] = plan_reserve(p, summaries, sizeof(split_sequence));
}

/* With offsets the host cannot see the lengths, so it asks whether one sequence of all the tokens
 * would be split. If not, it rules splitting out and saves those launches. */
static void split_rows(const job *j, schedule *work) {
    const int64_t rows = j->size.of[BATCH];
    work->row_chunks = ceil_div(j->size.of[TIME], work->chunk_tokens);
    const split_choice chosen =
        choose_split(&work->costs, rows * work->row_chunks, work->row_chunks);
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

static index_view make_index_view(const job *j, const lr_tensor *tensor, int32_t fault_kind) {
    return (index_view){view_start(tensor), tensor->strides[0],
                        ((const cuda_device *)j->device)->fault, tensor->dtype, fault_kind};
}

sequences place_schedule(const job *j, const plan *p, schedule *work) {
    if (work->chunk_tokens) {
        split_rows(j, work);
        work->counts = job_region(j, p, COUNTS);
        work->first_chunk = job_region(j, p, FIRST_CHUNK);
        work->chunks = job_region(j, p, CHUNKS);
        work->reduced = job_region(j, p, REDUCED);
        work->segments = job_region(j, p, SEGMENTS);
        work->split_sequences = job_region(j, p, SPLIT_SEQUENCES);
    }
    return (sequences){
        .count = j->size.of[SEQUENCES],
        .time = j->size.of[TIME],
        .offsets = make_index_view(j, j->sequences.offsets, BAD_OFFSET),
        .slots_in = make_index_view(j, j->sequences.slots_in, BAD_SLOT_IN),
        .slots_out = make_index_view(j, j->sequences.slots_out, BAD_SLOT_OUT),
        .bounds = j->sequences.offsets->dtype ? job_region(j, p, BOUNDS) : NULL,
    };
}

cudaError_t enqueue_schedule(const job *j, const sequences *s, const schedule *work) {
    _Static_assert((int)MAX_CLEARED == (int)MAX_TOKEN_OUTPUTS, "a list of one fits the other");
    if (!s->bounds)
        return cudaSuccess;
    const lr_tensor *tensors[MAX_TOKEN_OUTPUTS];
    token_outputs outputs = {.count = job_token_outputs(j, tensors)};
    for (int i = 0; i < outputs.count; i++) {
        outputs.tensor[i] = make_view(tensors[i]);
        outputs.rows[i] = tensors[i]->shape[2];
        outputs.columns[i] = max64(tensors[i]->shape[3], 1);
    }
    return launch_schedule(s, work, &outputs, j->queue);
}

void plan_bounds(const job *j, plan *p) {
    plan_schedule(j, &(schedule){0}, p);
}

cudaError_t enqueue_sequences(const job *j, const plan *p, sequences *s) {
    schedule none = {0};
    *s = place_schedule(j, p, &none);
    return enqueue_schedule(j, s, &none);
}
