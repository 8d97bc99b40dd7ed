/* Runs a kernel's tasks on several threads. */
#ifndef BACKEND_CPU_RUNTIME_THREADS_H
#define BACKEND_CPU_RUNTIME_THREADS_H

#include <stdbool.h>
#include <stdint.h>

int default_threads(void);

/* Calls task(shared, index, thread) for each index below `count`, in the library's own
 * floating-point mode. `thread` is below both `threads` and `count`. If the tasks are `even` in
 * cost, they are scheduled statically, so each keeps its thread and its cache from call to call. */
typedef void task_function(const void *shared, int64_t index, int thread);
void parallel_for(int threads, int64_t count, bool even, task_function *task, const void *shared);

#endif
