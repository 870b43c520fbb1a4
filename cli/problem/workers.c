#include "workers.h"

#include "affinity.h"
#include "basics.h"

#include <pthread.h>
#include <stdatomic.h>

/* Drivers compile shaders on the calling thread, with deep recursion. */
enum { MOST_THREADS = 256, STACK_BYTES = 16 << 20 };

typedef struct queue {
    void (*task)(void *argument, size_t index);
    void *argument;
    size_t count;
    atomic_size_t next;
} queue;

size_t workers_count(uint64_t requested) {
    return smaller(requested ? requested : pm_usable_cores(), MOST_THREADS);
}

static void *drain(void *argument) {
    queue *work = argument;
    for (size_t i = work->next++; i < work->count; i = work->next++) {
        /* OpenMP pins each thread that forms a team to the same core, as the last task may have. */
        affinity_restore();
        work->task(work->argument, i);
    }
    return NULL;
}

void workers_run(size_t threads, size_t count, void (*task)(void *argument, size_t index),
                 void *argument) {
    queue work = {.task = task, .argument = argument, .count = count};
    pthread_t helpers[MOST_THREADS];
    pthread_attr_t attributes;
    size_t wanted = smaller(smaller(threads, count), MOST_THREADS), started = 0;
    if (wanted > 1 && pthread_attr_init(&attributes) == 0) {
        pthread_attr_setstacksize(&attributes, STACK_BYTES);
        while (started + 1 < wanted &&
               pthread_create(&helpers[started], &attributes, drain, &work) == 0)
            started++;
        pthread_attr_destroy(&attributes);
    }
    drain(&work);
    for (size_t i = 0; i < started; i++) pthread_join(helpers[i], NULL);
}
