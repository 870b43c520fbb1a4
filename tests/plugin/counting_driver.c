/* A Vulkan driver that is the one it is linked with, and prints at exit how many dispatches, and
 * barriers between dispatches, were written into command buffers. */
#include "wrapping_driver.h"

#include <stdio.h>
#include <string.h>

enum { COMPUTE_SHADER_STAGE = 0x800 };

unsigned dispatches, barriers; /* A test in the same process reads them. */

static void (*real_dispatch)(void *, unsigned, unsigned, unsigned);
static void dispatch(void *commands, unsigned x, unsigned y, unsigned z) {
    dispatches++;
    real_dispatch(commands, x, y, z);
}

static void (*real_barrier)(void *, unsigned, unsigned, unsigned, unsigned, const void *, unsigned,
                            const void *, unsigned, const void *);
static void barrier(void *commands, unsigned from, unsigned to, unsigned flags, unsigned count,
                    const void *memory, unsigned buffer_count, const void *buffers,
                    unsigned image_count, const void *images) {
    barriers += from == COMPUTE_SHADER_STAGE && to == COMPUTE_SHADER_STAGE;
    real_barrier(commands, from, to, flags, count, memory, buffer_count, buffers, image_count,
                 images);
}

__attribute__((destructor)) static void report(void) {
    if (dispatches) fprintf(stderr, "%u dispatches and %u barriers\n", dispatches, barriers);
}

static void *replace(const char *name, void *real) {
    if (strcmp(name, "vkCmdDispatch") == 0) return real_dispatch = real, (void *)dispatch;
    if (strcmp(name, "vkCmdPipelineBarrier") == 0) return real_barrier = real, (void *)barrier;
    return real;
}
