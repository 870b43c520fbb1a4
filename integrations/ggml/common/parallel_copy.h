/* Copying weights on their way to a card. One thread reaches a fraction of the bus's speed. */
#ifndef PLUGIN_PARALLEL_COPY_H
#define PLUGIN_PARALLEL_COPY_H

#include "basics.h"

/* Any thread may call it. */
void copy_in_parallel(char *to, const char *from, uint64_t size);

#endif
