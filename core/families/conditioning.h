/* When a chunk of the delta rule needs more precision than one 16-bit term gives.
 *
 * A chunk solves (I + strict_lower(L)) U = diag(beta) R, where L is diag(beta) K K^T with the
 * decays between its tokens. If keys are alike, the updates U cancel one another in every later
 * sum, but their rounding errors do not. If beta is near 2, each token reflects the state and
 * forgets nothing, so errors add up over the whole sequence.
 *
 * The limits come from a model of the roundings, on keys at every cosine, in runs and in cycles.
 * Random keys of 64 elements with beta up to 1 give about an eighth of either. */
#ifndef CORE_FAMILIES_CONDITIONING_H
#define CORE_FAMILIES_CONDITIONING_H

#include "core/anywhere.h"

#ifndef __OPENCL_VERSION__
#include <stdbool.h>
#endif

/* From a diagonal entry of L: the square of the token's negative eigenvalue, if it has one. */
ANYWHERE float reflection_of(float entry) {
    return entry > 1 ? (entry - 1) * (entry - 1) : 0;
}

/* From three sums over a chunk: the squares of L below its diagonal, those on it, and the
 * reflections. They are scaled to 64 tokens, where the ratio of the first two is 31.5 times the
 * keys' mean squared cosine. */
ANYWHERE bool is_ill_conditioned(float below, float diagonal, float reflection, int tokens) {
    below *= 64.0F * 63 / (float)(tokens * (tokens - 1));
    diagonal *= 64.0F / (float)tokens;
    reflection *= 64.0F / (float)tokens;
    return below + 3 * reflection > 96 || (below > 3.5F * diagonal && diagonal > 0.03F);
}

#endif
