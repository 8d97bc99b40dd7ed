/* How a kernel tells the host of an offset or slot that was out of range: it stores one word, which
 * the context's next call or wait finds. The word is 0 until then, and the last store wins.
 * This file is C, and OpenCL programs include it too. */
#ifndef CORE_INDEX_FAULT_H
#define CORE_INDEX_FAULT_H

/* The word is the index's position times INDEX_FAULT_KINDS, plus one of these. For a snapshot, the
 * position is its sequence. */
enum { BAD_OFFSET = 1, BAD_SLOT_IN, BAD_SLOT_OUT, BAD_SNAPSHOT, INDEX_FAULT_KINDS };

#endif
