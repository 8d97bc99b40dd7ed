/* The host's side of primitives/tile_check.cl. */
#ifndef BACKEND_OPENCL_RUNTIME_TILE_CHECK_H
#define BACKEND_OPENCL_RUNTIME_TILE_CHECK_H

#include "backend_opencl/runtime/program.h"

/* Runs the self-test, and sets `exact` if its bits are right. If `d` has no context, it gets one.
 */
lr_status run_tile_check(opencl_device *d, const recipe *r, int64_t items, bool *exact);

#endif
