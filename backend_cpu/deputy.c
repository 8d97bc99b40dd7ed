/* libgomp keeps a team of threads for each thread that has led one. After a fork the team is gone,
 * but its leader would still wait for it. So the thread that forked hands its parallel regions to a
 * new thread, which gets a new team. */
#include "backend_cpu/cpu.h"

#include <pthread.h>
#include <semaphore.h>

static _Thread_local bool has_forked;

/* A process has at most one thread that forked, so this needs no lock. */
static struct {
    bool started;
    sem_t asked;
    sem_t done;
    region_function *region;
    const void *shared;
} deputy;

static void enter_child(void) {
    has_forked = true;
    deputy.started = false;
}

/* From the start, as the host may lead a team of its own before it calls the library. */
__attribute__((constructor)) static void watch_for_forks(void) {
    pthread_atfork(NULL, NULL, enter_child);
}

static void await(sem_t *event) {
    while (sem_wait(event)) /* a signal was handled */
        continue;
}

static void *serve(void *unused) {
    for (;;) {
        await(&deputy.asked);
        deputy.region(deputy.shared);
        sem_post(&deputy.done);
    }
    return unused;
}

static bool start_deputy(void) {
    pthread_t thread;
    sem_init(&deputy.asked, 0, 0);
    sem_init(&deputy.done, 0, 0);
    deputy.started = !pthread_create(&thread, NULL, serve, NULL);
    if (deputy.started)
        pthread_detach(thread);
    return deputy.started;
}

bool lead_team(region_function *region, const void *shared) {
    if (!has_forked) {
        region(shared);
        return true;
    }
    if (!deputy.started && !start_deputy())
        return false;
    deputy.region = region;
    deputy.shared = shared;
    sem_post(&deputy.asked);
    await(&deputy.done);
    return true;
}
