/* With OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY set, OpenMP pins the first thread to one core
 * before main() starts. Every thread and program that the command starts would inherit that core:
 * its own workers, a driver's threads, and those of another library's OpenMP. */
#ifndef CLI_AFFINITY_H
#define CLI_AFFINITY_H

/* Gives the calling thread back the cores that the process started with. */
void affinity_restore(void);

#endif
