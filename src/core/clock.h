/* The host's clock. */
#ifndef PM_CORE_CLOCK_H
#define PM_CORE_CLOCK_H

#include <time.h>

/* Seconds since some fixed moment. It never goes back. */
static inline double pm_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

#endif
