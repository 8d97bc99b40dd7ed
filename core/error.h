/* The per-thread error message, and the checks on structs that cross the ABI. */
#ifndef CORE_ERROR_H
#define CORE_ERROR_H

#include "core/system.h"

#include <linrec/linrec.h>
#include <stddef.h>

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const lr_status tried = (call);                                                            \
        if (tried != LR_OK)                                                                        \
            return tried;                                                                          \
    } while (0)

/* Sets this thread's message, whose arguments may include lr_last_error(). */
void set_error(const char *format, ...) PRINTF_LIKE(1);
#define FAIL(status, ...) (set_error(__VA_ARGS__), (lr_status)(status))

/* Appends to a string, cutting it at its capacity. */
void append_text(char *text, size_t capacity, const char *format, ...) PRINTF_LIKE(3);

/* Copies a caller's struct, which starts with its size, into `ours`. What it lacks becomes zero,
 * and a tail that we do not know must be zero. `first_size` is its size when first released. */
lr_status struct_read(const char *name, const void *theirs, void *ours, size_t size,
                      size_t first_size);

/* Copies `ours` into as much of a caller's result struct as it has, and zeroes any more. */
lr_status struct_write(const char *name, void *theirs, const void *ours, size_t size,
                       size_t first_size);

/* The size of a struct up to and including a member, for `first_size`. */
#define SIZE_THROUGH(type, member) (offsetof(type, member) + sizeof(((type *)0)->member))

#endif
