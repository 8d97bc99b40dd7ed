/* The gate in front of the kernels on matrix units.
 *
 * Intel's compiler accepts a wrong build in silence: it emits DPAS for devices that have none, and
 * none at all for the wrong number of lanes. A device therefore uses tiles only if
 *
 * 1. it lists the extensions, or is an NVIDIA GPU of compute capability 8.0 or more;
 * 2. it returns the exact bits of tile_check.cl; and
 * 3. each program agrees with the FMA kernels on a small problem, which common/trial.h checks.
 *
 * These checks use a queue and buffers of their own, and their verdicts are kept in the disk cache.
 * One that fails is never an error: the FMA kernels run instead. */
#ifndef BACKEND_OPENCL_RUNTIME_MATRIX_UNITS_H
#define BACKEND_OPENCL_RUNTIME_MATRIX_UNITS_H

#include "backend_opencl/runtime/program.h"

/* Takes the first two steps, sets d->tiles, and adds the verdict to the device's description. It
 * fails only for a bad LINREC_OPENCL_TILES. If it needs a context and `d` has none, it makes one.
 */
lr_status find_matrix_units(opencl_device *d);

/* Returns a recipe with the options that choose the device's body of tile.cl. */
recipe tile_recipe(const opencl_device *d, const char *const *sources);

/* Returns the work-items that hold `columns` columns of a tile. */
static inline int64_t tile_items(const opencl_device *d, int64_t columns) {
    return d->tiles.lanes == 32 ? 2 * columns : columns;
}

/* Adds a failed trial to the device's description. If it is `lasting`, later processes say so too.
 */
void note_failed_trial(opencl_device *d, const char *what, bool lasting);

#endif
