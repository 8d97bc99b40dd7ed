/* Tensors as kernels take them. This file is both C and OpenCL C. */
#ifndef BACKEND_OPENCL_RUNTIME_LAYOUT_H
#define BACKEND_OPENCL_RUNTIME_LAYOUT_H

#include "core/anywhere.h"

#define LANES 16        /* the work-items of a sub-group */
#define PLAIN_ITEMS 256 /* the work-items of a work-group that uses no sub-groups */

/* The bodies of primitives/tile.cl, and the size of its self-test. */
#define TILE_PLAIN 1
#define TILE_DPAS 2
#define TILE_PTX 3
#define TILE_FMA 4
#define TILE_CHECK_SIDE 32

/* Where a tensor of rank 4 or less lies in its buffer, in elements. */
typedef struct {
    int64_t offset;
    int64_t strides[4];
    int64_t rows;  /* shape[0] */
    int32_t dtype; /* 0 if the tensor is absent */
    /* Its last axis is dense, and each row consists of pieces that are aligned to 16 bytes. */
    int32_t has_pieces;
} layout;

#endif
