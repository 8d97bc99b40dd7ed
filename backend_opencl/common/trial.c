#include "backend_opencl/common/trial.h"

#include "core/element.h"
#include "core/host.h"

#include <math.h>

typedef struct {
    lr_tensor *view; /* in the small job */
    const field *field;
    bool is_result;
    const void *previous; /* the values that this input has to oppose, or NULL */
    void *host[2];        /* an input's values, or a result in FMAs and on matrix units */
} operand;

typedef struct {
    const job *real;
    job job;
    operand operands[2 * MAX_FIELDS];
    int count;
} problem;

/* The first half of a tensor has either sign. The second is positive, which makes its keys alike,
 * so that the trial also takes the path for ill-conditioned chunks. */
static void fill(const operand *x, uint32_t seed) {
    const int64_t count = lr_tensor_elements(x->view);
    const bool opposes = x->previous;
    for (int64_t i = 0; i < count; i++) {
        seed = seed * 1664525 + 1013904223;
        const float unit = (float)(seed >> 8) / (1 << 24);
        const bool is_signed = x->field->values != LR_VALUES_FRACTION &&
                               (2 * i < count || x->field->values != LR_VALUES_UNIT_ROWS);
        const float value = x->field->values == LR_VALUES_LOG_DECAY ? -0.01F - 0.05F * unit
                            : is_signed                             ? 2 * unit - 1
                                                                    : unit;
        const float against =
            opposes ? -load_float(x->previous, LR_BF16, i) * unit / (float)x->view->shape[3] : 0;
        store_float(x->host[0], x->view->dtype, i, x->is_result ? NAN : opposes ? against : value);
    }
}

static lr_status move(const job *j, const operand *x, int side, bool to_device) {
    lr_tensor host = *x->view;
    host.memory = LR_MEMORY_HOST;
    host.data = x->host[side];
    return opencl_transfer(j->device, j->queue, to_device ? x->view : &host,
                           to_device ? &host : x->view);
}

static lr_status add_operand(problem *p, int index, bool is_gradient) {
    const job *j = &p->job;
    const field *f = &j->op->fields[index];
    operand *x = &p->operands[p->count++];
    *x = (operand){(lr_tensor *)(is_gradient ? job_gradient(j, index) : job_tensor(j, index)), f,
                   .is_result = f->role & (is_gradient ? IN : OUT)};
    *x->view = output_view(j, LR_MEMORY_OPENCL, index);
    if (f->shared_by == KEY_DIM && j->size.shared >> index & 1)
        *x->view = view_dense(LR_MEMORY_OPENCL, LR_F32, field_rank(f) - 1, x->view->shape);
    if (f->values == LR_VALUES_AGAINST_PREVIOUS && !is_gradient)
        x->previous = x[j->backward ? -2 : -1].host[0];
    x->view->dtype = f->type == LR_TYPE_FLOAT ? LR_F32 : LR_BF16;
    for (int side = 0; side < 2; side++)
        TRY(host_allocate(j->device, view_bytes(x->view), &x->host[side]));
    fill(x, (uint32_t)p->count * 2654435761U);
    return opencl_allocate(j->device, view_bytes(x->view), &x->view->data);
}

static lr_status add_operands(problem *p, const trial *t) {
    const job *j = &p->job;
    for (int i = 0; i < j->op->field_count; i++) {
        const field *f = &j->op->fields[i];
        if (!(f->role & (IN | OUT)) || f->type == LR_TYPE_INDEX ||
            (t->gives && !t->gives(p->real, f->name)))
            continue;
        if (!j->backward || f->role & IN)
            TRY(add_operand(p, i, false));
        if (j->backward)
            TRY(add_operand(p, i, true));
    }
    return LR_OK;
}

/* Results start as NaN, so a kernel that writes nothing cannot pass. */
static lr_status solve(problem *p, const trial *t, bool on_tiles) {
    job *j = &p->job;
    plan own = {0};
    TRY(t->plan(j, on_tiles, &own));
    for (const operand *x = p->operands; x < p->operands + p->count; x++)
        TRY(move(j, x, 0, true));
    TRY(opencl_allocate(j->device, max64(own.workspace_bytes, 1), &j->workspace.data));
    const lr_status status = t->run(j, &own);
    opencl_release(j->device, j->workspace.data);
    TRY(status);
    for (const operand *x = p->operands; x < p->operands + p->count; x++)
        if (x->is_result)
            TRY(move(j, x, on_tiles ? 1 : 0, false));
    return LR_OK;
}

/* The bounds are those of docs/ops.md for bf16. */
static bool agrees(const job *j, const operand *x) {
    const bool is_gate = x->field->type == LR_TYPE_FLOAT && !(x->field->role & POOL);
    const double bound = !j->backward ? 0.01 : is_gate ? 0.04 : 0.02;
    double errors = 0;
    double squares = 0;
    for (int64_t i = 0; i < lr_tensor_elements(x->view); i++) {
        const double want = load_float(x->host[0], x->view->dtype, i);
        const double error = load_float(x->host[1], x->view->dtype, i) - want;
        errors += error * error;
        squares += want * want;
    }
    return errors < bound * bound * squares;
}

/* Matrix units go first, while the host's copies of the results are still NaN. */
static lr_status compare(problem *p, const trial *t, bool *agreed) {
    cl_int error;
    job *j = &p->job;
    j->queue = cl.CreateCommandQueue(device_of(j)->context, device_of(j)->id, 0, &error);
    TRY(opencl_checked(error, "create a queue"));
    TRY(add_operands(p, t));
    TRY(solve(p, t, true));
    TRY(solve(p, t, false));
    *agreed = true;
    for (const operand *x = p->operands; x < p->operands + p->count; x++)
        *agreed &= !x->is_result || agrees(j, x);
    return LR_OK;
}

lr_status run_trial(const job *real, const trial *t, bool *agreed) {
    problem p = {
        .real = real,
        .job = {
            .op = real->op, .backward = real->backward, .act = LR_BF16, .device = real->device}};
    link_sequences(&p.job);
    p.job.size.of[BATCH] = p.job.size.of[SEQUENCES] = 1;
    t->shrink(real, &p.job);
    const lr_status status = compare(&p, t, agreed);

    for (const operand *x = p.operands; x < p.operands + p.count; x++) {
        if (x->view->data)
            opencl_release(real->device, x->view->data);
        host_release(real->device, x->host[0]);
        host_release(real->device, x->host[1]);
    }
    if (p.job.queue)
        cl.ReleaseCommandQueue(p.job.queue);
    return status;
}
