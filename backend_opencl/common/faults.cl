// How a kernel records a bad index for the host.
#include "backend_opencl/primitives/prelude.cl"
#include "core/index_fault.h"

// Many items may find a fault at once. Only 32-bit atomics are portable, so this writes the low
// half of the word, and positions saturate at a billion.
INLINE void record_fault(global uint *word, long position, int kind) {
    atomic_xchg(word, (uint)min(position, 1000000000L) * INDEX_FAULT_KINDS + kind);
}
