/* Threads that help to copy and pack weights for a card, and to compile its kernels. They sleep
 * between jobs, and the caller does whatever no helper has taken. OpenMP would instead wait for its
 * whole team at the end of each loop. If any core has other work, that takes a time slice, which is
 * many times as long as a copy. Any thread may call these functions. `most_threads` counts the
 * caller. */
#ifndef PLUGIN_HELPERS_H
#define PLUGIN_HELPERS_H

#include "basics.h"

#include <pthread.h>

/* Like pthread_create(), but the thread does not inherit the one core that OpenMP may have bound
 * the caller to. */
bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument);
/* Calls task(argument, i) for each i < count. */
void run_with_helpers(size_t most_threads, size_t count, void (*task)(void *argument, size_t index),
                      void *argument);
/* For pinned memory that the card will fetch. One thread reaches a fraction of the bus's speed. */
void copy_with_helpers(size_t most_threads, char *to, const char *from, uint64_t size);

#endif
