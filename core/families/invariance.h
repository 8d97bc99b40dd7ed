/* How the algorithm `invariant` divides a sequence between the chunked and the recurrent form.
 *
 * A prompt may be cut at any multiple of INVARIANT_CUT tokens. Its last part is then a sequence of
 * its own, which is recurrent if it is short, as drafts and decode steps are. So the same tokens
 * must be recurrent in the whole prompt too. They are its remainder. Every backend's chunks divide
 * INVARIANT_CUT. */
#ifndef CORE_FAMILIES_INVARIANCE_H
#define CORE_FAMILIES_INVARIANCE_H

#include "core/anywhere.h"

enum { INVARIANT_CUT = 64, INVARIANT_SHORTEST_CHUNKED = 12 };

/* Returns how many tokens come before the remainder. */
ANYWHERE int64_t invariant_chunked_tokens(int64_t length) {
    const int64_t last = length & (INVARIANT_CUT - 1);
    return last < INVARIANT_SHORTEST_CHUNKED ? length - last : length;
}

#endif
