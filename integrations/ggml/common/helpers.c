#include "helpers.h"

#include "copy_policy.h"

#include <pthread.h>
#include <sched.h>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __SSE2__
#include <emmintrin.h>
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

static void stream_bytes(char *to, const char *from, size_t size) {
    size_t at = 0;
#ifdef __SSE2__
    enum { LINE_BYTES = 64, AHEAD_BYTES = 4096, INTO_LEVEL_2 = 2 };
    for (; (uintptr_t)to % LINE_BYTES == 0 && at + LINE_BYTES <= size; at += LINE_BYTES) {
        __builtin_prefetch(from + min_u64(at + AHEAD_BYTES, size), 0, INTO_LEVEL_2);
        for (size_t i = at; i < at + LINE_BYTES; i += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
    }
    _mm_sfence();
#endif
    memcpy(to + at, from + at, size - at);
}

/* One expert may have only half a megabyte, and should still occupy every thread. */
enum { PIECE_BYTES = 32 << 10, LEAST_SHARED_BYTES = 4 * PIECE_BYTES };
enum { MOST_THREADS = 12 }; /* with the caller */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER;
static host_copy *offered; /* the oldest comes first */
static atomic_uint offers; /* counts them, so that a helper sees a new one without the lock */
static size_t cores, helper_count;
static copy_policy policy;

/* Waking a thread takes much longer than anyone holds the lock, so none sleeps on it. */
static void take_lock(void) {
    while (pthread_mutex_trylock(&lock) != 0) sched_yield();
}

/* Gives the bytes that this thread has copied. */
static uint64_t take_part(host_copy *self) {
    uint64_t copied = 0;
    for (size_t at; (at = atomic_fetch_add(&self->taken, PIECE_BYTES)) < self->size;) {
        size_t size = min_u64(self->size - at, PIECE_BYTES);
        if (self->is_streaming)
            stream_bytes(self->to + at, self->from + at, size);
        else
            memcpy(self->to + at, self->from + at, size);
        copied += size;
    }
    return copied;
}

/* The experts in use come as many short copies, so a helper stays awake for the gap between two. */
static void wait_for_an_offer(void) {
    const double longest_gap = 50e-6;
    unsigned seen = offers;
    pthread_mutex_unlock(&lock);
    double end = seconds_now() + longest_gap;
    while (offers == seen && seconds_now() < end) sched_yield();
    take_lock();
    if (offers == seen) pthread_cond_wait(&has_work, &lock);
}

static host_copy *join_a_copy(void) {
    take_lock();
    for (;; wait_for_an_offer()) {
        for (host_copy *each = offered; each; each = each->next) {
            if (each->taken >= each->size) continue;
            each->helpers++;
            pthread_mutex_unlock(&lock);
            return each;
        }
    }
}

static void *help(void *unused) {
    pthread_setname_np(pthread_self(), "packmul");
    for (;;) {
        host_copy *joined = join_a_copy();
        take_part(joined);
        joined->helpers--;
    }
    return unused;
}

/* They last as long as the process. One that cannot be started only makes copies slower. They must
 * not inherit the one core that OpenMP may have bound the caller to. */
static void start_helpers(size_t most_threads) {
    if (cores == 0) cores = pm_usable_cores();
    pthread_attr_t attributes;
    if (helper_count + 1 >= min_u64(most_threads, cores) || pthread_attr_init(&attributes)) return;
    allow_all_places(&attributes);
    for (pthread_t helper; helper_count + 1 < min_u64(most_threads, cores); helper_count++) {
        if (pthread_create(&helper, &attributes, help, NULL) == 0) pthread_detach(helper);
    }
    pthread_attr_destroy(&attributes);
}

static host_copy **link_to(const host_copy *wanted) {
    host_copy **link = &offered;
    while (*link != wanted) link = &(*link)->next;
    return link;
}

void start_copy(host_copy *self) {
    if (self->size < LEAST_SHARED_BYTES) return;
    double start = seconds_now();
    take_lock();
    self->is_streaming = policy.is_streaming;
    self->is_shared = start >= policy.alone_until;
    if (self->is_shared) {
        start_helpers(min_u64(MOST_THREADS, divide_up(self->size, PIECE_BYTES)));
        if (!offered) policy_resume(&policy, start);
        *link_to(NULL) = self;
        offers++;
    }
    pthread_mutex_unlock(&lock);
    if (self->is_shared) pthread_cond_broadcast(&has_work);
    self->seconds_to_start = seconds_now() - start;
}

void finish_copy(host_copy *self) {
    double start = seconds_now();
    uint64_t own_bytes = take_part(self);
    if (!self->is_shared) return;
    double own_end = seconds_now();
    take_lock();
    *link_to(self) = self->next;
    pthread_mutex_unlock(&lock);
    while (self->helpers > 0) sched_yield();
    take_lock();
    double end = seconds_now();
    copy_cost cost = {.bytes = self->size,
                      .own_bytes = own_bytes,
                      .own_seconds = own_end - start,
                      .overhead = self->seconds_to_start + (end - own_end)};
    policy_count(&policy, &cost, self->is_streaming, end);
    pthread_mutex_unlock(&lock);
}
