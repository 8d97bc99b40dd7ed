/* The selective scan's host code, which splits time, sizes the workspace and launches the kernels
 * for each slab. */
#include "backend_opencl/common/partial_sums.h"
#include "backend_opencl/scan/passes.h"
#include "backend_opencl/scan/scan.h"

EMBEDDED scan_selective_scan_forward_cl[], scan_selective_scan_backward_cl[];

enum { BOUNDARY_STATES = SEQUENCE_REGIONS, SLAB_SUMS, PARAMETERS, PROJECTIONS };

enum { LOCAL_BYTES = 25 << 10, TOKEN_GRADIENTS = 3 };

static int64_t group_slices(const job *j) {
    return ceil_div(j->size.of[CHANNELS] / j->size.of[GROUPS], RUN_CHANNELS);
}

static bool wants_projections(const job *j) {
    return j->grads.selective_scan.B.dtype || j->grads.selective_scan.C.dtype;
}

lr_status opencl_selective_scan_plan(const job *j, plan *p) {
    const int64_t *size = j->size.of;
    const int64_t slices = size[GROUPS] * group_slices(j);
    const segmentation split = split_time(j, slices);
    const int64_t tokens = size[BATCH] * size[TIME];
    const int64_t states = min64(size[STATE_DIM], SCAN_SLAB);
    const int64_t row = size[CHANNELS] * (int64_t)sizeof(float);
    const int64_t slab_sums = size[STATE_DIM] <= SCAN_SLAB ? 0 : j->backward ? TOKEN_GRADIENTS : 1;
    p->name = split.row_parts > 1 ? "runs, split in time" : "runs";
    p->saved_bytes = capped_product(tokens / run_tokens(j), size[STATE_DIM] * row);
    STORE_CHOICE(p, split);
    plan_sequences(j, 0, p);
    p->region[BOUNDARY_STATES] = plan_reserve(p, split.most_boundaries, 2 * states * row);
    p->region[SLAB_SUMS] = plan_reserve(p, tokens, slab_sums * row);
    p->region[PARAMETERS] =
        plan_reserve(p, j->backward ? split.most_ids : 0, SCAN_PARTIAL_ROWS * row);
    p->region[PROJECTIONS] = plan_reserve(p, wants_projections(j) ? tokens : 0,
                                          2 * states * slices * (int64_t)sizeof(float));
    return opencl_fits(device_of(j), PLAIN_ITEMS, LOCAL_BYTES);
}

static layout slab_layout(const lr_tensor *tensor, int64_t first) {
    layout l = make_layout(tensor);
    l.offset += tensor->dtype ? first * tensor->strides[tensor->rank - 1] : 0;
    return l;
}

static scan_call slab_call(const job *j, const plan *p, int64_t first) {
    const lr_selective_scan_args *a = &j->args.selective_scan;
    const lr_selective_scan_args *g = &j->grads.selective_scan;
    const int64_t *size = j->size.of;
    const int64_t tokens = size[BATCH] * size[TIME];
    const int64_t earlier_slabs = tokens / run_tokens(j) * first * size[CHANNELS];
    segmentation split;
    LOAD_CHOICE(p, split);
    return (scan_call){
        .x = make_layout(&a->x),
        .dt = make_layout(&a->dt),
        .z = make_layout(&a->z),
        .A = slab_layout(&a->A, first),
        .B = slab_layout(&a->B, first),
        .C = slab_layout(&a->C, first),
        .D = first ? (layout){0} : make_layout(&a->D),
        .dt_bias = make_layout(&a->dt_bias),
        .state_in = slab_layout(&a->state_in, first),
        .d_x = make_layout(&g->x),
        .d_dt = make_layout(&g->dt),
        .d_z = make_layout(&g->z),
        .d_state_in = slab_layout(&g->state_in, first),
        .segments = make_segments(j, p, split),
        .boundaries = region_floats(j, p, BOUNDARY_STATES),
        .slab_sums = region_floats(j, p, SLAB_SUMS),
        .parameters = region_floats(j, p, PARAMETERS),
        .projections = wants_projections(j) ? region_floats(j, p, PROJECTIONS) : -1,
        .checkpoints =
            j->saved.dtype ? (int64_t)(j->saved.offset / sizeof(float)) + earlier_slabs : -1,
        .tokens = tokens,
        .channels = (int32_t)size[CHANNELS],
        .group_channels = (int32_t)(size[CHANNELS] / size[GROUPS]),
        .group_slices = (int32_t)group_slices(j),
        .slices = (int32_t)(size[GROUPS] * group_slices(j)),
        .states = (int32_t)min64(size[STATE_DIM] - first, SCAN_SLAB),
        .first_slab = first == 0,
        .last_slab = first + SCAN_SLAB >= size[STATE_DIM],
        .softplus = a->dt_softplus,
        .in_place = views_equal(&a->state_in, &a->state_out),
    };
}

/* A call that splits no sequence has only the second pass. */
static lr_status run_passes(const job *j, scan_call call, int64_t first, bool backward) {
    const lr_selective_scan_args *a = &j->args.selective_scan;
    const lr_selective_scan_args *g = &j->grads.selective_scan;
    const lr_selective_scan_args *outputs = backward ? g : a;
    call.out = make_layout(&outputs->out);
    call.state_out = slab_layout(&outputs->state_out, first);
    void *const buffers[] = {a->x.data,
                             a->dt.data,
                             a->z.data,
                             a->A.data,
                             a->B.data,
                             a->C.data,
                             a->D.data,
                             a->dt_bias.data,
                             a->state_in.data,
                             outputs->out.data,
                             outputs->state_out.data,
                             g->x.data,
                             g->dt.data,
                             g->z.data,
                             g->state_in.data,
                             SLOT_BUFFERS(j),
                             j->workspace.data,
                             j->saved.data};
    const arguments list = {&call, sizeof call, buffers, COUNT_OF(buffers), 0};
    const char *const *source =
        backward ? scan_selective_scan_backward_cl : scan_selective_scan_forward_cl;
    cl_kernel function;
    if (call.segments.row_parts > 1) {
        TRY(scan_kernel(j, source, backward ? "scan_reduce" : "scan_forward", &function));
        TRY(launch_segments(j, &call.segments, function, list, call.slices, call.states));
        TRY(propagate_carries(j, &call.segments, call.boundaries,
                              (int64_t)call.states * call.channels, backward));
    }
    call.second_pass = true;
    TRY(scan_kernel(j, source, backward ? "scan_backward" : "scan_forward", &function));
    return launch_segments(j, &call.segments, function, list, call.slices, call.states);
}

static lr_status sum_slab(const job *j, const scan_call *c, int64_t first) {
    const lr_selective_scan_args *g = &j->grads.selective_scan;
    const lr_tensor slabs[] = {view_slab(&g->B, first, SCAN_SLAB),
                               view_slab(&g->C, first, SCAN_SLAB),
                               view_slab(&g->A, first, SCAN_SLAB)};
    const int64_t each = c->tokens * c->states;
    for (int which = 0; which < 2; which++)
        TRY(sum_token_parts(j, &c->segments.sequences, &slabs[which], c->projections + which * each,
                            c->group_slices, 2 * each));
    const int64_t channels = c->channels;
    const int64_t pitch = SCAN_PARTIAL_ROWS * channels;
    const int64_t scalars = c->parameters + SCAN_SLAB * channels;
    TRY(sum_parameter_parts(j, &slabs[2], c->parameters, c->segments.ids, pitch));
    if (!c->last_slab)
        return LR_OK;
    TRY(sum_parameter_parts(j, &g->D, scalars, c->segments.ids, pitch));
    return sum_parameter_parts(j, &g->dt_bias, scalars + channels, c->segments.ids, pitch);
}

lr_status opencl_selective_scan_run(const job *j, const plan *p) {
    const sequences_layout s = make_sequences(j, 0, p);
    TRY(run_schedule(j, &s));
    for (int64_t first = 0; first < j->size.of[STATE_DIM]; first += SCAN_SLAB) {
        const scan_call call = slab_call(j, p, first);
        if (!j->backward || j->recomputes)
            TRY(run_passes(j, call, first, false));
        if (!j->backward)
            continue;
        TRY(run_passes(j, call, first, true));
        TRY(sum_slab(j, &call, first));
    }
    return LR_OK;
}
