/* Addresses within a caller's tensors. */
#ifndef BACKEND_CPU_RUNTIME_VIEW_H
#define BACKEND_CPU_RUNTIME_VIEW_H

#include "core/view.h"

enum { CACHE_LINE = 64 };

/* Tokens [begin, end) of one row of the batch. */
typedef struct {
    int64_t row;
    int64_t begin;
    int64_t end;
} span;

/* Returns the address of element [a, b, c, 0, ...] of a view. */
static inline void *element_at(const lr_tensor *view, int64_t a, int64_t b, int64_t c) {
    const int64_t index = a * view->strides[0] + b * view->strides[1] + c * view->strides[2];
    return (char *)view_start(view) + index * float_bytes(view->dtype);
}

#endif
