#include "helpers.h"

#include <sched.h>
#include <stdatomic.h>

#ifdef _OPENMP
#include <omp.h>
#endif

/* OpenMP has places only if it binds threads. Together they are the cores that we may use. */
static void allow_all_places(pthread_attr_t *attributes) {
    cpu_set_t mask;
    CPU_ZERO(&mask);
#ifdef _OPENMP
    for (int place = 0, ids[CPU_SETSIZE]; place < omp_get_num_places(); place++) {
        int count = omp_get_place_num_procs(place);
        if (count > CPU_SETSIZE) continue;
        omp_get_place_proc_ids(place, ids);
        for (int i = 0; i < count; i++) CPU_SET(ids[i], &mask);
    }
#endif
    if (CPU_COUNT(&mask)) pthread_attr_setaffinity_np(attributes, sizeof mask, &mask);
}

bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0) return false;
    allow_all_places(&attributes);
    bool has_started = pthread_create(thread, &attributes, run, argument) == 0;
    pthread_attr_destroy(&attributes);
    return has_started;
}

/* ---- Jobs ---- */

typedef struct job {
    void (*task)(void *argument, size_t index);
    void *argument;
    size_t count;
    size_t vacancies; /* how many more helpers may join */
    atomic_size_t taken;
    atomic_int helpers; /* that are at work on it */
} job;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER;
static job *offered;
static size_t cores, helper_count;

static void take_part(job *self) {
    for (size_t index; (index = self->taken++) < self->count;) self->task(self->argument, index);
}

static void *help(void *unused) {
    pthread_setname_np(pthread_self(), "packmul");
    for (;;) {
        pthread_mutex_lock(&lock);
        while (!offered || offered->vacancies == 0) pthread_cond_wait(&has_work, &lock);
        job *joined = offered;
        joined->vacancies--;
        joined->helpers++;
        pthread_mutex_unlock(&lock);
        take_part(joined);
        joined->helpers--;
    }
    return unused;
}

/* They last as long as the process. One that cannot be started only makes jobs slower. */
static void start_helpers(size_t wanted) {
    if (cores == 0) cores = pm_usable_cores();
    for (pthread_t helper; helper_count < min_u64(wanted, cores - 1); helper_count++) {
        if (start_thread(&helper, help, NULL)) pthread_detach(helper);
    }
}

void run_with_helpers(size_t most_threads, size_t count, void (*task)(void *argument, size_t index),
                      void *argument) {
    job self = {task, argument, count, .vacancies = max_u64(min_u64(most_threads, count), 1) - 1};
    pthread_mutex_lock(&lock);
    start_helpers(self.vacancies);
    offered = &self;
    pthread_mutex_unlock(&lock);
    pthread_cond_broadcast(&has_work);
    take_part(&self);
    pthread_mutex_lock(&lock);
    if (offered == &self) offered = NULL;
    pthread_mutex_unlock(&lock);
    while (self.helpers > 0) sched_yield();
}

/* ---- Copying ---- */

enum { PIECE_BYTES = 128 << 10, LEAST_SHARED_BYTES = 4 * PIECE_BYTES };

typedef struct copy {
    char *to;
    const char *from;
    uint64_t size;
} copy;

static void copy_piece(void *argument, size_t index) {
    const copy *self = argument;
    size_t at = index * PIECE_BYTES;
    memcpy(self->to + at, self->from + at, min_u64(self->size - at, PIECE_BYTES));
}

void copy_with_helpers(size_t most_threads, char *to, const char *from, uint64_t size) {
    if (size < LEAST_SHARED_BYTES)
        memcpy(to, from, size);
    else
        run_with_helpers(most_threads, divide_up(size, PIECE_BYTES), copy_piece,
                         &(copy){to, from, size});
}
