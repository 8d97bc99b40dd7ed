/* The disk cache of built programs, in $LINREC_CACHE_DIR, $XDG_CACHE_HOME/linrec or
 * ~/.cache/linrec.
 *
 * The cache only saves time, so nothing here reports a failure. A missing or damaged entry is built
 * again, and an entry that cannot be written is skipped. */
#ifndef BACKEND_OPENCL_RUNTIME_CACHE_H
#define BACKEND_OPENCL_RUNTIME_CACHE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EMPTY_HASH UINT64_C(0xcbf29ce484222325)
uint64_t hash_text(uint64_t hash, const char *text);

/* Returns the bytes stored under a key, which the caller frees, or NULL. */
unsigned char *cache_read(uint64_t key, size_t *size);
void cache_write(uint64_t key, const unsigned char *bytes, size_t size);

/* The same for whether a check passed. The first returns false if there is no entry. */
bool cache_read_verdict(uint64_t key, bool *passed);
void cache_write_verdict(uint64_t key, bool passed);

#endif
