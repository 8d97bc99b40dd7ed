/* What the fakes share, and the allocator and the loader that the linker's --wrap gives the
 * library. */
#include "fakes.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

fake_state fake = {.capability = 90,
                   .architectures = "80-real 90",
                   .driver_version = "1",
                   .buffer_limit = INT64_C(4) << 30};

bool fails(const char *call) {
    if (!fake.countdown || --fake.countdown)
        return false;
    fake.failed = call;
    return true;
}

bool obeys(bool holds, const char *rule) {
    if (!holds)
        fake.misuse = rule;
    return holds;
}

void trace(uint64_t value) {
    fake.trace = fake.trace * 1000003 + value;
}

static void *counted(void *memory) {
    fake.alive += memory != NULL;
    return memory;
}

void *new_object(size_t bytes) {
    return counted(calloc(1, bytes));
}

void delete_object(void *object) {
    fake.alive -= object != NULL;
    free(object);
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
void *__wrap_malloc(size_t bytes) {
    return FAILS ? NULL : counted(malloc(bytes));
}

void *__wrap_calloc(size_t count, size_t bytes) {
    return FAILS ? NULL : counted(calloc(count, bytes));
}

void *__wrap_realloc(void *old, size_t bytes) {
    return !old ? __wrap_malloc(bytes) : FAILS ? NULL : realloc(old, bytes);
}

int __wrap_posix_memalign(void **memory, size_t alignment, size_t bytes) {
    const int error = FAILS ? ENOMEM : posix_memalign(memory, alignment, bytes);
    fake.alive += !error;
    return error;
}

void __wrap_free(void *memory) {
    delete_object(memory);
}

void *__wrap_dlopen(const char *name, int flags) {
    return dlopen(name && !strcmp(name, "libcuda.so.1") ? "liblinrec_fakes.so" : name, flags);
}

const char *__wrap_built_architectures(void) {
    return fake.architectures;
}
/* NOLINTEND(bugprone-reserved-identifier) */
