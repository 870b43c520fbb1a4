/* Copying on ggml's own threads, which are idle while it transfers weights. One thread reaches only
 * a fraction of the bus's speed. */
#ifndef PLUGIN_PARALLEL_COPY_H
#define PLUGIN_PARALLEL_COPY_H

#include "basics.h"

/* If `threads` is 0, OpenMP chooses. */
void copy_in_parallel(char *to, const char *from, uint64_t size, int threads);

#endif
