/* Copying weights into pinned memory, where one thread reaches only a fraction of the bus's speed.
 */
#ifndef PLUGIN_PARALLEL_COPY_H
#define PLUGIN_PARALLEL_COPY_H

#include "basics.h"

/* Any thread may call it. */
void copy_in_parallel(char *to, const char *from, uint64_t size);

#endif
