#include "posix.h"

#include <fenv.h>
#include <io.h>
#include <shlwapi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xmmintrin.h>

int rand_r(unsigned *seed) {
    *seed = *seed * 1664525 + 1013904223;
    return (int)(*seed >> 17);
}

int setenv(const char *name, const char *value, int overwrite) {
    return overwrite || !getenv(name) ? _putenv_s(name, value) : 0;
}

int unsetenv(const char *name) {
    return _putenv_s(name, "");
}

char *mkdtemp(char *pattern) {
    return _mktemp(pattern) && CreateDirectoryA(pattern, NULL) ? pattern : NULL;
}

int fnmatch(const char *pattern, const char *name, int flags) {
    (void)flags;
    return !PathMatchSpecA(name, pattern);
}

int glob(const char *pattern, int flags, void *on_error, glob_t *found) {
    (void)flags;
    (void)on_error;
    const int folder_length = (int)(strrchr(pattern, '/') - pattern);
    WIN32_FIND_DATAA entry;
    HANDLE search = FindFirstFileA(pattern, &entry);
    *found = (glob_t){0};
    for (BOOL more = search != INVALID_HANDLE_VALUE; more; more = FindNextFileA(search, &entry)) {
        char path[2 * MAX_PATH];
        if (entry.cFileName[0] == '.')
            continue;
        snprintf(path, sizeof path, "%.*s/%s", folder_length, pattern, entry.cFileName);
        if (found->gl_pathc == MOST_FOUND)
            abort();
        found->gl_pathv[found->gl_pathc++] = _strdup(path);
    }
    FindClose(search);
    return !found->gl_pathc;
}

void globfree(glob_t *found) {
    for (size_t i = 0; i < found->gl_pathc; i++)
        free(found->gl_pathv[i]);
}

void *map_memory(size_t bytes) {
    return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

int munmap(void *memory, size_t bytes) {
    (void)bytes;
    return !VirtualFree(memory, 0, MEM_RELEASE);
}

static void CALLBACK ring(void *unused, BOOLEAN fired) {
    (void)unused;
    (void)fired;
    raise(SIGALRM);
}

unsigned start_alarm(unsigned seconds) {
    static HANDLE timer;
    if (timer)
        DeleteTimerQueueTimer(NULL, timer, NULL);
    CreateTimerQueueTimer(&timer, NULL, ring, NULL, seconds * 1000, 0, WT_EXECUTEONLYONCE);
    return 0;
}

/* An exception traps unless its bit in this part of MXCSR is set. */
enum { MASK_SHIFT = 7 };

int fegetexcept(void) {
    return ~(int)_mm_getcsr() >> MASK_SHIFT & FE_ALL_EXCEPT;
}

int feenableexcept(int exceptions) {
    const int before = fegetexcept();
    _mm_setcsr(_mm_getcsr() & ~((unsigned)exceptions << MASK_SHIFT));
    return before;
}
