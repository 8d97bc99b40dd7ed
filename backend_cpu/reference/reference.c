#include "backend_cpu/reference/reference.h"

#include "core/element.h"
#include "core/host.h"

#include <stdlib.h>

static int64_t position(const lr_tensor *view, int64_t a, int64_t b, int64_t c, int64_t d) {
    return a * view->strides[0] + b * view->strides[1] + c * view->strides[2] +
           d * view->strides[3];
}

double get(const lr_tensor *view, int64_t a, int64_t b, int64_t c, int64_t d) {
    return view->dtype ? load_float(view_start(view), view->dtype, position(view, a, b, c, d)) : 0;
}

void put(const lr_tensor *view, int64_t a, int64_t b, int64_t c, int64_t d, double value) {
    if (view->dtype)
        store_float(view_start(view), view->dtype, position(view, a, b, c, d), (float)value);
}

double gate_factor(const lr_tensor *gate, int64_t a, int64_t b, int64_t c, int64_t d) {
    const double x = get(gate, a, b, c, d);
    return gate->dtype ? x * sigmoid(x) : 1;
}

void clear_token_outputs(const job *j) {
    const lr_tensor *outputs[MAX_TOKEN_OUTPUTS];
    for (int i = job_token_outputs(j, outputs); i-- > 0;)
        host_clear(outputs[i]);
}

bool next_sequence(const job *j, sequence *s) {
    const lr_tensor *offsets = j->sequences.offsets;
    const int64_t time = j->size.of[TIME];
    const int64_t index = s->index + 1;
    if (index == j->size.of[SEQUENCES])
        return false;
    if (!offsets->dtype) {
        *s = (sequence){index, index, 0, time};
        return true;
    }
    const int64_t begin = min64(max64(s->end, host_index(offsets, index)), time);
    const int64_t end = min64(max64(begin, host_index(offsets, index + 1)), time);
    *s = (sequence){index, 0, begin, end};
    return true;
}

int64_t pool_row(const lr_tensor *pool, const lr_tensor *slots, const sequence *s) {
    const int64_t row = slots->dtype ? host_index(slots, s->index) : s->index;
    return row >= 0 && row < pool->shape[0] ? row : -1;
}

static const char DESCRIPTION[] = "plain float64 loops, for checking results";

static void summarize(int index, device_summary *summary) {
    (void)index;
    summary->usable = true;
    append_text(summary->text, sizeof summary->text, "%s", DESCRIPTION);
}

static lr_status open_device(int index, const lr_context_options *options, device **opened) {
    (void)index;
    (void)options;
    device *d = calloc(1, sizeof *d);
    if (!d)
        return FAIL(LR_ERROR_MEMORY, "no memory for a device");
    d->threads = 1;
    append_text(d->description, sizeof d->description, "%s", DESCRIPTION);
    *opened = d;
    return LR_OK;
}

static const kernel *kernels(const device *d) {
    (void)d;
#define KERNEL_NAME(op, step) reference_##op##_##step
    static const kernel table[OP_COUNT] = KERNEL_TABLE;
    return table;
}

const backend reference_backend = {
    .name = "reference",
    .memory = LR_MEMORY_HOST,
    .count = host_count,
    .summarize = summarize,
    .open = open_device,
    .close = host_close,
    .kernels = kernels,
    .allocate = host_allocate,
    .release = host_release,
    .copy = host_copy,
};
