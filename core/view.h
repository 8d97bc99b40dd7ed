/* The geometry of tensor views. Nothing here touches their data. */
#ifndef CORE_VIEW_H
#define CORE_VIEW_H

#include "core/dtypes.h"

/* Element [0, ..., 0] of a host or CUDA view. Null for an absent one. */
static inline void *view_start(const lr_tensor *tensor) {
    return tensor->data ? (char *)tensor->data + tensor->offset : (void *)0;
}

/* Checks a handle on its own and puts it in the form that the rest of the library assumes: zero in
 * everything that is unused, the strides of axes of extent 1 included. */
lr_status view_accept(const char *name, lr_tensor *view);

/* A dense row-major view, without data. */
lr_tensor view_dense(int32_t memory, int32_t dtype, int32_t rank, const int64_t *shape);

/* A dense f32 pool, without data, whose rows have the shape and the memory order of another's. */
lr_tensor wide_pool_like(const lr_tensor *pool, int64_t rows, int32_t memory);

/* At most `count` indices of the last axis, from `first`. An absent view stays absent. */
lr_tensor view_slab(const lr_tensor *view, int64_t first, int64_t count);

/* Views the last axis, from `first` on, as two axes [count, width]. */
lr_tensor view_rows(lr_tensor view, int64_t first, int64_t count, int64_t width);

/* Repeats the first `width` elements of a dense row along all but the last axis of `like`. */
lr_tensor view_repeated(const lr_tensor *row, const lr_tensor *like, int64_t width);

/* Joins an axis with the next, if one stride can serve both. Returns false otherwise. */
bool view_join(const lr_tensor *view, int axis, lr_tensor *joined);

int64_t view_bytes(const lr_tensor *view);
bool view_is_dense(const lr_tensor *view);

/* The bytes that a view with elements reaches, as [low, high) from its element [0, ..., 0]. */
void view_reach(const lr_tensor *view, int64_t *low, int64_t *high);

/* Whether elements along the last axis are adjacent. */
bool view_has_dense_rows(const lr_tensor *view);

/* The largest power of two, up to 16, that divides the address of every run along `axis`. */
int view_alignment(const lr_tensor *view, int axis);

bool views_equal(const lr_tensor *a, const lr_tensor *b);

/* These say true only with proof, so interleaved slices of one buffer pass. */
bool view_overlaps_itself(const lr_tensor *view);
bool views_overlap(const lr_tensor *a, const lr_tensor *b);

/* Returns element 0 of the last axis, in a view of one axis less. */
static inline lr_tensor view_without_last_axis(const lr_tensor *whole) {
    lr_tensor rest = *whole;
    rest.rank--;
    rest.shape[rest.rank] = rest.strides[rest.rank] = 0;
    return rest;
}

#endif
