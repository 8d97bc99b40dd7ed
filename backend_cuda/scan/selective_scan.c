/* The selective scan's host code, which splits time, sizes the workspace and launches the kernels
 * for each slab. */
#include "backend_cuda/scan/selective_scan.h"

#include "backend_cuda/common/partial_sums.h"
#include "backend_cuda/common/schedule_plan.h"
#include "backend_cuda/scan/passes.h"

#include <math.h>

enum { BOUNDARY_STATES = SCHEDULE_REGIONS, SLAB_SUMS, PARAMETERS, PROJECTIONS };

/* One warp on a scheduler already keeps the exponential unit more than half busy. Splitting doubles
 * that work, so it pays only if it multiplies the warps by more than MOST_UNSPLIT. */
enum { MOST_UNSPLIT = 4 };

/* Propagating the carry across one boundary costs a quarter of one token of a segment. A sequence
 * is therefore fastest in twice as many segments as the square root of its length. */
static int64_t most_useful_segments(const job *j) {
    const int64_t *size = j->size.of;
    if (size[TIME] <= (int64_t)MOST_UNSPLIT * RUN)
        return 1;
    return (int64_t)(2 * sqrt((double)(size[BATCH] * size[TIME]) * (double)size[SEQUENCES]));
}

/* `warps` is the number of the kernel's warps that a multiprocessor holds. */
static segmentation split_time(const job *j, int32_t slices, int warps) {
    const int multiprocessors = device_of(j)->multiprocessors;
    const int64_t side_by_side = min64(warps * multiprocessors / slices, most_useful_segments(j));
    return job_segments(j, (split_rule){side_by_side, MOST_UNSPLIT, RUN, 0});
}

/* Returns the lanes that share a channel in the short form, or 0 if that does not apply. It serves
 * VMamba's later stages, which have one state element, no gate, and a few runs along time. */
static int32_t short_row_lanes(const job *j) {
    const lr_selective_scan_args *a = &j->args.selective_scan;
    const int64_t runs = ceil_div(j->size.of[TIME], RUN);
    const bool suits = j->size.of[STATE_DIM] == 1 && !a->z.dtype && !a->seq_offsets.dtype &&
                       a->x.strides[1] == 1 && a->dt.strides[1] == 1;
    return suits && runs > 2 && runs <= RUN_CHANNELS ? (int32_t)double_up(runs, 1) : 0;
}

/* Returns whether the decode kernel can take the call. A packed call with no more tokens than
 * sequences counts, whatever its lengths. */
static bool suits_decode_kernel(const job *j) {
    return !j->backward && j->size.of[STATE_DIM] <= DECODE_MAX_STATES &&
           (j->sequences.offsets->dtype ? is_decode_step(j) : j->size.of[TIME] <= DECODE_TOKENS);
}

static scan_call size_call(const job *j) {
    const int64_t *size = j->size.of;
    scan_call c = {
        .tokens = size[BATCH] * size[TIME],
        .channels = (int32_t)size[CHANNELS],
        .group_channels = (int32_t)(size[CHANNELS] / size[GROUPS]),
        .states = (int32_t)min64(size[STATE_DIM], SLAB),
        .softplus = j->args.selective_scan.dt_softplus,
    };
    c.group_slices = (int32_t)ceil_div(c.group_channels, RUN_CHANNELS);
    c.slices = c.group_slices * (int32_t)size[GROUPS];
    c.split = split_time(j, c.slices, SCAN_WARPS);
    c.row_lanes = short_row_lanes(j);
    if (c.row_lanes) {
        c.split.row_parts = 1;
        c.split.ids = size[SEQUENCES];
    }
    return c;
}

static bool wants_projections(const job *j) {
    return j->grads.selective_scan.B.dtype || j->grads.selective_scan.C.dtype;
}

typedef struct {
    scan_call call; /* with its sizes, but no tensors */
    segmentation backward_split;
    bool decodes;
} scan_choice;

lr_status plan_selective_scan(const job *j, plan *p) {
    const scan_call c = size_call(j);
    const bool gated = j->args.selective_scan.z.dtype;
    const scan_choice choice = {
        c, gated ? split_time(j, c.slices, SCAN_GATED_BACKWARD_WARPS) : c.split,
        suits_decode_kernel(j)};
    STORE_CHOICE(p, choice);

    const int64_t row = c.channels * (int64_t)sizeof(float);
    const int64_t slab_sums = j->size.of[STATE_DIM] <= SLAB ? 0 : j->backward ? SCAN_TENSORS : 1;
    p->name = choice.decodes          ? "steps"
              : c.row_lanes           ? "short rows"
              : c.split.row_parts > 1 ? "runs, split in time"
                                      : "runs";
    p->saved_bytes = capped_product(c.tokens / RUN, j->size.of[STATE_DIM] * row);
    plan_bounds(j, p);
    p->region[BOUNDARY_STATES] = plan_reserve(p, c.split.most_boundaries, row * 2 * c.states);
    p->region[SLAB_SUMS] = plan_reserve(p, c.tokens, slab_sums * row);
    p->region[PARAMETERS] = plan_reserve(p, j->backward ? c.split.most_ids : 0, PARTIAL_ROWS * row);
    p->region[PROJECTIONS] = plan_reserve(p, wants_projections(j) ? c.tokens : 0,
                                          (int64_t)sizeof(float) * 2 * c.states * c.slices);
    return LR_OK;
}

static view slab_view(const lr_tensor *tensor, int64_t first) {
    const lr_tensor slab = view_slab(tensor, first, SLAB);
    return make_view(&slab);
}

static bool is_skewed(const lr_tensor *tensor, const sequences *s) {
    const run_view lines = make_run_view(tensor);
    return lines.skews && (s->bounds || !lines.unit);
}

/* Describes one slab's call, except for the activations. */
static scan_call slab_call(const job *j, const plan *p, scan_call c, const sequences *s,
                           int64_t first) {
    const lr_selective_scan_args *a = &j->args.selective_scan;
    c.states = (int32_t)min64(j->size.of[STATE_DIM] - first, SLAB);
    c.first_slab = first == 0;
    c.last_slab = first + SLAB >= j->size.of[STATE_DIM];
    c.A = slab_view(&a->A, first);
    c.B = slab_view(&a->B, first);
    c.C = slab_view(&a->C, first);
    c.D = c.first_slab ? make_view(&a->D) : (view){0};
    c.dt_bias = make_view(&a->dt_bias);
    c.state_in = slab_view(&a->state_in, first);
    c.state_out = slab_view(&a->state_out, first);
    c.d_state_in = slab_view(&j->grads.selective_scan.state_in, first);
    c.d_state_out = slab_view(&j->grads.selective_scan.state_out, first);
    c.sequences = *s;
    c.skews = is_skewed(&a->x, s) || is_skewed(&a->dt, s);
    c.boundaries = job_region(j, p, BOUNDARY_STATES);
    c.slab_sums = job_region(j, p, SLAB_SUMS);
    c.parameters = job_region(j, p, PARAMETERS);
    c.projections = wants_projections(j) ? job_region(j, p, PROJECTIONS) : NULL;
    if (j->saved.dtype)
        c.checkpoints = (float *)view_start(&j->saved) + c.tokens / RUN * first * c.channels;
    return c;
}

static void list_tensors(const lr_selective_scan_args *a, run_view *views) {
    views[SCAN_X] = make_run_view(&a->x);
    views[SCAN_DT] = make_run_view(&a->dt);
    views[SCAN_Z] = make_run_view(&a->z);
}

static cudaError_t propagate_carries(const scan_call *c, bool backward, cudaStream_t stream) {
    return launch_carry(&c->sequences, &c->split, c->boundaries, (int64_t)c->states * c->channels,
                        backward, stream);
}

/* Makes a view's lines lie along time, and hold a whole sequence each. */
static void lengthen_lines(run_view *s, int32_t row_lanes) {
    s->by_time = true;
    s->line_pitch = s->channel_bytes;
    s->element_pitch = s->token_bytes;
    s->line_shift = s->size_shift + __builtin_ctz(RUN * row_lanes);
}

static cudaError_t run_short(const job *j, scan_call c, bool backward) {
    c.lines[0] = make_run_view(&j->args.selective_scan.B);
    c.lines[1] = make_run_view(&j->args.selective_scan.C);
    for (int i = 0; i < COUNT_OF(c.inputs); i++)
        lengthen_lines(&c.inputs[i], c.row_lanes);
    for (int i = 0; i < 2; i++) {
        lengthen_lines(&c.outputs[i], c.row_lanes);
        lengthen_lines(&c.lines[i], c.row_lanes);
        c.lines[i].line_pitch = 0; /* every channel reads the same line */
    }
    return launch_scan_short(&c, backward, j->queue);
}

static cudaError_t forward_slab(const job *j, scan_call c) {
    list_tensors(&j->args.selective_scan, c.inputs);
    c.outputs[0] = make_run_view(&j->args.selective_scan.out);
    if (c.row_lanes)
        return j->backward ? cudaSuccess : run_short(j, c, false);
    if (!c.outputs[0].data)
        c.inputs[SCAN_Z] = (run_view){0};
    if (c.split.row_parts > 1) {
        CUDA_TRY(launch_scan_forward(&c, false, j->queue));
        CUDA_TRY(propagate_carries(&c, false, j->queue));
    }
    return launch_scan_forward(&c, true, j->queue);
}

static cudaError_t run_decode(const job *j, const sequences *s) {
    const lr_selective_scan_args *a = &j->args.selective_scan;
    const scan_decode_call c = {
        .x = make_view(&a->x),
        .dt = make_view(&a->dt),
        .z = make_view(&a->z),
        .A = make_view(&a->A),
        .B = make_view(&a->B),
        .C = make_view(&a->C),
        .D = make_view(&a->D),
        .dt_bias = make_view(&a->dt_bias),
        .out = make_view(&a->out),
        .state_in = make_view(&a->state_in),
        .state_out = make_view(&a->state_out),
        .sequences = *s,
        .channels = (int32_t)j->size.of[CHANNELS],
        .group_channels = (int32_t)(j->size.of[CHANNELS] / j->size.of[GROUPS]),
        .states = (int32_t)j->size.of[STATE_DIM],
        .lanes_shift =
            __builtin_ctzll(double_up(ceil_div(j->size.of[STATE_DIM], 4), DECODE_LANE_CHANNELS)),
        .multiprocessors = device_of(j)->multiprocessors,
        .softplus = a->dt_softplus,
    };
    return launch_scan_decode(&c, j->queue);
}

cudaError_t enqueue_selective_scan_forward(const job *j, const plan *p) {
    scan_choice choice;
    LOAD_CHOICE(p, choice);
    sequences s;
    CUDA_TRY(enqueue_sequences(j, p, &s));
    /* The decode kernel keeps no checkpoints, which only packed sequences can be long enough for.
     */
    if (s.count && choice.decodes && !(s.bounds && j->saved.dtype))
        return run_decode(j, &s);
    for (int64_t first = 0; s.count && first < j->size.of[STATE_DIM]; first += SLAB)
        CUDA_TRY(forward_slab(j, slab_call(j, p, choice.call, &s, first)));
    return cudaSuccess;
}

static partial_sums projection_partials(const scan_call *c, const lr_tensor *gradient, int which) {
    const int64_t each = c->tokens * c->states;
    partial_sums f = token_partials(&c->sequences, c->tokens, make_view(gradient),
                                    c->projections + which * each, c->group_slices, 2 * each);
    f.groups = c->slices / c->group_slices;
    f.rows = c->states;
    return f;
}

static partial_sums row_partials(const scan_call *c, const lr_tensor *gradient, int64_t row) {
    return parameter_partials(gradient, c->parameters + row * c->channels, c->split.ids,
                              (int64_t)PARTIAL_ROWS * c->channels);
}

static cudaError_t backward_slab(const job *j, scan_call c, int64_t first) {
    const lr_selective_scan_args *g = &j->grads.selective_scan;

    c.inputs[0] = make_run_view(&g->out);
    list_tensors(&j->args.selective_scan, c.inputs + 1);
    list_tensors(g, c.outputs);
    if (c.split.row_parts > 1) {
        CUDA_TRY(launch_scan_backward(&c, true, j->queue));
        CUDA_TRY(propagate_carries(&c, true, j->queue));
    }
    CUDA_TRY(c.row_lanes ? run_short(j, c, true) : launch_scan_backward(&c, false, j->queue));

    const lr_tensor slabs[] = {view_slab(&g->B, first, SLAB), view_slab(&g->C, first, SLAB),
                               view_slab(&g->A, first, SLAB)};
    partial_sums sums[MOST_PARTIAL_SUMS] = {0};
    for (int which = 0; which < 2 && c.projections; which++)
        sums[which] = projection_partials(&c, &slabs[which], which);
    sums[2] = row_partials(&c, &slabs[2], 0);
    if (c.last_slab) {
        sums[3] = row_partials(&c, &g->D, PARTIAL_D);
        sums[4] = row_partials(&c, &g->dt_bias, PARTIAL_BIAS);
    }
    return launch_partial_sums(sums, COUNT_OF(sums), j->queue);
}

cudaError_t enqueue_selective_scan_backward(const job *j, const plan *p) {
    scan_choice choice;
    LOAD_CHOICE(p, choice);
    sequences s;
    CUDA_TRY(enqueue_sequences(j, p, &s));
    for (int64_t first = 0; first < j->size.of[STATE_DIM]; first += SLAB) {
        scan_call c = slab_call(j, p, choice.call, &s, first);
        if (j->recomputes)
            CUDA_TRY(forward_slab(j, c));
        c.split = choice.backward_split;
        CUDA_TRY(backward_slab(j, c, first));
    }
    return cudaSuccess;
}
