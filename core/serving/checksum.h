#ifndef CORE_SERVING_CHECKSUM_H
#define CORE_SERVING_CHECKSUM_H

#include <stdint.h>

/* XXH64 with a seed of 0, of bytes at any alignment. It runs at the speed of memory. */
uint64_t checksum(const void *bytes, uint64_t length);

#endif
