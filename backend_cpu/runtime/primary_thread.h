/* Finds a thread on which OpenMP works, also after a fork. */
#ifndef BACKEND_CPU_RUNTIME_PRIMARY_THREAD_H
#define BACKEND_CPU_RUNTIME_PRIMARY_THREAD_H

#include <stdbool.h>

/* Calls a function that opens a parallel region. Returns false if no thread could be started. */
typedef void region_function(const void *shared);
bool run_on_primary_thread(region_function *region, const void *shared);

#endif
