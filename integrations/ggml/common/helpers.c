#include "helpers.h"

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

/* ---- Two kinds of stores ---- */

/* Streaming stores bypass the caches. They are much faster on some hosts, and slower on those whose
 * caches keep the pinned memory. So copies are timed in stints of equal bytes. Now and then one
 * stint tries the kind not in use, which stays if it beats the stint before. */
enum { STINT_BYTES = 512 << 20, STINTS_BETWEEN_TRIALS = 32 };

static struct {
    bool is_streaming;
    uint64_t number, bytes;
    double seconds, counted_until, cost_before_trial;
} stint;

/* The stores also change how fast the card fetches the bytes, so a short pause counts as well. */
static void skip_idle_time(void) {
    const double longest_pause = 2e-3;
    double earliest = seconds_now() - longest_pause;
    if (stint.counted_until < earliest) stint.counted_until = earliest;
}

static void count_copy(const host_copy *copy) {
    double now = seconds_now(), elapsed = now - stint.counted_until;
    stint.counted_until = now;
    if (copy->is_streaming != stint.is_streaming) return;
    stint.bytes += copy->size;
    stint.seconds += elapsed;
    if (stint.bytes < STINT_BYTES) return;
    double cost = stint.seconds / (double)stint.bytes;
    uint64_t ended = stint.number++ % STINTS_BETWEEN_TRIALS;
    bool trial_starts = ended == 0, trial_has_lost = ended == 1 && cost > stint.cost_before_trial;
    if (trial_starts) stint.cost_before_trial = cost;
    if (trial_starts || trial_has_lost) stint.is_streaming = !stint.is_streaming;
    stint.bytes = 0, stint.seconds = 0;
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

/* ---- Sharing copies ---- */

enum { PIECE_BYTES = 128 << 10, LEAST_SHARED_BYTES = 4 * PIECE_BYTES };
enum { MOST_THREADS = 12 }; /* with the caller */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* also of the stint */
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER;
static host_copy *offered; /* the oldest comes first */
static size_t cores, helper_count;

static void take_part(host_copy *self) {
    for (size_t at; (at = atomic_fetch_add(&self->taken, PIECE_BYTES)) < self->size;) {
        size_t size = min_u64(self->size - at, PIECE_BYTES);
        if (self->is_streaming)
            stream_bytes(self->to + at, self->from + at, size);
        else
            memcpy(self->to + at, self->from + at, size);
    }
}

static host_copy *join_a_copy(void) {
    pthread_mutex_lock(&lock);
    for (;; pthread_cond_wait(&has_work, &lock)) {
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
    pthread_mutex_lock(&lock);
    start_helpers(min_u64(MOST_THREADS, divide_up(self->size, PIECE_BYTES)));
    if (!offered) skip_idle_time();
    self->is_streaming = stint.is_streaming;
    *link_to(NULL) = self;
    pthread_mutex_unlock(&lock);
    pthread_cond_broadcast(&has_work);
}

void finish_copy(host_copy *self) {
    take_part(self);
    if (self->size < LEAST_SHARED_BYTES) return;
    pthread_mutex_lock(&lock);
    *link_to(self) = self->next;
    pthread_mutex_unlock(&lock);
    while (self->helpers > 0) sched_yield();
    pthread_mutex_lock(&lock);
    count_copy(self);
    pthread_mutex_unlock(&lock);
}
