/* Which calls of linear attention take the kernels on matrix units, and at what sizes. */
#ifndef BACKEND_OPENCL_LINEAR_ATTENTION_TILES_H
#define BACKEND_OPENCL_LINEAR_ATTENTION_TILES_H

#include "backend_opencl/common/trial.h"
#include "backend_opencl/runtime/matrix_units.h"
#include "core/families/recurrence.h"

enum { NARROW_TILES = 64, WIDE_TILES = 128 };

static inline int tile_keys(int32_t key_dim) {
    return key_dim <= NARROW_TILES ? NARROW_TILES : WIDE_TILES;
}

/* Returns the columns of a work-group of the state pass. NVIDIA's needs the local memory for a
 * second stage, and Intel's would otherwise have too few threads for its local memory. */
static inline int tile_columns(const opencl_device *d, const recurrence *r) {
    return d->tiles.body == TILE_PTX || r->keyed || r->value_dim <= NARROW_TILES ? NARROW_TILES
                                                                                 : WIDE_TILES;
}

/* Returns whether a job with chunks is within their sizes, and its pass has passed the trial. */
bool attention_takes_tiles(const job *j, const trial *t);

/* The `shrink` of both passes' trials. */
void shrink_attention(const job *real, job *small);
bool attention_trial_gives(const job *j, const char *name);

#endif
