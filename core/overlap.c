/* Proofs that views share memory. Deciding that in general is a knapsack problem, so these
 * functions look for the witnesses that real mistakes leave, and let everything else pass. */
#include "core/view.h"

#include "core/arithmetic.h"

#include <stdlib.h>
#include <string.h>

/* Finds the distance from the first element of `a` to that of `b`. Returns false if they cannot be
 * in one buffer. */
static bool distance_between(const lr_tensor *a, const lr_tensor *b, int64_t *bytes) {
    if (a->memory != b->memory || !a->data || !b->data)
        return false;
    *bytes = (int64_t)((uintptr_t)b->data + b->offset - (uintptr_t)a->data - a->offset);
    return a->memory != LR_MEMORY_OPENCL || a->data == b->data;
}

bool views_equal(const lr_tensor *a, const lr_tensor *b) {
    int64_t distance;
    return distance_between(a, b, &distance) && !distance && a->dtype == b->dtype &&
           !memcmp(a->shape, b->shape, sizeof a->shape) &&
           !memcmp(a->strides, b->strides, sizeof a->strides);
}

static int64_t common_divisor(int64_t a, int64_t b) {
    while (b) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

bool view_overlaps_itself(const lr_tensor *view) {
    if (!lr_tensor_elements(view))
        return false;
    for (int a = 0; a < view->rank; a++) {
        if (view->shape[a] == 1)
            continue;
        if (!view->strides[a])
            return true;
        for (int b = 0; b < a; b++) { /* do steps along two axes meet? */
            const int64_t step_a = llabs(view->strides[a]);
            const int64_t step_b = llabs(view->strides[b]);
            const int64_t unit = common_divisor(step_a, step_b);
            if (step_b / unit < view->shape[a] && step_a / unit < view->shape[b])
                return true;
        }
    }
    int64_t low;
    int64_t high;
    view_reach(view, &low, &high);
    return view_bytes(view) > high - low;
}

/* Returns whether a view contains the byte that lies `at` above its lowest, by taking its longest
 * strides first. */
static bool holds_byte(const lr_tensor *view, int64_t at) {
    const int64_t element = lr_dtype_size(view->dtype);
    if (at < 0)
        return false;
    bool used[LR_MAX_RANK] = {false};
    for (int round = 0; round < view->rank; round++) {
        int longest = -1;
        for (int axis = 0; axis < view->rank; axis++)
            if (!used[axis] &&
                (longest < 0 || llabs(view->strides[axis]) > llabs(view->strides[longest])))
                longest = axis;
        used[longest] = true;
        const int64_t step = llabs(view->strides[longest]) * element;
        if (step)
            at -= step * (at / step < view->shape[longest] ? at / step : view->shape[longest] - 1);
    }
    return at < element;
}

/* The witness is the lowest or highest byte of one view, found in the other. */
bool views_overlap(const lr_tensor *a, const lr_tensor *b) {
    int64_t distance;
    if (!distance_between(a, b, &distance) || distance > MAX_BYTES || distance < -MAX_BYTES)
        return false;
    int64_t a_low;
    int64_t a_high;
    int64_t b_low;
    int64_t b_high;
    view_reach(a, &a_low, &a_high);
    view_reach(b, &b_low, &b_high);
    b_low += distance;
    b_high += distance;
    if (a_high <= b_low || b_high <= a_low || !lr_tensor_elements(a) || !lr_tensor_elements(b))
        return false;
    return holds_byte(a, b_low - a_low) || holds_byte(a, b_high - 1 - a_low) ||
           holds_byte(b, a_low - b_low) || holds_byte(b, a_high - 1 - b_low);
}
