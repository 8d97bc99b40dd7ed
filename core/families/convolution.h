/* Questions about a causal_conv job that every backend asks. */
#ifndef CORE_FAMILIES_CONVOLUTION_H
#define CORE_FAMILIES_CONVOLUTION_H

#include "core/backend.h"

enum { SHORTEST_BY_TIME = 16 }; /* a shorter sequence would leave most of a GPU's lanes idle */

/* Returns whether the job has long sequences whose tokens are adjacent in memory, so that lanes
 * should run along time. */
static inline bool runs_by_time(const job *j) {
    const int64_t *strides = j->args.causal_conv.x.strides;
    return strides[1] == 1 && strides[2] != 1 && j->size.of[TIME] >= SHORTEST_BY_TIME &&
           !is_decode_step(j);
}

static inline bool wants_filter(const job *j) {
    return j->grads.causal_conv.weight.dtype || j->grads.causal_conv.bias.dtype;
}

/* Returns the size of one run's partial gradient of the filter, [taps + 1, channels] with the bias
 * last. */
static inline int64_t filter_floats(const job *j) {
    return (j->size.of[TAPS] + 1) * j->size.of[CHANNELS];
}

#endif
