#include "backend_cpu/reference/reference.h"

#include "core/element.h"
#include "core/host.h"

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
    const lr_tensor *outputs[MAX_FIELDS];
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
    const int64_t end =
        j->round.ends.dtype ? host_index(&j->round.ends, index) : host_index(offsets, index + 1);
    *s = (sequence){index, 0, begin, clamped(end, begin, time)};
    return true;
}

int64_t pool_row(const lr_tensor *pool, const lr_tensor *slots, const sequence *s) {
    const int64_t row = slots->dtype ? host_index(slots, s->index) : s->index;
    return row >= 0 && row < pool->shape[0] ? row : -1;
}

int64_t snapshot_row(const job *j, const sequence *s, int64_t t) {
    const index_tables tables = describe_indices(j, -1);
    int fault = 0;
    return draft_row(&tables, s->index, t - s->begin, &fault);
}
