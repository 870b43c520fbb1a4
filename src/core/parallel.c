#include "core/settings.h"

#include "core/numbers.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#ifdef _OPENMP
#include <omp.h>
#endif

/* Tasks are handed out one at a time, so that a slow or busy core holds up no other. They are
 * numbered through all stages, and whoever finishes a stage's last opens the next, so no stage
 * waits for a thread that has no task. */
typedef struct queue {
    const pm_stages *stages;
    size_t first; /* of the open stage */
    atomic_size_t end, taken, finished, arrived;
    atomic_bool closed;
} queue;

/* The awaited thread may need this very core, and mere spinning would keep it from there for a
 * whole time slice. */
static void wait_a_little(unsigned *rounds) {
    enum { SPINS = 2000 }; /* about a microsecond */
    if (++*rounds > SPINS) sched_yield();
}

static void open_next_stage(queue *tasks) {
    size_t count = tasks->stages->advance(tasks->stages->argument);
    tasks->first = tasks->end;
    tasks->end += count;
    if (!count) tasks->closed = true;
}

static void *drain(void *shared) {
    queue *tasks = shared;
    for (unsigned rounds = 0; !tasks->closed;) {
        size_t index = tasks->taken, end = tasks->end;
        if (index >= end) {
            wait_a_little(&rounds);
        } else if (atomic_compare_exchange_weak(&tasks->taken, &index, index + 1)) {
            tasks->stages->task(tasks->stages->argument, index - tasks->first);
            if (++tasks->finished == end) open_next_stage(tasks);
            rounds = 0;
        }
    }
    return NULL;
}

#ifdef _OPENMP
/* The team is always whole, since OpenMP ends and restarts threads whenever its size changes. Its
 * threads meet here first, because OpenMP's own barrier spins for milliseconds without yielding. */
static void drain_on_threads(queue *tasks, size_t threads) {
#pragma omp parallel num_threads((int)threads)
    {
        drain(tasks);
        tasks->arrived++;
        for (unsigned rounds = 0; tasks->arrived < (size_t)omp_get_num_threads();)
            wait_a_little(&rounds);
    }
}
#else
/* Threads that cannot be started only make it slower. */
static void drain_on_threads(queue *tasks, size_t threads) {
    size_t wanted = threads - 1, started = 0;
    pthread_t *helpers = calloc(wanted, sizeof *helpers);
    while (helpers && started < wanted && !pthread_create(&helpers[started], NULL, drain, tasks))
        started++;
    drain(tasks);
    for (size_t i = 0; i < started; i++) pthread_join(helpers[i], NULL);
    free(helpers);
}
#endif

void pm_parallel_stages(const pm_settings *settings, const pm_stages *stages) {
    for (size_t count; (count = stages->advance(stages->argument));) {
        if (count > 1 && settings->parallel_for) {
            settings->parallel_for(settings->parallel_for_user, count, stages->task,
                                   stages->argument);
        } else if (count > 1 && settings->threads > 1) {
            drain_on_threads(&(queue){.stages = stages, .end = count}, settings->threads);
            return;
        } else {
            for (size_t i = 0; i < count; i++) stages->task(stages->argument, i);
        }
    }
}

typedef struct single_stage {
    size_t count;
    void (*task)(void *argument, size_t index);
    void *argument;
} single_stage;

static size_t advance_once(void *argument) {
    single_stage *stage = argument;
    size_t count = stage->count;
    stage->count = 0;
    return count;
}

static void run_single(void *argument, size_t index) {
    const single_stage *stage = argument;
    stage->task(stage->argument, index);
}

void pm_parallel_for(const pm_settings *settings, size_t count,
                     void (*task)(void *argument, size_t index), void *argument) {
    single_stage stage = {count, task, argument};
    pm_parallel_stages(settings, &(pm_stages){advance_once, run_single, &stage});
}

typedef struct attempt {
    pm_fallible_task task;
    void *argument;
    atomic_bool failed;
    pm_error error; /* the first */
} attempt;

static void try_task(void *argument, size_t index) {
    attempt *self = argument;
    pm_error error;
    if (!atomic_load(&self->failed) && self->task(self->argument, index, &error) != PM_OK &&
        !atomic_exchange(&self->failed, true))
        self->error = error;
}

pm_status pm_parallel_try(const pm_settings *settings, size_t count, pm_fallible_task task,
                          void *argument, pm_error *error) {
    attempt self = {.task = task, .argument = argument};
    pm_parallel_for(settings, count, try_task, &self);
    if (!atomic_load(&self.failed)) return PM_OK;
    return PM_FAIL(error, self.error.status, "%s", self.error.message);
}
