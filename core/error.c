#include "core/error.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum {
    MESSAGE_BYTES = 4096,     /* room for the start of a kernel compiler's log */
    MAX_STRUCT_BYTES = 65536, /* a larger size is an uninitialised one */
};

static _Thread_local char message[MESSAGE_BYTES];

const char *lr_last_error(void) {
    return message;
}

void set_error(const char *format, ...) {
    char text[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(message, text, strlen(text) + 1);
}

void append_text(char *text, size_t capacity, const char *format, ...) {
    const size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, capacity - used, format, arguments);
    va_end(arguments);
}

static lr_status declared_size(const char *name, const void *theirs, size_t size, size_t first_size,
                               uint64_t *declared) {
    if (!theirs)
        return FAIL(LR_ERROR_INVALID, "%s is null", name);
    memcpy(declared, theirs, sizeof *declared);
    if (*declared < first_size || *declared > MAX_STRUCT_BYTES)
        return FAIL(LR_ERROR_INVALID, "%s.size is %" PRIu64 ", but must be sizeof the struct (%zu)",
                    name, *declared, size);
    return LR_OK;
}

lr_status struct_read(const char *name, const void *theirs, void *ours, size_t size,
                      size_t first_size) {
    uint64_t declared;
    TRY(declared_size(name, theirs, size, first_size, &declared));
    for (size_t at = size; at < declared; at++)
        if (((const char *)theirs)[at])
            return FAIL(LR_ERROR_UNSUPPORTED,
                        "%s sets a field at byte %zu that this version of linrec does not know",
                        name, at);
    memset(ours, 0, size);
    memcpy(ours, theirs, declared < size ? declared : size);
    return LR_OK;
}

lr_status struct_write(const char *name, void *theirs, const void *ours, size_t size,
                       size_t first_size) {
    uint64_t declared;
    TRY(declared_size(name, theirs, size, first_size, &declared));
    memset(theirs, 0, declared);
    memcpy(theirs, ours, declared < size ? declared : size);
    memcpy(theirs, &declared, sizeof declared);
    return LR_OK;
}
