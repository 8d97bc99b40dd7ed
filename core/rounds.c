#include "core/rounds.h"

#include "core/families/intervals.h"

/* The regions of the whole call's plan. */
enum { INTERVALS, CARRIED, ROUND_WORKSPACE };

/* How a state gets from one round to the next. */
typedef enum {
    /* There is one round, in which the recurrent kernel stores every snapshot. */
    AT_ONCE,
    /* There is one round too, in which the backend runs each sequence's intervals one after
     * another.
     */
    CHAINED,
    /* That kernel takes each sequence up to its last snapshot, and a second round takes the rest.
     * The state waits in the workspace. */
    DRAFTS_FIRST,
    /* An interval starts from the snapshot that the interval before it has stored. */
    THROUGH_POOL,
    /* A 16-bit pool would round that state, so it waits in the workspace. After each round, a call
     * without tokens copies it to the pool. */
    THROUGH_WORKSPACE,
} route;

typedef struct {
    lr_context *context;
    const job *whole;
    const plan *plan;
    route route;
    bool runs;
    int64_t most_bytes; /* that any round needs of the workspace */
} runner;

static lr_tensor *find_tensor(const lr_op *op, any_args *args, int32_t purpose) {
    const field *f = op->fields;
    while (f->purpose != purpose)
        f++;
    return tensor_in(args, f);
}

static const lr_tensor *pool_of(const job *j) {
    return find_tensor(j->op, (any_args *)&j->args, LR_PURPOSE_STATE_OUT);
}

static int32_t algorithm_of(const job *j) {
    for (int i = 0; i < j->op->field_count; i++)
        if (j->op->fields[i].choices == algorithm_names)
            return *(const int32_t *)((const char *)&j->args + j->op->fields[i].offset);
    return LR_ALGORITHM_AUTO;
}

bool needs_rounds(const job *j) {
    return j->sequences.snapshot_slots->dtype && j->op->snapshots != STORES_ALL_SNAPSHOTS;
}

static route general_route(const job *j) {
    if (j->op->snapshots == STORES_DRAFTS && !j->sequences.snapshot_tokens->dtype)
        return DRAFTS_FIRST;
    return pool_of(j)->dtype == LR_F32 ? THROUGH_POOL : THROUGH_WORKSPACE;
}

static const kernel *kernel_of(const lr_context *context, const job *j) {
    return &context->backend->kernels(context->device)[j->op->id];
}

static bool may_chain(const lr_context *context, const job *j) {
    return general_route(j) == THROUGH_POOL && kernel_of(context, j)->can_chain;
}

/* A packed draft step may hide a long sequence, whose bits `invariant` must keep. */
static route choose_route(const lr_context *context, const job *j) {
    const int32_t algorithm = algorithm_of(j);
    const bool may_hide = j->sequences.offsets->dtype && algorithm == LR_ALGORITHM_INVARIANT;
    const bool recurrent = algorithm == LR_ALGORITHM_RECURRENT || (is_draft_step(j) && !may_hide);
    if (general_route(j) == DRAFTS_FIRST && recurrent)
        return AT_ONCE;
    return may_chain(context, j) && kernel_of(context, j)->can_chain(j) ? CHAINED
                                                                        : general_route(j);
}

/* ---- What the rounds keep in the workspace ---- */

static lr_tensor in_region(const runner *x, int region, lr_tensor view) {
    return in_workspace(x->whole, x->plan->region[region], view);
}

static lr_tensor all_intervals(const runner *x) {
    const int64_t *size = x->whole->size.of;
    const int64_t shape[] = {x->route == DRAFTS_FIRST ? 2 : size[SNAPSHOTS] + 1,
                             size[SEQUENCES] + 1, sizeof(interval) / sizeof(int64_t)};
    return in_region(x, INTERVALS, view_dense(x->context->backend->memory, LR_I64, 3, shape));
}

/* Views one member of a round's intervals as an index tensor. */
#define MEMBER(x, round, name) member_at(x, round, offsetof(interval, name))
static lr_tensor member_at(const runner *x, int64_t round, size_t offset) {
    const int64_t sequences = x->whole->size.of[SEQUENCES];
    const int64_t count = sequences + (offset == offsetof(interval, begin));
    lr_tensor view =
        in_region(x, INTERVALS, view_dense(x->context->backend->memory, LR_I64, 1, &count));
    view.strides[0] = sizeof(interval) / sizeof(int64_t);
    view.offset += (uint64_t)(round * (sequences + 1)) * sizeof(interval) + offset;
    return view;
}

static lr_tensor carried_pool(const runner *x) {
    const lr_tensor pool = wide_pool_like(pool_of(x->whole), x->whole->size.of[SEQUENCES],
                                          x->context->backend->memory);
    return in_region(x, CARRIED, pool);
}

/* ---- One round ---- */

/* The rounds number tokens through the whole batch, so its rows must follow each other in memory.
 * No round may stage an output by itself, since it would copy back the tokens of the others. */
static void stage_for_rounds(const job *j, plan *p) {
    for (int i = 0; i < j->op->field_count; i++) {
        const field *f = &j->op->fields[i];
        lr_tensor joined;
        if (f->axes[1] == TIME && lr_tensor_elements(job_tensor(j, i)) &&
            (!view_join(job_tensor(j, i), 0, &joined) ||
             (f->role & OUT && !view_has_dense_rows(job_tensor(j, i)))))
            p->staged[0][i] = (int8_t)job_tensor(j, i)->dtype;
    }
}

/* Returns the whole call's descriptor as one packed row, without its snapshots. */
static any_args packed_args(const runner *x) {
    const job *j = x->whole;
    any_args args = j->args;
    EACH_TENSOR (f, j->op) {
        lr_tensor *view = tensor_in(&args, f);
        lr_tensor joined;
        if (f->axes[1] == SNAPSHOTS)
            *view = (lr_tensor){0};
        if (f->axes[1] != TIME || !view->dtype)
            continue;
        const int index = (int)(f - j->op->fields);
        if (!x->runs && x->plan->staged[0][index])
            *view = output_view(j, view->memory, index);
        view->strides[1] = view_join(view, 0, &joined) ? joined.strides[0] : 0;
        view->shape[1] *= view->shape[0];
        view->shape[0] = 1;
    }
    return args;
}

/* A pool, with each sequence's row in it. */
typedef struct {
    lr_tensor pool;
    lr_tensor slots;
} rows;

static void read_from(const runner *x, any_args *args, rows from) {
    *find_tensor(x->whole->op, args, LR_PURPOSE_STATE_IN) = from.pool;
    *find_tensor(x->whole->op, args, LR_PURPOSE_SLOTS_IN) = from.slots;
}

static void store_to(const runner *x, any_args *args, rows to) {
    *find_tensor(x->whole->op, args, LR_PURPOSE_STATE_OUT) = to.pool;
    *find_tensor(x->whole->op, args, LR_PURPOSE_SLOTS_OUT) = to.slots;
}

/* The whole call has been checked, so a round needs only the checks of a query. */
static lr_status take_round(runner *x, const any_args *args, round_fields round) {
    const job *j = x->whole;
    request r = request_within(j);
    r.job.round = round;
    r.job.workspace = in_region(x, ROUND_WORKSPACE, j->workspace);
    TRY(validate_request(x->context, args, NULL, true, &r));
    TRY(plan_request(x->context, &r));
    x->most_bytes = max64(x->most_bytes, r.plan.workspace_bytes);
    return x->runs ? run_request(x->context, &r) : LR_OK;
}

static lr_status take_intervals(runner *x, int64_t round) {
    const job *j = x->whole;
    const rows in_workspace = {carried_pool(x), MEMBER(x, round, carried)};
    const rows in_pool = {*pool_of(j), MEMBER(x, round, to)};
    round_fields fields = {
        .ends = MEMBER(x, round, end), .continues = round > 0, .is_step = is_draft_step(j)};
    any_args args = packed_args(x);
    /* The first round takes the caller's own offsets, and so reports the bad ones. */
    if (round > 0 || !j->sequences.offsets->dtype)
        *find_tensor(j->op, &args, LR_PURPOSE_SEQ_OFFSETS) = MEMBER(x, round, begin);
    if (round > 0)
        read_from(x, &args,
                  x->route == THROUGH_POOL ? (rows){*pool_of(j), MEMBER(x, round, from)}
                                           : in_workspace);
    else if (!j->sequences.slots_in->dtype) /* a round in place needs both lists */
        *find_tensor(j->op, &args, LR_PURPOSE_SLOTS_IN) = in_workspace.slots;
    store_to(x, &args, x->route == THROUGH_WORKSPACE ? in_workspace : in_pool);

    if (x->route == DRAFTS_FIRST && round == 0) {
        store_to(x, &args, (rows){in_workspace.pool, MEMBER(x, 1, carried)});
        *find_tensor(j->op, &args, LR_PURPOSE_SNAPSHOT_SLOTS) = *j->sequences.snapshot_slots;
        fields.snapshot_pool = *pool_of(j);
    }
    return take_round(x, &args, fields);
}

/* A sequence without tokens passes its state through. */
static lr_status copy_to_pool(runner *x, int64_t round) {
    const job *j = x->whole;
    any_args args = packed_args(x);
    EACH_TENSOR (f, j->op)
        if (f->axes[1] == TIME) {
            tensor_in(&args, f)->shape[0] = j->size.of[SEQUENCES];
            tensor_in(&args, f)->shape[1] = 0;
        }
    *find_tensor(j->op, &args, LR_PURPOSE_SEQ_OFFSETS) = (lr_tensor){0};
    read_from(x, &args, (rows){carried_pool(x), MEMBER(x, round, carried)});
    store_to(x, &args, (rows){*pool_of(j), MEMBER(x, round, to)});
    return take_round(x, &args, (round_fields){0});
}

/* The rows of a batch take their offsets from the first intervals. */
static lr_status take_chain(runner *x) {
    const job *j = x->whole;
    any_args args = packed_args(x);
    *find_tensor(j->op, &args, LR_PURPOSE_SNAPSHOT_SLOTS) = *j->sequences.snapshot_slots;
    *find_tensor(j->op, &args, LR_PURPOSE_SNAPSHOT_TOKENS) = *j->sequences.snapshot_tokens;
    if (!j->sequences.offsets->dtype)
        *find_tensor(j->op, &args, LR_PURPOSE_SEQ_OFFSETS) = MEMBER(x, 0, begin);
    return take_round(x, &args, (round_fields){0});
}

static lr_status take_rounds(runner *x, int64_t count) {
    for (int64_t round = 0; round < count; round++) {
        TRY(take_intervals(x, round));
        if (x->route == THROUGH_WORKSPACE)
            TRY(copy_to_pool(x, round));
    }
    return LR_OK;
}

/* ---- The whole call ---- */

/* A call has room for every route that a call of other sizes could take, so that its workspace does
 * not shrink as it grows. Rounds after the second are like that one. */
lr_status plan_rounds(lr_context *context, request *r) {
    const job *j = &r->job;
    plan *p = &r->plan;
    const route chosen = choose_route(context, j);
    const bool at_once = chosen == AT_ONCE;
    runner x = {context, j, p, .route = general_route(j)};
    p->name = at_once || chosen == CHAINED ? "with snapshots" : "with snapshots, in rounds";
    if (at_once)
        TRY(take_round(&x, &j->args, (round_fields){0}));
    else
        stage_for_rounds(j, p);
    if (!at_once || (j->sequences.offsets->dtype && algorithm_of(j) != LR_ALGORITHM_RECURRENT)) {
        const lr_tensor intervals = all_intervals(&x);
        const lr_tensor carried = carried_pool(&x);
        p->region[INTERVALS] = plan_reserve(p, 1, view_bytes(&intervals));
        p->region[CARRIED] = plan_reserve(p, x.route != THROUGH_POOL, view_bytes(&carried));
        stage_reserve(j, p, &r->staged);
        if (p->workspace_bytes >= MAX_BYTES) /* which the caller refuses */
            return LR_OK;
        TRY(take_rounds(&x, 2));
        if (may_chain(context, j))
            TRY(take_chain(&x));
    }
    p->region[ROUND_WORKSPACE] = plan_reserve(p, 1, x.most_bytes);
    return LR_OK;
}

lr_status run_rounds(lr_context *context, request *r) {
    job *j = &r->job;
    runner x = {context, j, &r->plan, choose_route(context, j), .runs = true};
    if (!has_work(j))
        return LR_OK;
    log_request(context, r);
    if (x.route == AT_ONCE)
        return take_round(&x, &j->args, (round_fields){0});

    const lr_tensor intervals = all_intervals(&x);
    staged_originals originals;
    TRY(stage_inputs(context, j, &r->plan, &r->staged, &originals));
    if (x.route != CHAINED || !j->sequences.offsets->dtype)
        TRY(context->backend->cut_sequences(j, &intervals, x.route == DRAFTS_FIRST));
    TRY(x.route == CHAINED ? take_chain(&x) : take_rounds(&x, intervals.shape[0]));
    return stage_outputs(context, j, &r->plan, &originals);
}
