/* Threads that help to copy weights into pinned memory, from which a card will fetch them. One
 * thread reaches a fraction of the bus's speed. The helpers sleep between copies, and the caller
 * does whatever none has taken. OpenMP would instead wait for its whole team at the end of each
 * loop. If any core has other work, that takes a time slice, which is many times as long as a copy.
 * Any thread may call these functions. */
#ifndef PLUGIN_HELPERS_H
#define PLUGIN_HELPERS_H

#include "basics.h"

#include <stdatomic.h>

typedef struct host_copy {
    char *to;
    const char *from;
    uint64_t size;

    /* The rest starts as zeros. */
    struct host_copy *next;
    bool is_shared;          /* whether the helpers were asked */
    bool is_streaming;       /* whether its stores bypass the caches */
    double seconds_to_start; /* that start_copy() took */
    atomic_size_t taken;     /* bytes */
    atomic_int helpers;      /* that are at work on it */
} host_copy;

/* Helpers take copies in the order of their starts, and go from one to the next without sleeping.
 * A copy must stay where it is until it has been finished. */
void start_copy(host_copy *self);
void finish_copy(host_copy *self);

#endif
