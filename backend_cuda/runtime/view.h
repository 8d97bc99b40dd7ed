/* Tensors as kernels take them. Host code is C, so this file is too. */
#ifndef BACKEND_CUDA_RUNTIME_VIEW_H
#define BACKEND_CUDA_RUNTIME_VIEW_H

#include "core/dtypes.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The most axes that a field of any op may have. */
enum { VIEW_RANK = 4 };

typedef struct {
    char *data; /* element [0, ..., 0], or null if the tensor is absent */
    int64_t strides[VIEW_RANK];
    int64_t rows; /* shape[0] */
    int32_t dtype;
    /* The alignment, up to 16 bytes, of each line along the adjacent axis. It is 0 if neither of
     * the last two axes is adjacent. */
    int32_t alignment;
} view;

/* Tokens [begin, end) of one batch row. */
typedef struct {
    int64_t row;
    int64_t begin;
    int64_t end;
} span;

view make_view(const lr_tensor *tensor);

#ifdef __cplusplus
}
#endif
#endif
