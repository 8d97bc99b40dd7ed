/* The library's only use of OpenMP. */
#include "backend_cpu/runtime/threads.h"

#include "backend_cpu/runtime/primary_thread.h"
#include "core/arithmetic.h"

#include <omp.h>

/* Tasks round to nearest and trap on nothing, whatever the application has set. They also flush
 * denormals, because a state that decays into them would run many times slower. */
#if defined(__x86_64__)
#include <xmmintrin.h>

static const uint64_t TASK_MODE = _MM_MASK_MASK | 0x8040; /* flush results and operands */

static uint64_t float_mode(void) {
    return _mm_getcsr();
}

static void set_float_mode(uint64_t mode) {
    _mm_setcsr((unsigned)mode);
}
#elif defined(__aarch64__)
static const uint64_t TASK_MODE = 1 << 24;

static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
static const uint64_t TASK_MODE = 0;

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

typedef struct {
    int threads;
    int64_t count;
    bool even;
    task_function *task;
    const void *shared;
} loop;

static void share_out(const void *argument) {
    const loop *l = argument;
#pragma omp parallel num_threads(l->threads)
    {
        const int thread = omp_get_thread_num();
        const uint64_t mode = float_mode();
        set_float_mode(TASK_MODE);
        if (l->even) { /* NOLINT(bugprone-branch-clone): the schedules differ */
#pragma omp for schedule(static) nowait
            for (int64_t index = 0; index < l->count; index++)
                l->task(l->shared, index, thread);
        } else {
#pragma omp for schedule(dynamic) nowait
            for (int64_t index = 0; index < l->count; index++)
                l->task(l->shared, index, thread);
        }
        set_float_mode(mode);
    }
}

void parallel_for(int threads, int64_t count, bool even, task_function *task, const void *shared) {
    const loop l = {(int)min64(threads, count), count, even, task, shared};
    if (l.threads > 1 && run_on_primary_thread(share_out, &l))
        return;
    const uint64_t mode = float_mode();
    set_float_mode(TASK_MODE);
    for (int64_t index = 0; index < count; index++)
        task(shared, index, 0);
    set_float_mode(mode);
}
