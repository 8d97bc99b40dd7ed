/* Keeps OpenMP working after a fork.
 *
 * libgomp keeps a pool of threads for each primary thread, which is a thread that has opened a
 * parallel region. After a fork the pool is gone, but its primary thread would still wait for it.
 * The thread that forked therefore hands its parallel regions to a new primary thread, which gets a
 * new pool. */
#include "backend_cpu/runtime/primary_thread.h"

#include "core/system.h"

#include <pthread.h>
#include <semaphore.h>

static _Thread_local bool has_forked;

/* A process has at most one thread that forked, so this structure needs no lock. */
static struct {
    bool started;
    sem_t asked;
    sem_t done;
    region_function *region;
    const void *shared;
} primary;

static void enter_child(void) {
    has_forked = true;
    primary.started = false;
}

/* The handler is installed at load time, because the application may use OpenMP and fork before it
 * first calls the library. */
__attribute__((constructor)) static void watch_for_forks(void) {
    after_fork(enter_child);
}

static void await(sem_t *event) {
    while (sem_wait(event)) /* a signal was handled */
        continue;
}

static void *serve(void *unused) {
    for (;;) {
        await(&primary.asked);
        primary.region(primary.shared);
        sem_post(&primary.done);
    }
    return unused;
}

static bool start_primary(void) {
    pthread_t thread;
    sem_init(&primary.asked, 0, 0);
    sem_init(&primary.done, 0, 0);
    primary.started = !pthread_create(&thread, NULL, serve, NULL);
    if (primary.started)
        pthread_detach(thread);
    return primary.started;
}

bool run_on_primary_thread(region_function *region, const void *shared) {
    if (!has_forked) {
        region(shared);
        return true;
    }
    if (!primary.started && !start_primary())
        return false;
    primary.region = region;
    primary.shared = shared;
    sem_post(&primary.asked);
    await(&primary.done);
    return true;
}
