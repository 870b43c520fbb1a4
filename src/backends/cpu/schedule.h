/* Cutting equal units of work into tasks. A task starts with cold weights, so most are long.
 * Towards the end they halve, one for each thread at a time, so that all threads finish together.
 */
#ifndef PM_BACKENDS_CPU_SCHEDULE_H
#define PM_BACKENDS_CPU_SCHEDULE_H

#include <stddef.h>

typedef struct pm_schedule {
    size_t units, threads, tasks;
    size_t least, doublings; /* the units of the last task, and from there to the first */
} pm_schedule;

/* A task takes up to `most` units, or `least` if that is more. All arguments are above 0 but that.
 */
pm_schedule pm_schedule_make(size_t units, size_t threads, size_t least, size_t most);
/* A task's first unit, or for `tasks` the end of the last. */
size_t pm_schedule_start(const pm_schedule *schedule, size_t task);

#endif
