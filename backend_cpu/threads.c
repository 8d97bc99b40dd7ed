/* The library's only use of OpenMP. */
#include "backend_cpu/cpu.h"

#include <omp.h>

/* A state that decays into denormals would run many times slower, so each thread flushes them for
 * the length of its tasks and then puts its mode back. */
#if defined(__x86_64__)
#include <xmmintrin.h>

static const uint64_t FLUSH_DENORMALS = 0x8040; /* results and operands */

static uint64_t float_mode(void) {
    return _mm_getcsr();
}

static void set_float_mode(uint64_t mode) {
    _mm_setcsr((unsigned)mode);
}
#elif defined(__aarch64__)
static const uint64_t FLUSH_DENORMALS = 1 << 24;

static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
static const uint64_t FLUSH_DENORMALS = 0;

static uint64_t float_mode(void) {
    return 0;
}

static void set_float_mode(uint64_t mode) {
    (void)mode;
}
#endif

int default_threads(void) {
    return omp_get_max_threads();
}

void parallel_for(int threads, int64_t count, bool even, task_function *task, const void *shared) {
    if (!count)
        return;
#pragma omp parallel num_threads((int)least(threads, count))
    {
        const int thread = omp_get_thread_num();
        const uint64_t mode = float_mode();
        set_float_mode(mode | FLUSH_DENORMALS);
        if (even) { /* NOLINT(bugprone-branch-clone): the schedules differ */
#pragma omp for schedule(static) nowait
            for (int64_t index = 0; index < count; index++)
                task(shared, index, thread);
        } else {
#pragma omp for schedule(dynamic) nowait
            for (int64_t index = 0; index < count; index++)
                task(shared, index, thread);
        }
        set_float_mode(mode);
    }
}
