/* Threads for making data, compiling kernels and verifying. */
#ifndef CLI_BASE_WORKERS_H
#define CLI_BASE_WORKERS_H

#include "packmul.h"

/* Sets how many threads work at once, the caller's among them. With 0, as at the start, there is
 * one for each usable core. Call it while no loop runs. */
void workers_limit(uint64_t threads);

/* Calls task(argument, i) for each i < count, starting them in order. A task may run loops of its
 * own. Those get only the threads that have nothing left to start in the loops around them. */
void workers_run(size_t count, void (*task)(void *argument, size_t index), void *argument);
/* The same for tasks that can fail. It returns the first failure, and starts no task after that. */
pm_status workers_try(size_t count,
                      pm_status (*task)(void *argument, size_t index, pm_error *error),
                      void *argument, pm_error *error);

/* Gives the calling thread back the cores that the process started with. With OMP_PROC_BIND,
 * OMP_PLACES or GOMP_CPU_AFFINITY set, OpenMP pins the first thread to one core before main()
 * starts, and every thread and program that the command starts would inherit that core. */
void affinity_restore(void);

#endif
