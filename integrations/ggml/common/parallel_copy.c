/* OpenMP ends each loop by waiting for its whole team. On a busy machine that takes a time slice,
 * which is many times as long as the copy. Here the caller copies whatever no helper has taken. */
#include "parallel_copy.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { MOST_THREADS = 8, PIECE_BYTES = 128 << 10, LEAST_SHARED_BYTES = 4 * PIECE_BYTES };

typedef struct copy {
    char *to;
    const char *from;
    uint64_t size;
    atomic_uint_fast64_t taken; /* bytes */
    atomic_int helpers;         /* that are at work on it */
} copy;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER;
static copy *offered;

/* The card fetches several times more slowly from the cache of a core that has gone to sleep, so
 * the stores pass the caches by. */
static void copy_piece(char *to, const char *from, size_t size) {
    size_t done = 0;
#ifdef __SSE2__
    enum { LINE = 64, AHEAD = 1024 };
    for (; done + LINE <= size && (uintptr_t)to % LINE == 0; done += LINE) {
        __builtin_prefetch(from + done + AHEAD);
        for (size_t at = done; at < done + LINE; at += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
    }
    _mm_sfence();
#endif
    memcpy(to + done, from + done, size - done);
}

static void take_part(copy *self) {
    for (uint64_t at; (at = atomic_fetch_add(&self->taken, PIECE_BYTES)) < self->size;)
        copy_piece(self->to + at, self->from + at, min_u64(self->size - at, PIECE_BYTES));
}

static void *help(void *unused) {
    for (;;) {
        pthread_mutex_lock(&lock);
        while (!offered || offered->taken >= offered->size) pthread_cond_wait(&has_work, &lock);
        copy *joined = offered;
        joined->helpers++;
        pthread_mutex_unlock(&lock);
        take_part(joined);
        joined->helpers--;
    }
    return unused;
}

/* They last as long as the process. One that cannot be started only makes copies slower. */
static void start_helpers(void) {
    for (uint64_t threads = min_u64(pm_usable_cores(), MOST_THREADS); threads > 1; threads--) {
        pthread_t helper;
        if (pthread_create(&helper, NULL, help, NULL) == 0) pthread_detach(helper);
    }
}

void copy_in_parallel(char *to, const char *from, uint64_t size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (size < LEAST_SHARED_BYTES) {
        memcpy(to, from, size);
        return;
    }
    pthread_once(&once, start_helpers);
    copy self = {.to = to, .from = from, .size = size};
    pthread_mutex_lock(&lock);
    offered = &self;
    pthread_mutex_unlock(&lock);
    pthread_cond_broadcast(&has_work);
    take_part(&self);
    pthread_mutex_lock(&lock);
    if (offered == &self) offered = NULL;
    pthread_mutex_unlock(&lock);
    while (self.helpers > 0) sched_yield();
}
