/* What the fakes share, and the allocator and the loader that the linker's --wrap gives the
 * library. */
#include "fakes.h"

#include "core/system.h"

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

void *__wrap_allocate_aligned(size_t alignment, size_t bytes) {
    return FAILS ? NULL : counted(allocate_aligned(alignment, bytes));
}

void __wrap_free_aligned(void *memory) {
    fake.alive -= memory != NULL;
    free_aligned(memory);
}

void __wrap_free(void *memory) {
    delete_object(memory);
}

void *__wrap_open_library(const char *name) {
    return open_library(name && !strcmp(name, "libcuda.so.1") ? "liblinrec_fakes.so" : name);
}

const char *__wrap_built_architectures(void) {
    return fake.architectures;
}
/* NOLINTEND(bugprone-reserved-identifier) */
