#include "backends/backend.h"

#include "core/numbers.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* Tasks are handed out one at a time, so that a slow or busy core holds up no other. */
typedef struct queue {
    atomic_size_t next;
    size_t count;
    void (*task)(void *argument, size_t index);
    void *argument;
} queue;

static void *drain(void *shared) {
    queue *tasks = shared;
    for (;;) {
        size_t index = atomic_fetch_add_explicit(&tasks->next, 1, memory_order_relaxed);
        if (index >= tasks->count) return NULL;
        tasks->task(tasks->argument, index);
    }
}

#ifdef _OPENMP
/* The team is always whole, since OpenMP ends and restarts threads whenever its size changes. */
static void drain_on_threads(queue *tasks, size_t threads) {
#pragma omp parallel num_threads((int)threads)
    drain(tasks);
}
#else
/* Threads that cannot be started only make it slower. */
static void drain_on_threads(queue *tasks, size_t threads) {
    size_t wanted = pm_min(threads, tasks->count) - 1, started = 0;
    pthread_t *helpers = calloc(wanted, sizeof *helpers);
    while (helpers && started < wanted && !pthread_create(&helpers[started], NULL, drain, tasks))
        started++;
    drain(tasks);
    for (size_t i = 0; i < started; i++) pthread_join(helpers[i], NULL);
    free(helpers);
}
#endif

void pm_parallel_for(const pm_settings *settings, size_t count,
                     void (*task)(void *argument, size_t index), void *argument) {
    queue tasks = {.count = count, .task = task, .argument = argument};
    if (count > 1 && settings->parallel_for)
        settings->parallel_for(settings->parallel_for_user, count, task, argument);
    else if (count > 1 && settings->threads > 1)
        drain_on_threads(&tasks, settings->threads);
    else
        drain(&tasks);
}
