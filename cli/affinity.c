#include "affinity.h"

#ifdef __linux__

#include <pthread.h>
#include <sched.h>
#include <stdbool.h>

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
