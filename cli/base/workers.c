#include "workers.h"

#include "report.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#ifdef __linux__

static cpu_set_t inherited;
static bool was_narrowed;

static void remember(void) { sched_getaffinity(0, sizeof inherited, &inherited); }

/* Only the functions of this section run before the constructors of shared libraries. */
__attribute__((section(".preinit_array"), used)) static void (*remember_first)(void) = remember;

static void compare(void) {
    cpu_set_t now;
    was_narrowed =
        sched_getaffinity(0, sizeof now, &now) == 0 && CPU_COUNT(&now) < CPU_COUNT(&inherited);
}

void affinity_restore(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, compare);
    if (was_narrowed) sched_setaffinity(0, sizeof inherited, &inherited);
}

#else

void affinity_restore(void) {}

#endif

/* Drivers compile shaders on the calling thread, with deep recursion. */
enum { MOST_THREADS = 256, STACK_BYTES = 16 << 20 };

typedef struct loop {
    void (*task)(void *argument, size_t index);
    void *argument;
    size_t count, started, finished;
    struct loop *later;
} loop;

/* The threads of an outermost loop, which also serve all loops inside it. */
typedef struct team {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    loop *outermost; /* the head of a list of the loops that are running */
    pthread_t helpers[MOST_THREADS];
    size_t helper_count;
} team;

static size_t thread_limit;
static _Thread_local team *own_team;

void workers_limit(uint64_t threads) {
    thread_limit = smaller(threads ? threads : pm_usable_cores(), MOST_THREADS);
}

/* Runs tasks of this loop, and then of later ones, until it has finished. The lock is held. */
static void work(team *self, loop *own) {
    while (own->finished < own->count) {
        loop *open = own;
        while (open && open->started == open->count) open = open->later;
        if (!open) {
            pthread_cond_wait(&self->changed, &self->lock);
            continue;
        }
        size_t index = open->started++;
        pthread_mutex_unlock(&self->lock);
        /* OpenMP pins each thread that forms a team to the same core, as the last task may have. */
        affinity_restore();
        open->task(open->argument, index);
        pthread_mutex_lock(&self->lock);
        if (++open->finished == open->count) pthread_cond_broadcast(&self->changed);
    }
}

static void *help(void *argument) {
    team *self = own_team = argument;
    pthread_mutex_lock(&self->lock);
    work(self, self->outermost);
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

/* If the system refuses a thread, the others do its share. */
static void add_helpers(team *self, size_t wanted) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0) return;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (wanted-- > 0 && self->helper_count + 1 < thread_limit &&
           pthread_create(&self->helpers[self->helper_count], &attributes, help, self) == 0)
        self->helper_count++;
    pthread_attr_destroy(&attributes);
}

static void run_loop(team *self, loop *added) {
    pthread_mutex_lock(&self->lock);
    loop **link = &self->outermost;
    while (*link) link = &(*link)->later;
    *link = added;
    add_helpers(self, added->count - 1);
    pthread_cond_broadcast(&self->changed);
    work(self, added);
    for (loop *each = self->outermost; each; each = each->later)
        if (each->later == added) each->later = added->later;
    pthread_mutex_unlock(&self->lock);
}

void workers_run(size_t count, void (*task)(void *argument, size_t index), void *argument) {
    loop added = {.task = task, .argument = argument, .count = count};
    if (!count) return;
    if (own_team) {
        run_loop(own_team, &added);
        return;
    }
    team self = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    if (!thread_limit) workers_limit(0);
    own_team = &self;
    run_loop(&self, &added);
    own_team = NULL;
    for (size_t i = 0; i < self.helper_count; i++) pthread_join(self.helpers[i], NULL);
    pthread_cond_destroy(&self.changed);
    pthread_mutex_destroy(&self.lock);
}

typedef struct attempt {
    pm_status (*task)(void *argument, size_t index, pm_error *error);
    void *argument;
    atomic_bool failed;
    pm_error *error;
} attempt;

static void try_task(void *argument, size_t index) {
    attempt *self = argument;
    pm_error error;
    if (!self->failed && self->task(self->argument, index, &error) != PM_OK &&
        !atomic_exchange(&self->failed, true))
        *self->error = error;
}

pm_status workers_try(size_t count,
                      pm_status (*task)(void *argument, size_t index, pm_error *error),
                      void *argument, pm_error *error) {
    attempt self = {.task = task, .argument = argument, .error = error};
    workers_run(count, try_task, &self);
    return self.failed ? error->status : PM_OK;
}
