/* Threads for making data, compiling kernels and verifying. */
#ifndef CLI_PROBLEM_WORKERS_H
#define CLI_PROBLEM_WORKERS_H

#include <stddef.h>
#include <stdint.h>

/* `requested`, or the usable cores if that is 0. */
size_t workers_count(uint64_t requested);

/* Calls task(argument, i) for each i < count, starting them in order, on up to `threads` threads,
 * of which the caller's is one. */
void workers_run(size_t threads, size_t count, void (*task)(void *argument, size_t index),
                 void *argument);

#endif
