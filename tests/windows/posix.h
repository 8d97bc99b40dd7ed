/* As much of POSIX and glibc as the tests use and MinGW-w64 lacks. Every test file gets this header
 * first, and the headers beside it are empty. */
#ifndef TESTS_WINDOWS_POSIX_H
#define TESTS_WINDOWS_POSIX_H

#include <math.h>
#include <signal.h>
#include <stddef.h>

#undef HUGE /* which is a tier here */

int rand_r(unsigned *seed);
int setenv(const char *name, const char *value, int overwrite);
int unsetenv(const char *name);
char *mkdtemp(char *pattern);

/* A pattern may have * and ?, and alternatives between semicolons. */
#define FNM_EXTMATCH 0
int fnmatch(const char *pattern, const char *name, int flags);

enum { MOST_FOUND = 256 };
typedef struct {
    size_t gl_pathc;
    char *gl_pathv[MOST_FOUND];
} glob_t;

/* Only the last part of the pattern may have wildcards. */
int glob(const char *pattern, int flags, void *on_error, glob_t *found);
void globfree(glob_t *found);

/* The memory is always anonymous, private and writable. */
#define MAP_FAILED NULL
#define mmap(address, bytes, ...) map_memory(bytes)
void *map_memory(size_t bytes);
int munmap(void *memory, size_t bytes);

/* The handler runs on another thread. */
#define SIGALRM SIGTERM
#define alarm start_alarm
unsigned start_alarm(unsigned seconds);

int feenableexcept(int exceptions);
int fegetexcept(void);

#endif
