/* Integer helpers for sizes, which are never negative. */
#ifndef CORE_ARITHMETIC_H
#define CORE_ARITHMETIC_H

#include "core/anywhere.h"

#include <stdint.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* No tensor or workspace may reach this many bytes, which leaves room to add a few of them. */
#define MAX_BYTES ((int64_t)1 << 56)

ANYWHERE int64_t min64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

ANYWHERE int64_t max64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

ANYWHERE int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

ANYWHERE int64_t round_up(int64_t a, int64_t multiple) {
    return ceil_div(a, multiple) * multiple;
}

/* Returns the first of `from`, 2 `from`, 4 `from` and so on that is at least `size`. */
ANYWHERE int64_t double_up(int64_t size, int64_t from) {
    while (from < size)
        from *= 2;
    return from;
}

/* Returns a * b, or MAX_BYTES if the product is larger. */
static inline int64_t capped_product(int64_t a, int64_t b) {
    int64_t product;
    return __builtin_mul_overflow(a, b, &product) ? MAX_BYTES : min64(product, MAX_BYTES);
}

#endif
